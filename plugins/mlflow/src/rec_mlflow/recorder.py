"""What is recorded of a run. It goes to the journal, so training never waits for the tracker."""

import html
import json
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

import rec
from rec_mlflow.config import MlflowConfig
from rec_mlflow.delivery import Delivery
from rec_mlflow.journal import Journal, read_json
from rec_mlflow.names import checksum, safe_name, shortened

_JOB_IN_REPORT = re.compile(r"# The resolved job, written by rec\.[^<]*")


class Recorder:
    """Records one attempt at a run, from its start or a resume to its end."""

    def __init__(self, job: rec.Job, config: MlflowConfig) -> None:
        self._job, self._config = job, config
        self._journal = Journal(Path(job.model_dir))
        self._report = self._journal.model_dir / "report.html"
        self._recent = rec.StepMeter()
        self._last: rec.Step | None = None
        self._job_text = ""
        self._earlier_report: int | None = None
        self.delivery = Delivery(self._journal, config)

    def start(self, step: int) -> None:
        journal = self._journal
        saved = (journal.model_dir / "job.yaml").read_bytes()
        options = _unexpanded(yaml.load(saved, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        options.pop("mlflow", None)
        self._job_text = yaml.safe_dump(options, sort_keys=False, allow_unicode=True)
        self._earlier_report = self._report_version()
        self._open_journal(step)
        journal.result.unlink(missing_ok=True)
        rec.write_whole(journal.job, self._job_text)
        journal.append(
            "start",
            name=self._config.run_name or rec.without_variables(journal.model_dir.name),
            tags=self._config.tags,
            params={safe_name(key): shortened(value) for key, value in _params(options)},
        )
        self.delivery.start()
        self._recent.skip_pause()

    def add_step(self, step: rec.Step) -> None:
        self._recent.add(step)
        self._last = step
        if step.metrics:
            self._journal.append("metrics", step=step.step, values=_named("train/metrics", step.metrics))
        if step.step % self._job.train.log_every_steps == 0:
            self._write_recent()

    def add_evaluation(self, evaluation: rec.Evaluation) -> None:
        self._journal.append("metrics", step=evaluation.step, values=_metrics("eval", evaluation))
        self._recent.skip_pause()

    def add_checkpoint(self) -> None:
        self._journal.checkpointed.touch()
        self._recent.skip_pause()

    def end(self, result: rec.RunResult | None) -> None:
        self._write_recent()
        export = None
        if result:
            # MLflow shows the value of the highest step, and a later result may keep earlier weights.
            self._journal.append("metrics", step=0, values=_final_metrics(result))
            export = f"export/step-{result.step}" if result.export_dir and self._config.export else None
        was_stopped = isinstance(sys.exception(), rec.Stopped | KeyboardInterrupt)
        status = "FINISHED" if result else "KILLED" if was_stopped else "FAILED"
        self._journal.append("end", status=status, report=self._copy_report(), export=export)
        if result:
            rec.write_whole(self._journal.result, self._summary(result))
        self.delivery.finish()

    def confirm(self, result: rec.RunResult) -> None:
        """Record the result of a finished run, unless the journal has it, and send what is left."""
        journal = self._journal
        if journal.result.exists() and journal.result.read_text() == self._summary(result):
            self._open_journal(result.step)
            self.delivery.start()
            self.delivery.finish()
            return
        self.start(result.step)
        # A report that is older than the export describes other weights.
        if result.export_dir and (self._earlier_report or 0) >= result.export_dir.stat().st_mtime_ns:
            self._earlier_report = None
        self.end(result)

    def _summary(self, result: rec.RunResult) -> str:
        shown = self._config.model_dump(include={"run_name", "tags", "export"})
        return json.dumps([_final_metrics(result), shown], sort_keys=True)

    def _open_journal(self, step: int) -> None:
        """Continue the journal of this training, or begin one, which then gets its own MLflow run."""
        journal = self._journal
        if step == 0 and journal.folder.exists():
            # An attempt that died before its first checkpoint is continued too.
            is_same_job = journal.job.exists() and journal.job.read_text("utf-8") == self._job_text
            if journal.checkpointed.exists() or not is_same_job:
                shutil.rmtree(journal.folder)
        journal.folder.mkdir(exist_ok=True)
        identity = read_json(journal.identity)
        is_lost = step > 0 and not identity
        if not identity or self._is_copy_of(identity):
            identity = {"key": uuid.uuid4().hex, "is_lost": is_lost}
        uri = self._job.train.checkpoint.uri
        identity |= {
            "model_dir": str(journal.model_dir),
            "checkpoints": uri and checksum(rec.without_credentials(uri)),
        }
        rec.write_whole(journal.identity, json.dumps(identity))
        if step > 0:
            journal.checkpointed.touch()

    def _is_copy_of(self, identity: Mapping[str, Any]) -> bool:
        """A folder that was moved is the same run, but a copy must not write into its original's."""
        original = Journal(Path(identity["model_dir"]))
        has_same_key = read_json(original.identity).get("key") == identity["key"]
        return has_same_key and not original.folder.samefile(self._journal.folder)

    def _write_recent(self) -> None:
        recent, last = self._recent, self._last
        if last and recent.rows:
            values = _named("train", {"loss": recent.loss, "rows_per_second": recent.rows_per_second})
            values |= _named("loss_term", recent.loss_terms) | _named("learning_rate", last.learning_rates)
            self._journal.append("metrics", step=last.step, values=values)
            recent.clear()

    def _report_version(self) -> int | None:
        return self._report.stat().st_mtime_ns if self._report.exists() else None

    def _copy_report(self) -> bool:
        """Keep the report if this attempt wrote one. The job that it shows gives way to the tracked one."""
        if self._report_version() in (None, self._earlier_report):
            return False
        page = _JOB_IN_REPORT.sub(lambda _: html.escape(self._job_text), self._report.read_text("utf-8"))
        rec.write_whole(self._journal.report, page)
        return True


def _unexpanded(options: Any) -> Any:
    if isinstance(options, dict):
        return {key: _unexpanded(value) for key, value in options.items()}
    if isinstance(options, list):
        return [_unexpanded(value) for value in options]
    return rec.without_variables(options) if isinstance(options, str) else options


def _params(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The options by their dotted keys. A feature is one parameter, since a job may have thousands."""
    for key, value in options.items():
        if key == "features" and not prefix:
            yield from ((f"features.{each['name']}", json.dumps(each, ensure_ascii=False)) for each in value)
        elif isinstance(value, dict) and value:
            yield from _params(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _final_metrics(result: rec.RunResult) -> dict[str, float]:
    step = {"final/step": float(result.step)}
    return step | _metrics("final/eval", result.eval) | _metrics("final/test", result.test)


def _metrics(prefix: str, evaluation: rec.Evaluation | None) -> dict[str, float]:
    if evaluation is None:
        return {}
    values = _named(prefix, evaluation.metrics)
    for rule, metrics in evaluation.baselines.items():
        values |= _named(f"baseline/{safe_name(rule)}/{prefix}", metrics)
    return values


def _named(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{safe_name(name)}": float(value) for name, value in values.items()}
