"""Writing a run's `report.html`."""

import logging
from collections.abc import Callable
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

import rec
from rec_tools.bootstrap import Interval
from rec_tools.report.charts import duration, learning_curves, precise, throughput
from rec_tools.report.headline import Headline, measure_headline
from rec_tools.report.history import History
from rec_tools.report.sections import Section, task_sections
from rec_tools.report.slices import own_slices

if TYPE_CHECKING:
    from rec_tools.report.analysis import Analysis

logger = logging.getLogger("rec.report")

_SIGNATURE = b'<meta name="generator" content="rec">'

Load = Callable[[Path], rec.ExportedModel]


def write_page(
    job: rec.Job, history: History, result: rec.RunResult | None, latest: rec.Evaluation | None
) -> Path:
    folder = Path(job.model_dir)
    path = folder / "report.html"
    if path.exists() and _SIGNATURE not in path.read_bytes():
        raise rec.RecError("rec did not write this file", where=str(path), remedy="Move it away.")
    measured_step, metrics = history.evaluations[-1] if history.evaluations else (0, {})
    if measured := (result.test or result.eval) if result else latest:
        measured_step, metrics = measured.step, measured.metrics
    sections = _sections(job, result)
    load = cache(partial(rec.load_model, trust_plugins=True))
    analysis, why_not = (None, "") if sections else _analysis(job, result, load)
    page = _template().render(
        job=job,
        name=folder.name,
        written=datetime.now().astimezone(),
        is_finished=result is not None,
        history=history,
        metrics={name: value for name, value in metrics.items() if "/" not in name},
        headline=_headline(job, result, sections, load),
        measured_step=measured_step,
        measured_on="test" if result and result.test else "eval",
        baselines=measured.baselines if measured else {},
        notes=measured.notes if measured else (),
        curves=learning_curves(history, result.step if result else None),
        throughput=throughput(history) if history.stretches else None,
        own_slices=own_slices(metrics),
        sections=sections,
        analysis=analysis,
        why_not=why_not,
        resolved_job=(folder / "job.yaml").read_text(encoding="utf-8"),
    )
    rec.write_whole(path, page.encode(errors="replace"))
    return path


def _sections(job: rec.Job, result: rec.RunResult | None) -> list[Section]:
    try:
        return task_sections(job, result) if result else []
    except Exception as error:
        logger.warning("the report lacks the sections of its task: %s", error)
        return []


def _headline(job: rec.Job, result: rec.RunResult | None, sections: list[Section], load: Load) -> Headline:
    if own := {name: Interval(*ends) for each in sections for name, ends in each.intervals.items()}:
        return Headline(own, "The 95% intervals are from resampling the users.")
    if not (result and result.export_dir and (measured := result.test or result.eval)):
        return Headline()
    try:
        source = getattr(job.data, "test" if result.test else "eval", None)
        return measure_headline(load(result.export_dir), source, measured, job.seed) if source else Headline()
    except Exception as error:
        logger.warning("the report lacks the intervals of its metrics: %s", error)
        return Headline(about="The intervals failed. A warning in the run's output says why.")


def _analysis(job: rec.Job, result: rec.RunResult | None, load: Load) -> "tuple[Analysis | None, str]":
    """The analysis, or why there is none."""
    if not (result and result.export_dir):
        return None, "The run was stopped, or failed, before its final export."
    if not (measured := result.eval or result.test):
        return None, "The job has no rows to evaluate on. Set data.eval or data.holdout."
    try:
        model = load(result.export_dir)
        if not model.targets:
            why = (
                "A retrieval model ranks a whole catalogue" if model.item_id_field else "It predicts no label"
            )
            return None, f"{why}, so it is judged by the metrics above."
        if not all(target.has_one_score_per_row for target in model.targets):
            return None, "It scores several candidates in a row, so it is judged by the metrics above."
        from rec_tools.report.analysis import analyse

        return analyse(job, model, "eval" if result.eval else "test", measured.rows), ""
    except Exception as error:
        logger.warning("the report lacks its analysis of the model: %s", error)
        return None, "The analysis failed. A warning in the run's output says why."


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rec_tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(precise=precise, duration=duration, whole="{:,.0f}".format)
    return environment.get_template("page.html")
