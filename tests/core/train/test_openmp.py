"""OpenMP is told not to spin on cores that other processes may need."""

import os
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch

from rec.runtime import openmp


@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, openmp._SPINS), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "None")],
)
def test_importing_rec_limits_spinning_unless_the_user_has_chosen(own, spins):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    script = "import os, rec; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=others | own, text=True) == f"{spins}\n"
    )


def test_a_sleeping_team_is_held_only_while_others_use_the_cores(monkeypatch, request):
    def wait_for_team(is_held):
        deadline = time.monotonic() + 60
        while any(thread.name == "rec-openmp-team" for thread in threading.enumerate()) != is_held:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setenv("GOMP_SPINCOUNT", openmp._SPINS)
    monkeypatch.setattr(openmp, "_SECONDS_PER_LOOK", 0.01)
    monkeypatch.setattr(openmp, "_seconds_of_others", lambda cores: len(cores) * time.monotonic())
    with openmp.sharing_cores():
        wait_for_team(True)
        monkeypatch.setattr(openmp, "_seconds_of_others", lambda cores: 0)
        wait_for_team(False)


def test_the_time_of_others_is_that_of_our_cores_less_our_own(tmp_path, monkeypatch):
    (tmp_path / "stat").write_text("cpu  9 9 9 9\ncpu0 900 0 0 5\ncpu1 400 100 200 7000\nintr 1 2 3\n")
    monkeypatch.setattr(openmp, "_TIMES", tmp_path / "stat")
    monkeypatch.setattr(openmp.time, "process_time", lambda: 3)
    assert openmp._seconds_of_others({1}) == 4
