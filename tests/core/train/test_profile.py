"""What a run says of where its time went."""

import json
import subprocess
import sys

import pytest

import rec
from rec.train import step_meter
from rec.train.progress import Progress


@pytest.mark.parametrize(("steps", "batch_size", "traced"), [(4, 16, 3), (25, 16, 20), (45, 32, 19)])
def test_the_trace_holds_the_steps_after_the_first_and_no_evaluation(project, cli, steps, batch_size, traced):
    overrides = [f"train.num_steps={steps}", f"data.batch_size={batch_size}"]  # Of 640 rows.
    status, printed = cli("run", project.job_file, "--profile", *overrides)
    events = json.loads((project.model_dir / "profile.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#Adam.step" for event in events) == traced
    assert sum(event["name"] == "aten::binary_cross_entropy_with_logits" for event in events) == traced
    assert (status, f"a trace of {traced} steps" in printed) == (0, True)


def test_a_run_with_nothing_to_trace_says_so(project, cli):
    for message in ("needs two steps in a row", "has no step to trace"):
        status, printed = cli("run", project.job_file, "--profile", "train.num_steps=1")
        assert (status, message in printed) == (0, True)
    assert not (project.model_dir / "profile.json").exists()


@pytest.mark.parametrize(
    ("waited", "verdict"),
    [(0.1, "bound by compute: steps waited for rows 5%"), (1.5, "bound by input: steps waited for rows 75%")],
)
def test_the_verdict_follows_the_time_waited(project, monkeypatch, capsys, waited, verdict):
    job, progress, now = project.job(), Progress(), [0.0]
    monkeypatch.setattr(step_meter.time, "perf_counter", lambda: now[0])
    progress.rec_run_start()
    for step, (now[0], seconds) in enumerate([(9.0, 8.0), (11.0, waited)], 1):  # The first does not count.
        progress.rec_step(job, rec.Step(step, 1, 64, 0.5, {}, None, seconds))
    progress.rec_run_end(job)
    assert verdict in capsys.readouterr().err


def test_any_command_keeps_to_a_containers_cores():
    script = (
        "import os; from rec.cli import process; del os.environ['OMP_NUM_THREADS'];"
        "os.cpu_count, process.usable_cores = lambda: 64, lambda: 3;"
        "from rec.cli.main import main; import sys; sys.argv = ['rec', 'drift', '--help']; main();"
        "print(os.environ.get('OMP_NUM_THREADS'), flush=True); os.system('printenv OMP_NUM_THREADS')"
    )
    # Libraries see the limit, and --nproc does not take it for the user's.
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("None\n3\n")
