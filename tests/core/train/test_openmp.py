"""OpenMP is told not to spin on cores that other processes may need."""

import os
import subprocess
import sys

import pytest

from rec.runtime import openmp


@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, str(openmp._SPINS)), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "None")],
)
def test_importing_rec_limits_spinning_unless_the_user_has_chosen(own, spins):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    script = "import os, rec; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert subprocess.check_output([sys.executable, "-c", script], env=others | own, text=True) == f"{spins}\n"


def test_after_torch_more_threads_than_cores_sleep_through_a_run(monkeypatch):
    import torch  # noqa: F401

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(openmp, "_loaded_earlier", None)
    openmp.limit_spinning()
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    with openmp.sharing_cores():
        assert len(set(os.listdir("/proc/self/task")) - before) > len(os.sched_getaffinity(0))  # noqa: PTH208
