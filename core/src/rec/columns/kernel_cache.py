"""numba's cache on disk, read without starting its compiler. Importing this loads numba."""

from typing import Any

import numba.cpython.hashing  # noqa: F401 (It defines symbols that compiled code may use.)
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys


class KernelCache(FunctionCache):
    """Before each read, numba would import all that it can compile, SciPy included: a third of a second."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]
