"""The process that sends a journal to MLflow. `delivery.py` starts it, and reads the lines that it prints."""

import fcntl
import json
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from rec_mlflow.journal import Journal, read_json

_POLL_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 30
_SLOWEST_UPLOAD = 100_000  # In bytes per second.
# These keep a request below MLflow's limit of 1 MB, even with the longest names and values.
_METRICS_PER_REQUEST = 500
_PARAMS_PER_REQUEST = 15


class Sender:
    """Sends the events that an MLflow run lacks. Sending one twice does no harm."""

    def __init__(self, journal: Journal, uri: str, experiment: str, timeout: float) -> None:
        self._journal, self._uri, self._experiment, self._timeout = journal, uri, experiment, timeout
        self._database = Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None
        self._client = self._connect()
        self.run_id = self._find_or_create_run()
        sent = read_json(journal.sent)
        # A run that is new, or on another tracker, gets the whole history.
        self._offset: int = sent["offset"] if sent.get("run_id") == self.run_id else 0

    def send(self) -> None:
        metrics: list[Metric] = []
        end = self._offset
        for event, end in self._journal.read(self._offset):
            if event["kind"] == "metrics":
                metrics += [Metric(*pair, event["time"], event["step"]) for pair in event["values"].items()]
                if len(metrics) < _METRICS_PER_REQUEST:
                    continue
            self._send_metrics(metrics)
            metrics = []
            if event["kind"] == "start":
                self._send_start(event)
            elif event["kind"] == "end" and next(self._journal.read(end), None) is None:
                self._send_end(event)  # The report and export of earlier attempts have been replaced.
            self._advance(end)
        if metrics:
            self._send_metrics(metrics)
            self._advance(end)

    def _connect(self) -> MlflowClient:
        if self._database is None:
            with _limit(self._timeout):
                return MlflowClient(self._uri)
        # Creating the tables must be neither cut short nor done by two runs at once.
        self._database.parent.mkdir(parents=True, exist_ok=True)
        with _locked(Path(f"{self._database}.lock"), self._timeout + 60):
            return MlflowClient(self._uri)

    def _call(self, method: str, *arguments: Any, size: int = 0, **options: Any) -> Any:
        """Call the client within the time limit, which grows with the `size` of an upload."""
        with _limit(self._timeout + size / _SLOWEST_UPLOAD):
            return getattr(self._client, method)(*arguments, **options)

    def _experiment_id(self) -> str:
        if (experiment := self._call("get_experiment_by_name", self._experiment)) is None:
            # MLflow would keep a SQLite store's artifacts in the working directory.
            beside = self._database and self._database.resolve().with_name("mlruns").as_uri()
            try:
                return str(self._call("create_experiment", self._experiment, beside))
            except MlflowException:  # Another run may just have created it.
                if (experiment := self._call("get_experiment_by_name", self._experiment)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise ValueError(f"the experiment {self._experiment!r} was deleted: restore it, or name another")
        return str(experiment.experiment_id)

    def _find_or_create_run(self) -> str:
        """The run is found by a tag, since the answer that held its id may never have arrived."""
        experiment, identity = self._experiment_id(), read_json(self._journal.identity)
        tags = {"rec.key": identity["key"]}
        if identity["checkpoints"]:
            tags["rec.checkpoints"] = identity["checkpoints"]
        # A run that resumes on another machine has nothing left but its checkpoints.
        for tag in tags if identity["is_lost"] else ["rec.key"]:
            query = f"tags.`{tag}` = '{tags[tag]}'"
            if runs := self._call("search_runs", [experiment], query, ViewType.ALL, max_results=1):
                if runs[0].info.lifecycle_stage != "active":
                    self._call("restore_run", runs[0].info.run_id)
                return str(runs[0].info.run_id)
        first, _ = next(self._journal.read(0))
        return str(self._call("create_run", experiment, first["time"], tags).info.run_id)

    def _send_start(self, event: dict[str, Any]) -> None:
        known = self._call("get_run", self.run_id).data
        params, tags = [], [RunTag(*pair) for pair in event["tags"].items()]
        for key, value in event["params"].items():
            # MLflow never lets a parameter change.
            if key not in known.params:
                params.append(Param(key, value))
            elif known.params[key] != value or f"rec.changed.{key}" in known.tags:
                tags.append(RunTag(f"rec.changed.{key}", value))
        self._call("update_run", self.run_id, "RUNNING", event["name"])
        self._send_batches("params", params, _PARAMS_PER_REQUEST)
        self._send_batches("tags", tags, _PARAMS_PER_REQUEST)
        self._upload(self._journal.job)

    def _send_metrics(self, metrics: list[Metric]) -> None:
        self._send_batches("metrics", metrics, _METRICS_PER_REQUEST)

    def _send_batches(self, kind: str, items: list[Any], count: int) -> None:
        for start in range(0, len(items), count):
            batch: dict[str, Any] = {kind: items[start : start + count]}
            self._call("log_batch", self.run_id, synchronous=True, **batch)

    def _send_end(self, event: dict[str, Any]) -> None:
        # The status goes first, since it is true even if the artifact store is down.
        self._call("set_terminated", self.run_id, event["status"], event["time"])
        if event["report"]:
            self._upload(self._journal.report)
        if event["export"]:
            export = self._journal.model_dir / "export"
            if not export.is_dir():
                raise ValueError(f"{export} is gone: make it again with rec export")
            for file in sorted(filter(Path.is_file, export.rglob("*"))):
                self._upload(file, str(event["export"] / file.parent.relative_to(export)))
            self._call("set_tag", self.run_id, "rec.export", event["export"], synchronous=True)

    def _upload(self, file: Path, folder: str | None = None) -> None:
        self._call("log_artifact", self.run_id, str(file), folder, size=file.stat().st_size)

    def _advance(self, offset: int) -> None:
        self._offset = offset
        self._journal.sent.write_text(json.dumps({"run_id": self.run_id, "offset": offset}))


@contextmanager
def _limit(seconds: float) -> Iterator[None]:
    """SIGALRM ends this process when the time is up, even inside a database driver."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _locked(path: Path, seconds: float) -> Iterator[None]:
    with path.open("a") as lock:
        with _limit(seconds):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def main(model_dir: str, experiment: str, timeout: str, parent: str) -> None:
    """Send until a line on stdin asks for a last attempt, or until the parent is gone."""
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What MLflow prints must not get among the lines for the parent.
    journal, uri = Journal(Path(model_dir)), os.environ["MLFLOW_TRACKING_URI"]
    sender, pause = None, 0
    while True:
        is_last = bool(select.select([sys.stdin], [], [], pause)[0])
        if os.getppid() != int(parent):
            return
        try:
            with _locked(journal.model_dir / ".mlflow.lock", float(timeout)):
                sender = sender or Sender(journal, uri, experiment, float(timeout))
                sender.send()
            news, pause = {"run_id": sender.run_id}, _POLL_SECONDS
        except Exception as error:
            # The run is looked up again, since it may have been deleted.
            sender, pause = None, min(2 * pause or _POLL_SECONDS, _LONGEST_PAUSE_SECONDS)
            news = {"problem": _cause(error)}
        print(json.dumps(news), file=pipe, flush=True)
        if is_last:
            return


def _cause(error: BaseException) -> str:
    """MLflow wraps a plain cause, such as a refused connection, in long messages."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, OSError) and inner.strerror:
            return str(inner)
        inner = inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__


if __name__ == "__main__":
    main(*sys.argv[1:])
