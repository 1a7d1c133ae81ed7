from functools import cache

import pyarrow as pa
import pyarrow.csv
import pytest
from plugins.serve.served import ITEMS, serving, train


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Trains each job once."""
    return cache(lambda name, *overrides: train(tmp_path_factory.mktemp(name), name, *overrides))


@pytest.fixture(scope="session")
def items_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("items") / "items.csv"
    pyarrow.csv.write_csv(pa.Table.from_pylist([item | {"title": "unread"} for item in ITEMS]), path)
    return path


@pytest.fixture(scope="module")
def client(exports):
    with serving(exports("sequence")) as client:
        yield client
