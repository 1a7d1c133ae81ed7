"""Keeping the export that a folder holds in service, for as long as it is sound."""

import gc
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import rec
from rec_serve.metrics import Metrics
from rec_serve.version import Source, Version, files_of, load_version

logger = logging.getLogger("rec.serve")

Stamp = frozenset[tuple[str, int, int, int]]


class Watcher:
    """A request takes `current` once, so it is scored by one model whatever happens meanwhile."""

    current: Version

    def __init__(self, source: Source, metrics: Metrics) -> None:
        self._source, self._metrics = source, metrics
        self.problem: str | None = None
        """Why the folder's export is not the one in service."""
        while True:
            self._tried = self._seen = self._stamp()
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
            thread.join()

    def check(self) -> None:
        """Try the folder's export, once, if it has changed and then stayed the same since the last check."""
        earlier, self._seen = self._seen, self._stamp()
        if self._seen == self._tried or self._seen != earlier:
            return
        try:
            self._serve(load_version(self._source))
            logger.info("Now serving step %d.", self.current.model.step)
        except Exception as error:
            if self._stamp() != self._seen:  # It was replaced while it was read, and is not to blame.
                return
            self.problem = (
                str(error) if isinstance(error, rec.RecError) else f"{type(error).__name__}: {error}"
            )
            self._metrics.loads.labels("failed").inc()
            self._metrics.rejected.set(1)
            logger.warning("Step %d stays in service. %s", self.current.model.step, self.problem)
        self._tried = self._seen
        gc.collect()  # Gives the old tables back now.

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
        """It covers every file, so that a copy which was caught half-way is tried again."""
        folder = self._source.export
        try:
            stats = {str(name): (folder / name).stat() for name in files_of(folder)}
        except (OSError, rec.RecError):  # Loading reports it.
            return frozenset()
        return frozenset((path, each.st_ino, each.st_size, each.st_ctime_ns) for path, each in stats.items())
