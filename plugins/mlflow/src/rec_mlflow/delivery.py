"""Runs the sender in a process of its own, where MLflow can neither slow training nor hang it."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import rec
from rec_mlflow.config import MlflowConfig
from rec_mlflow.journal import Journal

logger = logging.getLogger("rec.mlflow")

_RESTART_SECONDS = 30


class Delivery:
    """Keeps a sender running until the run ends, and tells the user how it fares."""

    def __init__(self, journal: Journal, config: MlflowConfig) -> None:
        self._journal, self._config = journal, config
        self._tracker = rec.without_credentials(config.uri)
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, name="rec-mlflow", daemon=True)
        self._lock = threading.Lock()
        self._has_launched = threading.Event()
        self._is_ending = threading.Event()
        self._is_abandoned = self._has_warned = False
        self._problem: str | None = None
        self._run_id: str | None = None

    def start(self) -> None:
        self._thread.start()
        # A loader worker that was forked just then would keep the sender's ends of the pipes open.
        self._has_launched.wait()

    def finish(self) -> None:
        """Wait until all is sent or the tracker fails once more, and say which it was."""
        self._drain()
        if self._problem:
            logger.warning(
                "Part of this run is not in MLflow at %s (%s). Send the rest with `rec mlflow-send JOB`.",
                self._tracker,
                self._problem,
            )

    def send_now(self) -> None:
        """Make one attempt to send all that is left."""
        self._is_ending.set()
        self.start()
        self._drain()
        if self._problem:
            raise rec.RecError(self._problem, where=self._tracker, remedy="Nothing is lost. Try again later.")

    def abandon(self) -> None:
        with self._lock:
            self._is_abandoned = True
            self._is_ending.set()
            if self._process:
                self._process.kill()

    def _drain(self) -> None:
        try:
            with self._lock:
                self._is_ending.set()
                self._ask_to_end()
            self._thread.join()
        finally:
            self.abandon()
        if not self._problem:
            logger.info("Tracked as the MLflow run %s at %s", self._run_id, self._tracker)

    def _ask_to_end(self) -> None:
        # Closing the pipe would not do, since forked loader workers may hold it open too.
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError, ValueError):
                self._process.stdin.write(b"\n")

    def _supervise(self) -> None:
        while True:
            try:
                self._run_sender()
            except (OSError, ValueError) as error:
                self._note_problem(f"the sender failed: {error}")
            finally:
                self._has_launched.set()
            if self._is_ending.is_set():
                return
            self._is_ending.wait(_RESTART_SECONDS)

    def _run_sender(self) -> None:
        config = self._config
        arguments = [str(self._journal.model_dir), config.experiment, str(config.timeout_seconds)]
        with self._lock:
            if self._is_abandoned:
                return
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rec_mlflow.sender", *arguments, str(os.getpid())],
                env=sender_environment(config),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # After Ctrl-C it must live to record how the run ended.
            )
            if self._is_ending.is_set():
                self._ask_to_end()
        self._has_launched.set()
        with process:
            for line in process.stdout or ():
                news = json.loads(line)
                self._run_id = news.get("run_id", self._run_id)
                self._note_problem(news.get("problem"))
        if process.returncode == -signal.SIGALRM:
            self._note_problem("it did not answer in time")
        elif process.returncode and not self._is_abandoned:
            self._note_problem(f"the sender ended with status {process.returncode}")

    def _note_problem(self, problem: str | None) -> None:
        # MLflow quotes the tracker's address in its errors, with any password.
        self._problem = problem and " ".join(map(rec.without_credentials, problem.split()))[:300]
        if problem and not self._has_warned and not self._is_ending.is_set():
            self._has_warned = True
            logger.warning(
                "Cannot send to MLflow at %s (%s). Training goes on, and all is sent when MLflow is back.",
                self._tracker,
                self._problem,
            )


def sender_environment(config: MlflowConfig) -> dict[str, str]:
    """The URI goes here and not among the arguments, which other users of the machine can read."""
    return os.environ | {
        "MLFLOW_TRACKING_URI": config.tracking_uri,
        # MLflow reads these as it is imported. The second one would overrule the first.
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "_MLFLOW_TESTING_TELEMETRY": "false",
        # The sender repeats what failed, and knows when to stop.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(int(config.timeout_seconds) + 1),
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }


def send_remainder(job: "rec.Job | rec.EncodeJob") -> None:
    """What `rec mlflow-send` does."""
    if not isinstance(job, rec.Job) or (config := job.block(MlflowConfig)) is None:
        raise rec.RecError("this job names no tracker", where="mlflow", remedy="Set mlflow.uri.")
    journal = Journal(Path(job.model_dir))
    if not journal.events.exists():
        raise rec.RecError(
            "no run in this folder was tracked",
            where=job.model_dir,
            remedy="Give the model_dir of a run whose job had an `mlflow:` block.",
        )
    Delivery(journal, config).send_now()
