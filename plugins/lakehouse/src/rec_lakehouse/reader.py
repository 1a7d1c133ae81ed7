"""Pinning, sharing out and reading a table, whichever format lists its files."""

import hashlib
import importlib.util
import json
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from rec import BaseReader, Chunk, RecError, Split, without_credentials
from rec_lakehouse.config import TableConfig
from rec_lakehouse.row_groups import byte_ranges, cut_rows, group_starts, rows_between
from rec_lakehouse.snapshot import Column, Snapshot, TableFile, stored_names, table_rows

logger = logging.getLogger("rec.lakehouse")

_SMALLEST_SPLIT = 1024
_SPLIT_ROWS = 50_000
"""Cutting between row groups is free and gives shuffling more to order, so it is done this often."""
_MOST_SPLITS = 2048
_SMALL_TABLE_BYTES = 32 << 20
"""Up to this size, a table has too few splits to give every rank the same number of rows."""
_KEPT_SNAPSHOTS = 8
GONE = (
    "If it was vacuumed or has expired, train in another model_dir, with this one as train.warm_start, "
    "and keep the table's history for longer than a run takes."
)

_listed: dict[str, Snapshot] = {}
"""A run makes many readers of one snapshot, and listing its files is slow."""


class TableReader(BaseReader):
    """Reads one snapshot of a table. A subclass writes `find_version` and `list_snapshot`."""

    has_snapshots = True
    config: TableConfig
    library: ClassVar[str]
    """The module that reads this format's metadata."""
    extra: ClassVar[str]
    """The extra of this package that installs it."""

    def __init__(self, config: TableConfig, **selection: Any) -> None:
        super().__init__(config, **selection)
        self._pin = config.snapshot or self.choose_snapshot(config, None)
        # The libraries do not survive a fork, so all that needs them is done before workers start.
        self._snapshot = self._listing()
        self._files = self._chosen_files()

    @classmethod
    @abstractmethod
    def find_version(cls, config: Any) -> dict[str, Any]:
        """The `table`'s own id and the `version` that the job means now, and whatever else lists it."""

    @classmethod
    @abstractmethod
    def list_snapshot(cls, config: Any, pin: dict[str, Any]) -> Snapshot:
        """The columns and the files of a version that `find_version` gave."""

    @classmethod
    def secrets(cls, config: Any) -> list[str]:
        """The texts that no message may hold."""
        return []

    @classmethod
    def choose_snapshot(cls, config: Any, earlier: Any) -> dict[str, Any]:
        what = "the table" if config.version is None else f"version {config.version}"
        with cls._reporting(config, f"{what} cannot be opened"):
            now = cls.find_version(config) | {"asked": config.version}
        if not earlier or any(earlier[key] != now[key] for key in ("table", "asked")):
            return now
        if earlier["version"] != now["version"]:
            logger.info("%s has changed. This run keeps to its version %s.", config.where, earlier["version"])
        return dict(earlier)

    def read_schema(self) -> pa.Schema:
        return pa.schema(column.field.remove_metadata() for column in self._snapshot.columns.values())

    def contents(self) -> dict[str, str]:
        return {
            without_credentials(file.uri): fingerprint for fingerprint, file in self._by_fingerprint.items()
        }

    def is_outdated(self) -> bool:
        return not self.config.snapshot and self.choose_snapshot(self.config, None) != self._pin

    def plan_splits(self, parts: int) -> list[Split]:
        total = sum(starts[-1] for starts in self._group_starts)
        # A cut within a row group decodes its start twice, so many parts get fewer of those.
        longest = max(-(-total // max(min(parts, 8), parts // 8)), _SMALLEST_SPLIT)
        shortest = min(max(_SPLIT_ROWS, total // _MOST_SPLITS), longest)
        return [
            Split(
                without_credentials(file.uri),
                {"file": fingerprint, "start": start, "stop": stop},
                size=stop - start,
                rows=stop - start,
            )
            for (fingerprint, file), starts in zip(
                self._by_fingerprint.items(), self._group_starts, strict=True
            )
            for start, stop in pairwise(cut_rows(starts, shortest, longest))
        ]

    def make_shuffled_plan(self, ranks: int) -> Any:
        if sum(file.size for file in self._files) <= _SMALL_TABLE_BYTES:
            return replace(self.make_plan(1), is_small=True)
        # A cut within a row group fetches it twice, which only sharing among ranks is worth.
        return super().make_shuffled_plan(ranks) if ranks > 1 else self.make_plan(1)

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        """A table that was copied elsewhere still holds the same rows."""
        if [split.extent for split in splits] != [split.extent for split in self.plan_splits(parts)]:
            raise RecError(
                f"version {self._pin['version']} has other rows than those with which this epoch began",
                where=self.config.where,
                remedy="Name the table, its version and its partitions as before, or use a new model_dir.",
            )

    def read_split(self, split: Split, cursor: int | None) -> Iterator[Chunk]:
        if (file := self._by_fingerprint.get(split.extent["file"])) is None:
            raise RecError("the table has changed since reading began", where=self.config.where)
        start, stop = split.extent["start"] if cursor is None else cursor, split.extent["stop"]
        with self._reading(file):
            deleted = np.sort(file.deleted_rows())
            for first, rows in self._rows_with_deleted(file, start, stop):
                end = first + rows.num_rows
                if len(gone := deleted[slice(*np.searchsorted(deleted, [first, end]))]):
                    is_kept = np.ones(len(rows), bool)
                    is_kept[gone - first] = False
                    rows = rows.filter(is_kept)
                yield Chunk(rows, end)

    def _rows_with_deleted(
        self, file: TableFile, start: int, stop: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        with self._snapshot.parquet(file) as parquet:
            names, metadata = stored_names(self._wanted, parquet.schema_arrow), parquet.metadata
            ranges = byte_ranges(parquet, list(names.values()), start, stop)
        with self._snapshot.parquet(file, ranges, metadata) as parquet:
            for first, stored in rows_between(parquet, list(names.values()), start, stop):
                yield first, table_rows(stored, self._wanted, names, file)

    @cached_property
    def _wanted(self) -> list[Column]:
        return [self._snapshot.columns[name] for name in self.selected_schema.names]

    @cached_property
    def _by_fingerprint(self) -> dict[str, TableFile]:
        """A table never writes a file twice, so a file's name stands for its bytes."""
        columns = [
            [name, str(each.field.type), each.id, each.names] for name, each in self._snapshot.columns.items()
        ]
        layout, found = _digest(columns), {}
        for file in self._files:
            names = [uri.rpartition("/")[2] for uri in (file.uri, *file.deletes)]
            fingerprint = _digest([layout, names, file.size, file.partition])
            while fingerprint in found:  # Files that were imported from several folders may share a name.
                fingerprint += "+"
            found[fingerprint] = file
        return found

    @cached_property
    def _group_starts(self) -> list[list[int]]:
        """For each file, the first row of each row group and then the number of rows."""
        wanted = self._wanted

        def starts_of(file: TableFile) -> list[int]:
            with self._reading(file), self._snapshot.parquet(file) as parquet:
                stored_names(wanted, parquet.schema_arrow)  # What is refused is refused before training.
                return group_starts(parquet)

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(starts_of, self._files))

    def _listing(self) -> Snapshot:
        key = json.dumps([self.config.uri, self._pin])
        if key not in _listed:
            with self._reporting(self.config, f"version {self._pin['version']} cannot be read", GONE):
                _listed[key] = self.list_snapshot(self.config, self._pin)
            for oldest in list(_listed)[:-_KEPT_SNAPSHOTS]:
                del _listed[oldest]
        return _listed[key]

    def _chosen_files(self) -> list[TableFile]:
        files = list(self._snapshot.files)
        for name, choice in self.config.partitions.items():
            where = f"{self.config.where}, partitions.{name}"
            for file in (file for file in files if name not in file.partition):
                raise RecError(
                    f"{without_credentials(file.uri)} is not partitioned by {name!r}",
                    where=where,
                    remedy=f"It is partitioned by {', '.join(file.partition) or 'nothing'}.",
                )
            try:
                kept = choice.keeps(pa.array([file.partition[name] for file in files])) if files else None
            except RecError as error:
                raise error.within(where) from None
            files = [
                file for file, is_kept in zip(files, kept.to_pylist() if kept else (), strict=True) if is_kept
            ]
            if not files:
                raise RecError("no partition of the table has such a value", where=where)
        return files

    @contextmanager
    def _reading(self, file: TableFile) -> Iterator[None]:
        try:
            with self._reporting(self.config, "it cannot be read"):
                yield
        except RecError as error:
            what = f"{without_credentials(file.uri)}, of version {self._pin['version']}: {error.what}"
            remedy = error.remedy if error.remedy and not error.where else GONE
            raise RecError(what, where=self.config.where, remedy=remedy) from None

    @classmethod
    @contextmanager
    def _reporting(cls, config: TableConfig, what: str, remedy: str = "") -> Iterator[None]:
        """Turn a library's failure into a `RecError`. They share no base class, and may quote credentials."""
        if importlib.util.find_spec(cls.library) is None:
            remedy = f"Run `pip install 'rec-lakehouse[{cls.extra}]'`."
            raise RecError(f"{cls.library} is not installed", where=config.where, remedy=remedy)
        try:
            yield
        except RecError:
            raise
        except Exception as error:
            cause = " ".join(map(without_credentials, f"{type(error).__name__}: {error}".split()))
            for secret in sorted(cls.secrets(config), key=len, reverse=True):
                cause = cause.replace(secret, "***")
            raise RecError(f"{what}: {cause}", where=config.where, remedy=remedy) from None


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, default=str).encode(), digest_size=12).hexdigest()
