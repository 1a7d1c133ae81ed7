from functools import partial

import pytest
from plugins.lakehouse.tables import Delta, Iceberg


@pytest.fixture(params=[Delta, Iceberg])
def create(request, tmp_path):
    """Makes a table of each format in turn."""
    return partial(request.param, tmp_path)
