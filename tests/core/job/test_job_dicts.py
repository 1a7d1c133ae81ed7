"""Jobs as dicts, whose sources are frames."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toy import HISTORY, JOB, exported_weights, rows

import rec
from rec.export.columns import as_rows, slices_of
from rec.io.source import resolve_source


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_on(train, evaluation=None, **keys):
    data = JOB["data"] | {"train": train, "eval": evaluation}
    return copy.deepcopy(JOB) | {"data": data} | keys


def stored(frame):
    return resolve_source(frame, rec.Plugins()).uri[0]


def test_a_dict_is_the_job_of_its_file(project):
    given = copy.deepcopy(JOB)
    assert rec.load_job(given, ["seed=3"]) == project.job("seed=3")
    changes = {"model.hidden_units": np.array([4, 2]), "features.user.num_buckets": np.int64(8)}
    assert rec.load_job(given, changes) == project.job(
        "model.hidden_units=[4, 2]", "features.user.num_buckets=8"
    )
    assert given == JOB
    assert not project.model_dir.exists()


def test_mistakes_in_a_dict_name_their_keys():
    frame = rows(5).to_pandas()
    job = job_on(frame.assign(odd=[1, "a", 2, 3, 4]), frame[["user", "user"]], seed=frame, metrics={"auc"})
    job["features"][1]["embeding_dim"] = 4
    with pytest.raises(rec.RecError) as caught:
        rec.load_job(job, {"train.num_epochs": "many"})
    for expected in [
        "data.train: the values of the column 'odd' do not fit",
        "data.eval: the frame has 2 columns named 'user'",
        "seed: should be a whole number, not a DataFrame",
        "metrics: a set has no fixed order",
        "features.item.embeding_dim: unknown key",
        "override, train.num_epochs: should be a whole number",
    ]:
        assert expected in str(caught.value)


def test_the_same_rows_are_one_file_whatever_holds_them():
    table = pa.table(
        {"id": [1, 2, 3], "kind": ["a", None, "b"], "x": [0.5, None, 2.0], "seen": [["a"], [], None]}
    )
    frame, polars = table.to_pandas(), pl.from_arrow(table)
    alike = [
        frame,
        frame.set_axis([7, 7, 2]),
        frame.set_index("id", drop=False),
        frame.astype({"kind": pd.CategoricalDtype(["z", "b", "a"]), "id": "Int64"}),
        polars,
        polars.lazy(),
        polars.cast({"kind": pl.Categorical, "seen": pl.List(pl.Categorical)}),
        polars.cast({"kind": pl.Enum(["b", "a"])}),
        pa.concat_tables([table[:1], table[1:]]),
        table.to_batches()[0],
        table.to_reader(),
    ]
    assert {stored(each) for each in alike} == {stored(table)}
    assert pq.read_table(stored(table)).to_pylist() == table.to_pylist()
    assert pq.read_table(stored(frame.set_index("id"))).to_pylist() == table.to_pylist()
    assert stored(frame[::-1]) != stored(frame)


def test_training_and_scoring_read_an_odd_frame_alike():
    frame = pd.DataFrame({0: pd.arrays.SparseArray([0.0, 2.0]), "bin": pd.cut([1, 9], [0, 5])})
    frame.index = pd.Index(["u", "v"], name="user")
    expected = {"0": [0.0, 2.0], "bin": ["(0, 5]", None], "user": ["u", "v"]}
    assert pq.read_table(stored(frame)).to_pydict() == expected
    [scored] = slices_of(as_rows(frame), None, list(expected), 9, "")
    assert pa.table(scored).to_pydict() == expected
    assert list(frame.columns) == [0, "bin"]
    with pytest.raises(rec.RecError, match="Parquet cannot hold the frame"):
        stored(pd.DataFrame({"empty": [{}]}))


def test_frames_train_as_their_files_do(finished):
    train, evaluation = finished.train_rows.to_pandas(), pl.from_arrow(finished.eval_rows)
    job = job_on(train, evaluation.lazy(), model_dir="frames [1]", features=[*JOB["features"], HISTORY])
    result = rec.run(rec.load_job(job, ["data.num_workers=1"]))
    assert result.metrics == finished.run().metrics
    expected, weights = exported_weights(finished.export), exported_weights(result.export_dir)
    assert all(weights[name].equal(tensor) for name, tensor in expected.items())
    assert rec.run(rec.load_job("frames [1]/job.yaml")) == result

    model = rec.load_model(result.export_dir)
    scores = model.predict(finished.eval_rows)
    assert (
        model.predict(evaluation.cast({"item": pl.Categorical})) == scores == model.predict(evaluation.lazy())
    )


def test_only_the_same_rows_resume():
    frame = rows(256).to_pandas()
    job, holdout = job_on(frame), {"data.holdout": {"by": "user", "fraction": 0.25}}
    first = rec.run(rec.load_job(job, holdout | {"train.num_steps": 2}))
    frame.loc[0, "price"], price = 0.5, frame.loc[0, "price"]
    for steps in (2, 3):
        with pytest.raises(rec.RecError, match=r"other rows than those of the frame in data\.train"):
            rec.run(rec.load_job(job, holdout | {"train.num_steps": steps}))
    frame.loc[0, "price"] = price
    loaded = rec.load_job(job, holdout | {"train.num_steps": 3})
    frame["label"] = 7  # The job has its own copy.
    assert (first.step, rec.run(loaded).step) == (2, 3)


def test_a_frame_that_is_trained_on_is_not_evaluated_on():
    seen, other = rows(64), rows(64, seed=1)
    with pytest.raises(rec.RecError, match=r"data\.eval"):
        rec.run(rec.load_job(job_on([seen, other], seen.to_pandas())))
