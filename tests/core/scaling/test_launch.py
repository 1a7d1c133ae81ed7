"""Commands on several ranks, started by --nproc or by torchrun."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from cluster import run_on_ranks
from commands import INSTALLED_REC, REC, Command, write_parts
from toy import JOB, rows

import rec
from rec.cli.main import main
from rec.runtime.ranks import joined_world, local_device
from rec.runtime.resources import usable_cores

SLOW_TO_SAVE = """
import os, pathlib, time

import rec


@rec.hookimpl
def rec_step():
    pathlib.Path("threads").write_text(os.environ["OMP_NUM_THREADS"])
    pathlib.Path("stepping").touch()


@rec.hookimpl
def rec_checkpoint(step):
    time.sleep(1.5)
    pathlib.Path("saved").write_text(str(step))
"""

# torchrun's store would listen on every address, unless it finds one on its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run

port = int(sys.argv.pop(1))
listener = socket.create_server(("127.0.0.1", port))
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main()
"""


@pytest.fixture
def parted(project):
    write_parts(project.folder / "parts", project.train_rows, [400, 240])
    project.define(data=JOB["data"] | {"train": "parts/*.parquet"})
    return project


def listening_addresses(pids):
    sockets = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                sockets.add(str(descriptor.readlink()))
    lines = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return {line[1].split(":")[0] for line in lines if line[3] == "0A" and f"socket:[{line[9]}]" in sockets}


@pytest.mark.parametrize(
    ("number", "program"), [(signal.SIGTERM, INSTALLED_REC), (signal.SIGINT, REC)], ids=["SIGTERM", "SIGINT"]
)
@pytest.mark.long
def test_the_launcher_waits_for_the_save_that_a_signal_asks_for(parted, number, program):
    (parted.folder / "slow.py").write_text(SLOW_TO_SAVE)
    settings = "plugins=[./slow.py]", "train.num_epochs=100000", "train.checkpoint.every_epochs=null"
    arguments = program, "run", "job.yaml", *settings, "--nproc", 2
    with Command(
        parted.folder, *arguments, OMP_NUM_THREADS=None, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0"
    ) as command:
        command.wait_for(parted.folder / "stepping")
        assert listening_addresses(command.pids()) == {"0100007F"}
        command.process.send_signal(number)
        status, out, err = command.finish()
    assert (status, out) == (128 + number, ""), err
    assert parted.checkpoint_steps()[-1] == int((parted.folder / "saved").read_text())
    assert err.count("Stopped after step") == 1
    assert not [word for word in ("error", "Traceback", "torch", ".cpp") if word in err], err
    assert int((parted.folder / "threads").read_text()) == max(1, usable_cores() // 2)


@pytest.mark.long
def test_two_torchrun_nodes_train_and_two_ranks_evaluate(parted):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"
    first = "-c", TORCHRUN_ON_LOOPBACK, port, *flags, "--node-rank=0", "-m", "rec"
    second = "-m", "torch.distributed.run", *flags, "--node-rank=1", "--no-python", INSTALLED_REC
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with (
        Command(parted.folder, sys.executable, *first, "run", "job.yaml", **loopback) as leader,
        Command(parted.folder, sys.executable, *second, "run", "job.yaml", **loopback) as other,
    ):
        (status, out, err), (other_status, other_out, other_err) = leader.finish(), other.finish()
    assert (status, other_status, other_out) == (0, 0, ""), err + other_err
    assert "Exported" in err
    assert "Exported" not in other_err
    saved = json.loads((parted.model_dir / "metrics.json").read_text())
    assert saved["step"] == 5  # Each rank has half of the 640 rows, in batches of 64.
    assert out == "".join(f"{name}: {value:.6f}\n" for name, value in saved["metrics"].items())

    with Command(parted.folder, REC, "eval", "job.yaml", "--nproc", 2) as command:
        status, out, err = command.finish()
    assert (status, err) == (0, "Unknown values: tags 62 of 289.\n")  # Once, and of both ranks together.
    assert json.loads(out) == saved | {"metrics": pytest.approx(saved["metrics"])}


def run_commands(commands):
    return [main(list(map(str, command))) for command in commands]


def test_predict_and_encode_write_every_row_once(project):
    project.run()
    folder, commands, sizes = project.folder, [], {"uneven": [9, 9, 1], "single": [1], "none": [0]}
    table = rows(19, seed=2)
    for name, parts in sizes.items():
        write_parts(folder / name, table, parts)
        flags = "--input", folder / name / "*.parquet", "--keep", "row", "--output"
        commands += [
            ("predict", project.export, "--batch-size", 4, *flags, folder / f"{name}-scores.parquet"),
            ("encode", project.job_file, *flags, folder / f"{name}-encoded.parquet"),
        ]
    assert run_on_ranks(3, run_commands, commands) == [[0] * 6] * 3

    expected = rec.load_model(project.export).predict(table)["score"].to_numpy()
    for name, parts in sizes.items():
        count = sum(parts)
        scores, encoded = (
            pq.read_table(folder / f"{name}-{kind}.parquet").sort_by("row") for kind in ("scores", "encoded")
        )
        assert scores["row"].to_pylist() == encoded["row"].to_pylist() == list(range(count))
        np.testing.assert_allclose(scores["score"].to_numpy(), expected[:count], rtol=1e-5)
        assert encoded["label"].to_pylist() == table["label"].to_pylist()[:count]


def wait_for_a_slow_leader():
    # What a group gets unless it asks for more: 30 minutes, here cut to an instant.
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.2)
    with joined_world() as world:
        return world.from_leader(lambda: time.sleep(1) or "fitted")


def test_ranks_wait_for_a_slow_leader_beyond_torchs_timeout():
    assert run_on_ranks(2, wait_for_a_slow_leader) == ["fitted", "fitted"]


def test_more_ranks_than_gpus_are_refused_before_the_job_is_read(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    status, printed = cli("run", "absent.yaml", "--nproc", 3)
    assert status == 2
    assert printed.startswith("error: --nproc: 3 ranks need a GPU each, and this machine has 2")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(rec.RecError, match="--nproc-per-node: 3 ranks"):
        local_device()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "650000 100000"}, 6),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("1:cpu:/elsewhere", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_are_counted_within_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == cores
