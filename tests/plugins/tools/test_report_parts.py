"""The report's history, clock, sample and shuffle."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rec
from rec_models.metrics.summed import MSE
from rec_tools.report import importance, listener, sample
from rec_tools.report.history import MOST_POINTS, History
from rec_tools.report.targets import ScoredTarget


def step(number, loss=1.0, waited=0.0):
    return rec.Step(number, 1, 10, loss, {}, None, waited)


def test_an_endless_history_stays_small_and_keeps_its_means():
    history = History()
    for number in range(1, 5001):
        history.add_step(step(number, loss=number), 0.5)
        if number % 5 == 0:
            history.add_evaluation(rec.Evaluation(number, 1, {"auc": 0.5, "auc/a=b": 0.5}))
    ends = np.array([0, *(each.step for each in history.stretches)])
    assert MOST_POINTS / 2 < len(history.stretches) <= MOST_POINTS == len(history.evaluations)
    assert [each.total_loss / each.rows for each in history.stretches] == list((ends[:-1] + 1 + ends[1:]) / 2)
    steps = [at for at, _ in history.evaluations]
    assert (steps[0], steps[-1], history.evaluations[0][1]) == (5, 5000, {"auc": 0.5})
    assert np.diff(steps).max() <= 2 * 5000 / MOST_POINTS


def test_a_resume_forgets_lost_steps_and_survives_damage(tmp_path):
    history, path = History(), tmp_path / "history"
    for number in range(1, 6):
        history.add_step(step(number), 1)
        history.add_evaluation(rec.Evaluation(number, 1, {}))
    history.save(path)
    resumed = History.load(path, 3)
    assert [each.step for each in resumed.stretches] == [at for at, _ in resumed.evaluations] == [1, 2, 3]
    assert History.load(path, 0) == History()
    path.write_text("[")
    assert History.load(path, 3) == History()


def test_time_goes_to_what_took_it(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.time = clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(listener, "time", clock)
    report = listener.Report()
    report.rec_run_start(SimpleNamespace(model_dir=tmp_path, train=SimpleNamespace(report=True)), 0)
    clock.now += 5
    report.rec_step(step(1, waited=2))
    clock.now += 7
    report.rec_evaluation(rec.Evaluation(1, 1, {}))
    clock.now += 11
    report.rec_checkpoint()
    clock.now += 13
    (tmp_path / "export").mkdir()
    os.utime(tmp_path / "export", (clock.now, clock.now))
    clock.now += 1
    report.rec_step(step(2))
    report.rec_checkpoint()
    seconds = json.loads((tmp_path / ".report.json").read_text())["seconds"]
    assert seconds == {"input": 2, "compute": 4, "evaluation": 7, "checkpoints": 11, "export": 13}


@pytest.mark.parametrize("claimed_rows", [100_000, sample.READ_WHOLE_ROWS + 1])
def test_a_sample_of_sorted_rows_covers_them_evenly(tmp_path, monkeypatch, claimed_rows):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 2000)
    for index, numbers in enumerate(np.split(np.arange(100_000), 16)):
        pq.write_table(pa.table({"row": numbers}), tmp_path / f"{index:02}.parquet", row_group_size=1000)
    reader = rec.open_reader(str(tmp_path / "*.parquet"))
    drawn = sample.draw_sample(reader, claimed_rows, np.random.default_rng(0))["row"].to_numpy()
    assert len(set(drawn)) == len(drawn) == 2000
    assert np.bincount(drawn // 25_000) == pytest.approx([500] * 4, rel=0.15)
    assert drawn[:500].mean() == pytest.approx(50_000, rel=0.1)


def test_a_shuffle_moves_rows_whole():
    nested = [[[1, 2], [3]], [], [[4]], [[], [5, 6, 7]], [[8], [9]]]

    def flat(rows):
        items = [item for row in rows for item in row]
        values = [value for item in items for value in item]
        return {"f.lengths": [*map(len, rows)], "f.key_lengths": [*map(len, items)], "f.values": values}

    tensors = {key: torch.tensor(each) for key, each in flat(nested).items()}
    shuffled = importance._shuffled(tensors, ["f"], np.random.default_rng(0))
    expected = flat([nested[row] for row in np.random.default_rng(0).permutation(5)])
    assert {key: each.tolist() for key, each in shuffled.items()} == expected != flat(nested)


@pytest.mark.parametrize("count", [200, 1000])
def test_importance_finds_what_matters_among_many_features_in_a_bounded_number_of_passes(count):
    random, passes = np.random.default_rng(0), []
    tensors = {f"f{index}.values": torch.from_numpy(random.normal(size=256)) for index in range(count)}
    specs = [SimpleNamespace(name=f"f{index}", is_sequence=False) for index in range(count)]

    def score(index, given):
        passes.append(index)
        return [(2 * given["f7.values"] + given["f150.values"]).numpy()]

    (truth,) = score(0, tensors)
    task = ScoredTarget("", "value", truth, truth, np.ones(256), None, "mse", MSE(MSE.Config()))
    found = importance.measure_importance([task], specs, [tensors], score, random)
    (losses,) = found.by_target
    assert list(losses)[:2] == ["f7", "f150"]
    assert list(losses.values()) == pytest.approx([8, 2] + [0] * 62, rel=0.3)
    assert found.has_blocks
    assert len(passes) < 180
