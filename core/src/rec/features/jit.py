"""Compiles a kernel on first use, for the one signature that its annotations give."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

Bytes = Annotated[NDArray[np.uint8], "uint8", "read"]
Ints = Annotated[NDArray[np.int64], "int64", "read"]
Flags = Annotated[NDArray[np.bool_], "boolean", "read"]
BytesOut = Annotated[NDArray[np.uint8], "uint8", "write"]
IntsOut = Annotated[NDArray[np.int64], "int64", "write"]
LengthsOut = Annotated[NDArray[np.int32], "int32", "write"]

P = ParamSpec("P")
R = TypeVar("R")


class Kernel(Generic[P, R]):
    """A loop over contiguous arrays and integers that runs without the GIL.

    Left alone, numba would compile anew for each mix of Arrow's read-only buffers and numpy's writable
    ones. Callers allocate the results, which also keeps compiling short.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.compiled(*args, **kwargs)

    @cached_property
    def compiled(self) -> Callable[P, R]:
        try:
            return self.compile(cache=True)
        except RuntimeError:  # There is no writable folder for the cache.
            return self.compile()

    def compile(self, **options: Any) -> Callable[P, R]:
        import numba  # Slow to import, and validating a job does not need it.

        def numba_type(annotation: Any) -> Any:
            if annotation is int:
                return numba.int64
            _, dtype, access = get_args(annotation)
            return numba.types.Array(getattr(numba, dtype), 1, "C", readonly=access == "read")

        annotations = self.function.__annotations__
        signature = tuple(numba_type(kind) for name, kind in annotations.items() if name != "return")
        compiled: Callable[P, R] = numba.njit([signature], nogil=True, **options)(self.function)
        return compiled
