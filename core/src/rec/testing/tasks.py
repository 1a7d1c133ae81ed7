"""What the commands rely on in a task."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rec.errors import RecError
from rec.export.load import ExportedModel, load_model
from rec.io.reader import ALL_COLUMNS
from rec.job.load import load_job
from rec.job.schema import Job
from rec.plugins.hooks import RunResult
from rec.task.commands import check, evaluate, export, run
from rec.testing.subject import require, surviving

_ROWS = 16
_K = 5
_INTERRUPTING = """
import rec


@rec.hookimpl
def rec_step():
    raise InterruptedError


@rec.hookimpl
def rec_checkpoint():
    raise InterruptedError
"""
"""A local plugin that ends a run after its first step, or after its first saved part."""

Answers = dict[str, list[list[dict[str, Any]]]]
"""By the call that gave them, the results of each row."""


def check_task(job_file: str | os.PathLike[str], *overrides: str) -> None:
    """Check that the task of a small job gives the same result, however it is stopped, repeated or exported.

    The runs take place in a temporary folder, not in the job's `model_dir`. The export is asked about the
    first rows of `data.eval`, or else of `data.train`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def job_in(model_dir: str, *more: str) -> Job:
            job = load_job(job_file, [*overrides, f"model_dir={json.dumps(str(folder / model_dir))}", *more])
            assert isinstance(job, Job), "The job has no model."
            return job

        job = job_in("whole")
        with surviving("`rec check`", "`check` is called on a task that has not been fitted."):
            check(job, _ROWS * 64)
        require(not any(folder.iterdir()), "`rec check` wrote to model_dir", "Write only in `fit`.")
        with surviving("`rec run`", "It calls `fit`, `evaluate` and `export`, in that order."):
            result = run(job)
        answers = _check_export(job, result, folder)
        _check_later_commands(job, result, answers)
        _check_measuring(job, result)

        (folder / "interrupting.py").write_text(_INTERRUPTING, encoding="utf-8")
        plugins = json.dumps([*job.plugins, str(folder / "interrupting.py")])
        with surviving("resuming a run", "`fit` is called again on a new task, and skips the saved parts."):
            with suppress(InterruptedError):
                run(job_in("resumed", f"plugins={plugins}"))
            resumed = run(job_in("resumed"))
        require(
            _are_close([resumed.metrics, _answers(job, resumed.export_dir)], [result.metrics, answers]),
            "a run that was interrupted and resumed ends with another model than a whole run",
            "Draw at random only from the job's seed, and read an earlier part from the folder that "
            "`run.part` gives.",
        )


def _check_export(job: Job, result: RunResult, folder: Path) -> Answers:
    """Ask a copy of the export, while the run that made it is out of reach."""
    assert result.export_dir is not None
    copy, model_dir = shutil.copytree(result.export_dir, folder / "copy"), Path(job.model_dir)
    hidden = model_dir.rename(folder / "hidden")
    try:
        remedy = "Write all that `open` needs in `export`. The job of an export lacks the keys of training."
        with surviving("using the export apart from its run", remedy):
            model = load_model(copy, trust_plugins=True)
            rows = _first_rows(job, model)
            answers = _ask(model, rows)
    finally:
        hidden.rename(model_dir)
    require(answers, "the export neither predicts nor recommends", "Set its `schema` or `item_id_field`.")
    _check_answers(model, answers, rows.num_rows)
    for row in range(rows.num_rows):
        require(
            _are_close(
                _ask(model, rows.slice(row, 1)), {call: [each[row]] for call, each in answers.items()}
            ),
            f"row {row} gets another answer alone than in its batch",
            "Let an answer depend only on its own row, and keep nothing from one call to the next.",
        )
    return answers


def _check_answers(model: ExportedModel, answers: Answers, rows: int) -> None:
    for call, by_row in answers.items():
        require(len(by_row) == rows, f"`{call}` gave {len(by_row)} results for {rows} rows", "Give one each.")
        numbers = [x for found in by_row for each in found for x in each.values() if isinstance(x, float)]
        remedy = "A row may have missing values, and ids that training never met."
        require(all(map(math.isfinite, numbers)), f"`{call}` gave a score that is not finite", remedy)
    for found in answers.get("recommend", []):
        items, scores = ([each[name] for each in found] for name in (model.item_id_field or "", "score"))
        require(
            len(set(items)) == len(items) <= _K and scores == sorted(scores, reverse=True),
            f"`recommend` with k={_K} gave the items {items}, with the scores {scores}",
            "Give at most k distinct items for a row, the best first.",
        )


def _check_later_commands(job: Job, result: RunResult, answers: Answers) -> None:
    """Each of these makes a new task, which has only the checkpoint to go by."""
    remedy = "Read what was learned from the checkpoint, and keep none of it on the task."
    with surviving("running the finished job again", remedy):
        again = run(job)
    require(
        _are_close([again.step, again.metrics], [result.step, result.metrics]),
        f"running the finished job again gave {again.metrics}, not {result.metrics}",
        remedy,
    )
    if result.eval:
        with surviving("`rec eval`", remedy):
            metrics = evaluate(job).metrics
        require(
            _are_close(metrics, result.eval.metrics),
            f"`rec eval` gave {metrics}, and the run {result.eval.metrics}",
            remedy,
        )
    with surviving("`rec export`", remedy):
        exported = _answers(job, export(job))
    require(_are_close(exported, answers), "`rec export` gives other answers than the run's export", remedy)


def _check_measuring(job: Job, result: RunResult) -> None:
    """An export may refuse to be measured. Otherwise it must agree with the run, where both have a metric."""
    assert result.export_dir is not None
    if not (job.data.eval and result.eval):
        return
    try:
        measuring = load_model(result.export_dir, trust_plugins=True).measuring()
    except RecError:
        return
    remedy = "Let `measuring` of the export measure as the task's `evaluate` does, or refuse."
    with surviving("`rec eval` of the export", remedy):
        metrics = measuring.evaluate(job.data.eval).metrics
        batches = [[outcome.rows for outcome in each] for each in measuring.outcomes(job.data.eval)]
    for rows in map(np.concatenate, zip(*batches, strict=True)):
        require(
            (np.diff(rows, prepend=-1, append=measuring.rows) > 0).all(),
            f"the outcomes of {measuring.rows} input rows are for the rows {rows[:_ROWS].tolist()} and so on",
            "Give each outcome the indices of its rows in the whole input, in ascending order.",
        )
    shared = {name: value for name, value in result.eval.metrics.items() if name in metrics}
    require(
        job.export.tables != "fp32" or _are_close({name: metrics[name] for name in shared}, shared),
        f"`rec eval` of the export gave {metrics}, and the run {result.eval.metrics}",
        remedy,
    )


def _answers(job: Job, folder: Path | None) -> Answers:
    assert folder is not None
    model = load_model(folder, trust_plugins=True)
    return _ask(model, _first_rows(job, model))


def _first_rows(job: Job, model: ExportedModel) -> pa.RecordBatch:
    source = job.data.eval or job.data.train
    assert source is not None
    wanted = model.inputs | (model.recommend_inputs if model.item_id_field else {})
    text_columns = [name for name, column in wanted.items() if column.kind != "number"]
    reader = source.component(source, columns=ALL_COLUMNS, text_columns=text_columns)
    with closing(reader.to_batches(_ROWS)) as batches:
        return next(batches)


def _ask(model: ExportedModel, rows: pa.RecordBatch) -> Answers:
    answers: Answers = {}
    if model.schema.names:
        answers["predict"] = [[scores] for scores in model.predict(rows).to_pylist()]
    if model.item_id_field:
        answers["recommend"] = [[] for _ in range(rows.num_rows)]
        for result in model.recommend(rows, k=_K).to_pylist():
            answers["recommend"][result.pop("row")].append(result)
    return answers


def _are_close(found: Any, expected: Any) -> bool:
    """Whether nested values are equal but for rounding. An undefined metric equals itself."""
    if isinstance(expected, Mapping):
        return found.keys() == expected.keys() and all(_are_close(found[x], expected[x]) for x in expected)
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(_are_close, found, expected))
    if isinstance(expected, float):
        both_nan = math.isnan(found) and math.isnan(expected)
        return both_nan or math.isclose(found, expected, rel_tol=1e-4, abs_tol=1e-5)
    return bool(found == expected)
