"""Keeping the latest sound export, and the latest sound table of items, in service."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import Counter

import rec
from rec.task import accessing, locate
from rec_serve.metrics import Metrics
from rec_serve.version import Source, Version, load_export, load_version, update_export

logger = logging.getLogger("rec.serve")

_MOST_CHECKS_BETWEEN_TRIES = 256
_SECONDS_TO_STOP = 10


class _Follower:
    """Loads something anew when its stamp changes.

    What fails is tried again at growing intervals, since the disk, the memory or the store may recover.
    """

    def __init__(
        self, stamp: Callable[[], Hashable], load: Callable[[], None], loads: Counter, *, waits: bool
    ) -> None:
        """If it `waits`, a stamp must stay the same for one check, as files may still be being written."""
        self._stamp, self._load, self._loads, self._waits = stamp, load, loads, waits
        self._served = self._tried = self._seen = stamp()
        self._checks_to_skip = self._pause = 0
        self.problem: str | None = None

    def has_changed(self) -> bool:
        return self._stamp() != self._seen

    def check(self) -> None:
        try:
            earlier, self._seen = self._seen, self._stamp()
        except rec.RecError as error:
            self.problem = str(error)
            return
        if self._seen == self._served:
            self.problem, self._tried = None, self._seen
        elif self._seen == self._tried and self._checks_to_skip:
            self._checks_to_skip -= 1
        elif self._seen == earlier or not self._waits:
            self._try(is_again=self._seen == self._tried)

    def _try(self, *, is_again: bool) -> None:
        self._checks_to_skip = self._pause = (
            min(2 * self._pause + 1, _MOST_CHECKS_BETWEEN_TRIES) if is_again else 0
        )
        try:
            self._load()
            self._served, self.problem = self._seen, None
            self._loads.labels("ok").inc()
        except Exception as error:
            if self._waits and self.has_changed():
                return  # It was replaced while it was read, and is not to blame.
            if not (is_again and self._waits):  # The same files count once.
                self._loads.labels("failed").inc()
            self.problem = (
                str(error) if isinstance(error, rec.RecError) else f"{type(error).__name__}: {error}"
            )
        self._tried = self._seen
        gc.collect()  # Gives the old tables back now.


class _TableStamp:
    """Counts the changes of a table, as its reader notices them."""

    def __init__(self, uri: str) -> None:
        self._uri, self._changes = uri, 0
        self._reader: rec.BaseReader | None = None

    def __call__(self) -> int | None:
        try:
            if self._reader is None or self._reader.is_outdated():
                self._reader, self._changes = rec.open_reader(self._uri, columns=[]), self._changes + 1
                self._reader.plan_splits(1)
        except Exception:  # Loading reports it.
            self._reader = None
            return None
        return self._changes


class Watcher:
    """A request takes `current` once, so it is answered by one model whatever happens meanwhile."""

    current: Version

    def __init__(self, source: Source, metrics: Metrics) -> None:
        self._source, self._metrics = source, metrics
        self.problem: str | None = None
        """Why the latest export, or table of items, is not the one in service."""
        self._uri = str(source.export)
        self._is_remote = "://" in self._uri and not self._uri.startswith("file://")
        while True:
            self._followers = [
                _Follower(self._stamp, self._load_export, metrics.loads, waits=not self._is_remote)
            ]
            if source.items:
                self._followers.append(
                    _Follower(_TableStamp(source.items), self._load_items, metrics.item_loads, waits=True)
                )
            try:
                self._serve(load_version(source, load_export(source)))
                break
            except (rec.RecError, OSError):
                if not self._followers[0].has_changed():
                    raise
        metrics.loads.labels("ok").inc()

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
        """Look for a new export and a changed table, and put them into service if they are sound."""
        for follower in self._followers:
            earlier = follower.problem
            follower.check()
            if follower.problem not in (None, earlier):
                logger.warning(
                    "Step %d stays in service as it was. %s", self.current.model.step, follower.problem
                )
        self.problem = "\n".join(dict.fromkeys(x.problem for x in self._followers if x.problem)) or None
        self._metrics.rejected.set(bool(self.problem))

    def _load_export(self) -> None:
        updated = update_export(self._source, self.current.export)
        self._serve(load_version(self._source, updated or load_export(self._source)))
        if updated:
            self._metrics.increments.inc()
        logger.info("Now serving %s%s.", self.current.name, ", by its increment" if updated else "")

    def _load_items(self) -> None:
        self._serve(load_version(self._source, self.current.export))
        logger.info("Now serving the changed table of items.")

    def _serve(self, version: Version) -> None:
        warn = version.model.on_unknown

        def count_and_warn(counts: Mapping[str, tuple[int, int]]) -> None:
            self._metrics.count_unknown_values(counts)
            warn(counts)

        version.model.on_unknown = count_and_warn
        version.model.on_out_of_range = self._metrics.count_out_of_range
        if version.items is not None:
            version.items.on_unknown = self._metrics.count_unknown_items
        self._metrics.drift.follow(version.export)
        self.current = version
        self._metrics.step.set(version.model.step)

    def _stamp(self) -> Hashable:
        """What changes when an export does: the state of its local files, or its remote manifest."""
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
