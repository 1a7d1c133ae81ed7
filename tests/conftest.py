import gc
import os
import shutil
import uuid
from pathlib import Path

import numba
import pytest

# Test models are tiny, and torch's threads spin against each other when tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Every kernel runs with bounds checks. numba's cache ignores that setting, so they have a cache of their own.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).resolve().parent / "__pycache__" / "checked-kernels")
numba.config.reload_config()

# No test cuts the power, so none needs to wait for the disk. A bad descriptor still fails.
os.fsync = os.fstat

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each run ends with a full collection, which would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout, which may not be redistributed."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture
def project(tmp_path):
    from toy import Project

    return Project(tmp_path)


@pytest.fixture(scope="session")
def finished_folder(tmp_path_factory):
    from toy import HISTORY, JOB, Project

    project = Project(tmp_path_factory.mktemp("finished"))
    project.define(features=[*JOB["features"], HISTORY])
    project.run()
    return project.folder


@pytest.fixture
def finished(finished_folder, project):
    """A test's own copy of a project whose job, which has a history, has run."""
    shutil.copytree(finished_folder, project.folder, dirs_exist_ok=True)
    return project


@pytest.fixture
def cli(capsys):
    """Run `rec` in this process, and give its exit status and all that it printed."""
    from rec.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.fixture
def bucket():
    """An empty folder on a file system that is not the local one."""
    import fsspec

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
