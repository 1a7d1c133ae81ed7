"""What does not fit in memory is refused in words."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import rec
from rec.cli.failure import Failure
from rec.runtime.resources import usable_memory
from rec.train import placement

HUGE = 1 << 60


def test_check_gives_its_figures_for_a_table_that_fits_nowhere_and_points_to_plan(project, cli):
    status, printed = cli("check", project.job_file, "features.item.hash_bucket_size=1000000000000")
    assert status == 2
    for part in ("1,000,000,000,000", "went through the model", "the largest is 'item'", "rec plan"):
        assert part in printed
    assert "ready to run" not in printed


@pytest.mark.parametrize("command", ["check", "run"])
def test_the_map_of_a_zero_collision_table_is_not_made_before_it_is_known_to_fit(project, cli, command):
    item = "features.item={name: item, type: id, zch: {zch_size: 1000000000000}, embedding_dim: 4}"
    status, printed = cli(command, project.job_file, item)
    assert status == 2
    assert "the largest is 'item', with 1,000,000,000,000 rows" in printed


def test_layers_that_cannot_be_allocated_are_refused(project):
    with pytest.raises(rec.RecError, match="not enough memory"):
        project.run("model.hidden_units=[1000000000000000]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden_units=[4000, 4000]", "training the layers takes at least 0.2 GiB"),
        ("features.item.hash_bucket_size=10000000", "the tables do not fit"),
    ],
)
def test_a_container_s_limit_holds_for_layers_and_tables(project, monkeypatch, override, message):
    monkeypatch.setattr(placement, "usable_memory", lambda: 100 << 20)
    with pytest.raises(rec.RecError, match=message):
        project.run(override)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(HUGE, dtype=torch.int8),
        lambda: torch.empty(HUGE, HUGE),
        lambda: np.empty(HUGE, np.int8),
        lambda: np.empty((HUGE, HUGE)),
        lambda: pa.allocate_buffer(HUGE),
        lambda: bytearray(HUGE),
    ],
)
def test_a_failed_allocation_of_any_library_needs_no_traceback(allocate):
    with pytest.raises((RuntimeError, MemoryError, ValueError)) as raised:
        allocate()
    assert Failure.expected(raised.value).message.startswith("there is not enough memory")
    assert Failure.expected(RuntimeError("a fault of the code")) is None


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": 5000, "pod/job/memory.max": "max"}),
        ("0::/", {"memory.max": 5000}),
        ("4:memory:/docker/unmounted\n3:cpu:/", {"memory/memory.limit_in_bytes": 5000}),
        (
            "4:memory:/job",
            {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": 5000},
        ),
    ],
)
def test_usable_memory_is_the_least_limit_of_the_control_groups(tmp_path, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_memory(tmp_path, tmp_path / "membership") == 5000
