import pyarrow as pa
import pytest

import rec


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
