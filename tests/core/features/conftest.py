from functools import cache

import pyarrow as pa
import pytest

import rec
from rec.columns.jit import Kernel


@cache
def _checked(kernel):
    return kernel.compile(boundscheck=True)


@pytest.fixture(scope="module", autouse=True)
def bounds_checks():
    """Compile every kernel anew with bounds checks.

    NUMBA_BOUNDSCHECK would not do: numba's disk cache ignores it. A property also hides any kernel that
    this process has already compiled.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "compiled", property(_checked))
        yield


@pytest.fixture(scope="session")
def parse():
    """Run one feature, named x, over one column, and give its output as lists.

    It follows pyfg's conventions unless told otherwise. test_missing.py has what rec's do differently.
    """

    def run(column, *, fg_mode="dag", training=True, conventions="pyfg", **options):
        feature = {"name": "x", "type": "id", **options}
        parser = rec.DataParser.from_config(
            features=[feature], fg_mode=fg_mode, training=training, conventions=conventions
        )
        tensors = parser.parse({"x": pa.array(column) if isinstance(column, list) else column})
        return {key.removeprefix("x."): tensor.tolist() for key, tensor in tensors.items()}

    return run
