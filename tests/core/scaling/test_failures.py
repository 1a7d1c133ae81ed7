"""When part of a job dies, all of it ends, and the first cause is the one that is shown."""

import signal

import pytest
from cluster import run_on_ranks
from commands import REC, Command, wait_until, write_parts
from toy import JOB

import rec
from rec.runtime.ranks import joined_world

FAULTS = """
import os, pathlib, signal, time

import rec
import torch.distributed.checkpoint
from rec.runtime import watchdog
from rec_models.rank.deepfm import DeepFM
from rec_parquet import ParquetReader, ParquetWriter

RANK, PID, FAULT = os.environ.get("RANK", "1"), os.getpid(), os.environ["FAULT"]
watchdog.SECONDS_TO_WARN, watchdog.SECONDS_TO_STOP, watchdog._SECONDS_PER_LOOK = 2, 2, 0.1


class Model(DeepFM):
    def predict(self, *arguments):
        if RANK == "1" and FAULT == "raise":
            raise ZeroDivisionError("the plugin's own fault")
        if RANK == "1" and FAULT == "kill":
            os.kill(PID, signal.SIGKILL)
        if RANK == "1" and FAULT in ("hang", "freeze"):
            pathlib.Path("hanging").touch()
            if FAULT == "freeze":
                os.kill(PID, signal.SIGSTOP)
            time.sleep(600)
        return super().predict(*arguments)


def freeze(*arguments, **options):
    pathlib.Path("hanging").touch()
    os.kill(PID, signal.SIGSTOP)


if RANK == "1" and FAULT == "freeze in a save":
    torch.distributed.checkpoint.FileSystemWriter.write_data = freeze


class Reader(ParquetReader):
    def read_split(self, *arguments):
        if RANK == "1" and FAULT == "worker" and os.getpid() != PID:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().read_split(*arguments)


class Writer(ParquetWriter):
    def encoder(self, stream):
        if RANK == "1":
            os.dup2(os.open("/dev/full", os.O_WRONLY), stream.fileno())
        return super().encoder(stream)


@rec.hookimpl
def rec_components():
    return {
        "rec.models": {"faulty": Model},
        "rec.readers": {"faulty": Reader},
        "rec.writers": {"faulty": Writer},
    }
"""


@pytest.fixture
def faulty(project):
    write_parts(project.folder / "parts", project.train_rows, [320, 320])
    (project.folder / "faults.py").write_text(FAULTS)
    project.define(
        plugins=["./faults.py"],
        model={"type": "faulty", "hidden_units": [8]},
        data=JOB["data"] | {"train": {"uri": "parts/*.parquet", "type": "faulty"}, "num_workers": 1},
    )
    return lambda fault, command="run", *flags: Command(
        project.folder, REC, command, "job.yaml", *flags, "--nproc", 2, FAULT=fault
    )


def only_error(command):
    with command:
        status, out, err = command.finish()
    assert out == ""
    assert err.count("error: ") == 1, err
    assert "by peer" not in err
    return status, err[err.index("error: ") :]


def test_a_mistake_in_the_job_is_printed_once_and_alone(project):
    with Command(project.folder, REC, "run", "job.yaml", "train.num_epoch=2", "--nproc", 2) as command:
        status, out, err = command.finish()
    with pytest.raises(rec.RecError) as mistake:
        project.job("train.num_epoch=2")
    assert (status, out, err) == (2, "", f"error: {mistake.value}\n")


def test_a_plugins_exception_keeps_its_traceback(faulty):
    status, error = only_error(faulty("raise"))
    assert status == 1
    assert error.startswith("error: rank 1 failed\nTraceback")
    assert 'faults.py", line' in error
    assert error.endswith("ZeroDivisionError: the plugin's own fault\n")


def test_a_killed_rank_is_named(faulty):
    status, error = only_error(faulty("kill"))
    assert status == 1
    assert error.startswith("error: rank 1 was killed by SIGKILL\n  Most likely memory")


def test_a_dead_loader_worker_ends_every_rank(faulty):
    status, error = only_error(faulty("worker", "encode", "--input", "{uri: parts/*.parquet, type: faulty}",
                                      "--output", "out.parquet"))  # fmt: skip
    assert status == 2
    assert "a loader worker" in error


def test_a_full_disk_on_one_rank_leaves_no_output(faulty, project):
    sink = "{uri: out/rows.parquet, type: faulty}"
    status, error = only_error(faulty("disk", "encode", "--input", "parts/*.parquet", "--output", sink))
    assert status == 2
    assert "No space left on device" in error
    assert list((project.folder / "out").iterdir()) == []


def test_ranks_and_workers_die_with_a_killed_launcher(faulty, project):
    with faulty("hang") as command:
        command.wait_for(project.folder / "hanging")
        assert len(command.pids()) >= 3
        command.process.kill()
        assert command.finish()[0] == -signal.SIGKILL


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("hang", "faults.py:"), ("freeze", "does not answer"), ("freeze in a save", "does not answer")],
)
@pytest.mark.long
def test_a_hung_rank_is_named_and_sigterm_ends_the_job(faulty, project, fault, verdict):
    with faulty(fault) as command:
        command.wait_for(project.folder / "hanging")
        wait_until(lambda: verdict in command.stderr().partition("warning: rank 1 has kept the others")[2])
        command.process.terminate()
        status, _, err = command.finish()
    assert status == 143
    assert "rank 1 " in err[err.index("error: ") :]
    assert "resumes from its last checkpoint" in err


def test_sigterm_ends_a_single_process_that_hangs(faulty, project):
    with Command(project.folder, REC, "run", "job.yaml", FAULT="hang") as command:
        command.wait_for(project.folder / "hanging")
        command.process.terminate()
        status, _, err = command.finish()
    assert status == 143
    assert "faults.py:" in err[err.index("error: the command was stuck") :]


def fail_on_the_leader():
    class UnpicklableError(Exception):
        pass

    def export():
        raise UnpicklableError("no luck")

    with joined_world() as world, pytest.raises(Exception, match="no luck") as caught:
        world.from_leader(export)
    return type(caught.value).__name__, "".join(getattr(caught.value, "__notes__", []))


def test_the_leaders_error_reaches_the_others_with_its_traceback():
    leader, other = run_on_ranks(2, fail_on_the_leader)
    assert leader == ("UnpicklableError", "")
    assert "in export" in other[1]
