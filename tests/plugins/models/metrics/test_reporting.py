import io
import math
import sys
from types import SimpleNamespace

import pluggy
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rec.plugins import hooks as hookspecs
from rec.plugins.hooks import Evaluation, Step
from rec.train import step_meter
from rec.train.progress import Progress
from rec_tools.tensorboard import TensorBoard


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Plays a run to a listener. Step n has 100 rows and loss n and takes 0.5 s; pauses take a minute."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(step_meter, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def play(listener, start=0, stop=5, tensorboard=True):
        manager = pluggy.PluginManager("rec")
        manager.add_hookspecs(hookspecs)
        manager.register(listener)
        options = SimpleNamespace(epoch_limit=3, log_every_steps=2, tensorboard=tensorboard)
        data = SimpleNamespace(train=SimpleNamespace(is_endless=False))
        job, hooks = SimpleNamespace(model_dir=str(tmp_path), train=options, data=data), manager.hook
        hooks.rec_run_start(job=job, step=start)
        for step in range(start + 1, stop + 1):
            clock.now += 0.5
            hooks.rec_step(job=job, step=Step(step, 1, 100, step, {"dense": 0.25}, step / 10))
            if step == 3:
                clock.now += 60
                metrics = {"auc": 0.75, "[/b]": math.nan}
                hooks.rec_evaluation(
                    job=job, evaluation=Evaluation(step, 1000, metrics, ("[/b]: undefined",))
                )
                clock.now += 60
                hooks.rec_checkpoint(job=job, step=step, path="")
        hooks.rec_run_end(job=job, result=None)

    return play


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_plain_lines_give_mean_loss_and_speed_without_pauses(train, capsys):
    train(Progress())
    assert capsys.readouterr().err.splitlines() == [
        "step 2  epoch 1/3  loss 1.5000  200 rows/s",
        "step 3  evaluated 1,000 rows  auc 0.7500  [/b] nan",
        "  [/b]: undefined",
        "step 4  epoch 1/3  loss 3.5000  200 rows/s",
        "trained on 500 rows in 2.5 s, 200 rows/s",
        "bound by compute: steps waited for rows 0% of the time",
    ]


def test_a_terminal_gets_a_bar_and_is_restored(train, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    train(Progress())
    shown = terminal.getvalue()
    assert "step 5  epoch 1/3  loss 5.0000" in shown
    assert "50%" in shown
    assert "[/b]: undefined" in shown
    assert shown.splitlines()[-2].endswith("200 rows/s")
    assert shown.splitlines()[-1].startswith("bound by")
    assert sys.stderr is terminal


def test_tensorboard_holds_loss_rates_speed_and_defined_metrics(train, tmp_path):
    train(TensorBoard())
    assert scalars(tmp_path) == {
        "train/loss": [(2, 1.5), (4, 3.5), (5, 5)],
        "train/rows_per_second": [(2, 200), (4, 200), (5, 200)],
        "learning_rate/dense": [(2, 0.25), (4, 0.25), (5, 0.25)],
        "eval/auc": [(3, 0.75)],
    }


def test_a_resumed_run_replaces_the_points_of_lost_steps(train, tmp_path):
    train(TensorBoard())
    next(tmp_path.iterdir()).rename(tmp_path / "events.out.tfevents.0")
    train(TensorBoard(), start=3, stop=6)
    assert scalars(tmp_path)["train/loss"] == [(2, 1.5), (4, 4), (6, 5.5)]


def test_tensorboard_can_be_switched_off(train, tmp_path):
    train(TensorBoard(), tensorboard=False)
    assert list(tmp_path.iterdir()) == []


def test_slices_take_one_line_for_each_metric(capsys):
    few = {"auc": 0.75, "auc/new=false": 0.5, "auc/new=null": 1}
    many = {"mae": 2} | {f"mae/hour={hour}": hour or math.nan for hour in range(24)}
    Progress().rec_evaluation(Evaluation(3, 10, few | many, ()))
    assert capsys.readouterr().err.splitlines() == [
        "step 3  evaluated 10 rows  auc 0.7500  mae 2.0000",
        "  auc/new: false 0.5000  null 1.0000",
        "  mae/hour: 24 slices, from 1.0000 (1) to 23.0000 (23), 1 undefined",
    ]


def test_tensorboard_keeps_the_names_of_slices(tmp_path):
    names = ["auc", "auc/city=São Paulo", "auc/city=a/b", 'auc/city="null"', "auc/city=null"]
    board = TensorBoard()
    board.rec_run_start(SimpleNamespace(model_dir=str(tmp_path), train=SimpleNamespace(tensorboard=True)), 0)
    board.rec_evaluation(Evaluation(3, 10, dict.fromkeys(names, 0.5), ()))
    board.rec_run_end()
    assert scalars(tmp_path) == {f"eval/{name}": [(3, 0.5)] for name in names}


def test_tensorboard_holds_each_extra_term_of_the_loss(tmp_path):
    options = SimpleNamespace(tensorboard=True, log_every_steps=2)
    board, job = TensorBoard(), SimpleNamespace(model_dir=str(tmp_path), train=options)
    board.rec_run_start(job, 0)
    for step in (1, 2):
        board.rec_step(job, Step(step, 1, 100, 5.0, {}, None, loss_terms={"balance": step}))
    board.rec_run_end()
    assert scalars(tmp_path)["train/loss/balance"] == [(2, 1.5)]
