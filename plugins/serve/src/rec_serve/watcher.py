"""Keeping the export that a folder or a URI holds in service, for as long as it is sound."""

import gc
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import rec
from rec.task import accessing, locate
from rec_serve.metrics import Metrics
from rec_serve.version import Source, Version, load_version

logger = logging.getLogger("rec.serve")

Stamp = frozenset[tuple[str, int, int, int]] | bytes
"""What changes when an export does: the state of its local files, or its remote manifest."""

_MOST_CHECKS_BETWEEN_TRIES = 256
_SECONDS_TO_STOP = 10


class Watcher:
    """A request takes `current` once, so it is scored by one model whatever happens meanwhile."""

    current: Version

    def __init__(self, source: Source, metrics: Metrics) -> None:
        self._source, self._metrics = source, metrics
        self.problem: str | None = None
        """Why the folder's export is not the one in service."""
        self._uri = str(source.export)
        self._is_remote = "://" in self._uri and not self._uri.startswith("file://")
        self._checks_to_skip = self._pause = 0
        while True:
            self._served = self._tried = self._seen = self._stamp()
            try:
                self._serve(load_version(source))
                return
            except (rec.RecError, OSError):
                if self._stamp() == self._tried:
                    raise

    @contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        """Check the folder this often within the block. 0 is never."""
        stop = threading.Event()

        def watch() -> None:
            while seconds and not stop.wait(seconds):
                self.check()

        thread = threading.Thread(target=watch, name="rec-serve-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(_SECONDS_TO_STOP)  # It may be waiting out an outage of the store.

    def check(self) -> None:
        """Look for a new export, and put it into service if it is sound."""
        if self._is_remote:
            self._check_store()
        else:
            self._check_folder()

    def _check_folder(self) -> None:
        """Try the folder's export, once, if it has changed and then stayed the same since the last check."""
        earlier, self._seen = self._seen, self._stamp()
        if self._seen != self._tried and self._seen == earlier:
            self._try()

    def _check_store(self) -> None:
        """A check is one request, for the manifest.

        A refused export is tried again at growing intervals, since the store may have failed, or a plain
        copy may still be under way.
        """
        try:
            self._seen = self._stamp()
        except rec.RecError as error:
            self._report(str(error))
            return
        if self._seen == self._served:
            self.problem, self._tried = None, self._seen
            self._metrics.rejected.set(0)
        elif self._seen == self._tried and self._checks_to_skip:
            self._checks_to_skip -= 1
        else:
            is_again = self._seen == self._tried
            self._pause = min(2 * self._pause + 1, _MOST_CHECKS_BETWEEN_TRIES) if is_again else 0
            self._checks_to_skip = self._pause
            self._try()

    def _try(self) -> None:
        try:
            self._serve(load_version(self._source))
            self._served = self._seen
            logger.info("Now serving step %d.", self.current.model.step)
        except Exception as error:
            if not self._is_remote and self._stamp() != self._seen:
                return  # It was replaced while it was read, and is not to blame.
            self._metrics.loads.labels("failed").inc()
            is_known = isinstance(error, rec.RecError)
            self._report(str(error) if is_known else f"{type(error).__name__}: {error}")
        self._tried = self._seen
        gc.collect()  # Gives the old tables back now.

    def _report(self, problem: str) -> None:
        if problem != self.problem or not self._is_remote:
            logger.warning("Step %d stays in service. %s", self.current.model.step, problem)
        self.problem = problem
        self._metrics.rejected.set(1)

    def _serve(self, version: Version) -> None:
        warn = version.model.on_unknown

        def count_and_warn(counts: Mapping[str, tuple[int, int]]) -> None:
            self._metrics.count_unknown_values(counts)
            warn(counts)

        version.model.on_unknown = count_and_warn
        version.model.on_out_of_range = self._metrics.count_out_of_range
        if version.items is not None:
            version.items.on_unknown = self._metrics.count_unknown_items
        self.current, self.problem = version, None
        self._metrics.loads.labels("ok").inc()
        self._metrics.rejected.set(0)
        self._metrics.step.set(version.model.step)

    def _stamp(self) -> Stamp:
        fs, path = locate(self._uri)
        if self._is_remote:
            with accessing(self._uri):
                try:
                    return bytes(fs.cat_file(f"{path.rstrip('/')}/export.json"))
                except FileNotFoundError:  # Loading reports it.
                    return b""
        # It covers every file, so that a copy which was caught half-way is tried again.
        try:
            files = (Path(path, name) for name in rec.export_files(path))
            stats = {str(file): file.stat() for file in files if file.is_file()}
        except (OSError, rec.RecError):  # Loading reports it.
            return frozenset()
        return frozenset((file, each.st_ino, each.st_size, each.st_ctime_ns) for file, each in stats.items())
