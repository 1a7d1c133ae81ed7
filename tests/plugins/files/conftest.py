import uuid

import fsspec
import pytest


@pytest.fixture
def bucket():
    """An empty folder on a file system that is not the local one."""
    name = f"memory://{uuid.uuid4().hex}"
    yield name
    memory = fsspec.filesystem("memory")
    if memory.exists(name):
        memory.rm(name, recursive=True)


@pytest.fixture
def put(tmp_path):
    """Writes a file under tmp_path."""

    def put(name, content=b"x"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return put
