"""What the readers of all file formats share."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from rec.errors import RecError, suggest
from rec.io.file_systems import reporting
from rec.io.files.scanner import DataFile, DatasetScanner
from rec.io.reader import ALL_COLUMNS, BaseReader, Chunk, Cursor, Split, conformed
from rec.io.split import Plan, check_unchanged
from rec.io.stream.sharing import parts_to_shuffle
from rec.io.table_formats import refuse_table_files

T = TypeVar("T")
U = TypeVar("U")

_SMALL_SOURCE_BYTES = 32 << 20
"""Up to this size, files have too few splits to give every rank the same number of rows."""


class FileReader(BaseReader):
    """The base class of readers for a file format.

    A subclass implements `file_schema` and `read_file`, and optionally `cut_file`.

    This class finds the files, reconciles their columns, adds those of `key=value` folders, shares out the
    work, and notices a file that has changed since its splits were planned.
    """

    smallest_split: ClassVar[int] = 1 << 16
    """The least that is worth cutting off a file, in the unit of `measure`."""
    reads_any_cut: ClassVar[bool] = False
    """Whether a saved plan holds while its files are unchanged, even if they would now be cut elsewhere."""
    _planned_versions: list[tuple[object, ...]] | None = None

    @abstractmethod
    def file_schema(self, file: DataFile) -> pa.Schema:
        """The columns that one file holds."""

    @abstractmethod
    def read_file(
        self, file: DataFile, extent: dict[str, Any], schema: pa.Schema, cursor: Cursor
    ) -> Iterator[Chunk]:
        """Yield the columns of `schema` in `extent`, from `cursor` on. They are cast to its types later."""

    def measure(self, file: DataFile) -> int:
        """The amount of work that reading a file takes, such as its rows or bytes."""
        return file.size

    def cut_file(self, file: DataFile, marks: Sequence[int]) -> list[Split]:
        """Cut a file near each of `marks`, in the unit of `measure`, and wherever else it is cheap."""
        return [Split(file.uri, {}, self.measure(file))]

    def can_seek(self, file: DataFile) -> bool:
        """Whether a split can start anywhere without decoding what lies before it."""
        return True

    def common_type(self, fields: Sequence[pa.Field]) -> pa.DataType | None:
        """The type that holds one column of several files, or None if they disagree."""
        schemas = [pa.schema([("column", kind)]) for kind in dict.fromkeys(field.type for field in fields)]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            return None

    def missing_column_remedy(self, name: str, present: Sequence[str]) -> str:
        """The advice to show when a file lacks the column `name` and has the columns `present`."""
        return suggest(name, present)

    @cached_property
    def files(self) -> list[DataFile]:
        files = DatasetScanner(self.config.uri).scan()
        refuse_table_files(self.config.uri, [file.uri for file in files])
        return files

    @property
    def reads_all_columns(self) -> bool:
        return self._selected == ALL_COLUMNS

    def needs(self, name: str) -> bool:
        """Whether a column is to be read. Unlike `columns`, this is known before the schema is."""
        return self.reads_all_columns or name in self._selected

    def read_schema(self) -> pa.Schema:
        holders: dict[str, list[tuple[DataFile, pa.Field]]] = defaultdict(list)
        for file, stored in zip(self.files, self._file_schemas, strict=True):
            for field in [*stored, *self._folder_fields(file, stored)]:
                holders[field.name].append((file, field))
        declared = {field.name: field.arrow_type for field in self.config.input_fields or ()}
        self._require([*declared, *holders] if self.reads_all_columns else self._selected)
        return pa.schema(
            (name, self._column_type(name, held) if declared.get(name) is None else declared[name])
            for name, held in holders.items()
        )

    def plan_splits(self, parts: int) -> list[Split]:
        _ = self.selected_schema  # Files that disagree stop the job here, before any row is read.
        self._planned_versions = self._planned_versions or _versions(self.files)
        sizes = _in_threads(lambda file: _guarded(self.measure, file), self.files)
        starts = [0, *accumulate(sizes)]
        # Without seeking, each cut costs a pass over what precedes it, so many parts get fewer cuts.
        few_parts = max(min(parts, 8), parts // 8)

        def plan(index: int) -> list[Split]:
            file, marks = self.files[index], [0]
            count = parts if self.can_seek(file) else few_parts
            # Nor is such a cut worth its cost close to the file's own edge.
            least = max(self.smallest_split, 0 if self.can_seek(file) else starts[-1] // count // 4)
            for part in range(1, count):
                mark = starts[-1] * part // count - starts[index]
                if min(mark - marks[-1], sizes[index] - mark) >= least:
                    marks.append(mark)
            with reporting("cannot be read", file.uri):
                identity = {"file": index, **_identity(file, file._known_fingerprint())}
                splits = self.cut_file(file, marks[1:])
            return [replace(split, extent=split.extent | identity) for split in splits]

        return [split for splits in _in_threads(plan, range(len(self.files))) for split in splits]

    def make_shuffled_plan(self, ranks: int) -> Plan:
        """Files that cannot seek are cut only where that is cheap, or where ranks must share them."""
        _ = self.selected_schema
        if sum(file.size for file in self.files) <= _SMALL_SOURCE_BYTES:
            return replace(self.make_plan(1), is_small=True)
        if all(_guarded(self.can_seek, file) for file in self.files):
            return super().make_shuffled_plan(ranks)
        return self.make_plan(parts_to_shuffle(ranks) if ranks > 1 else 1)

    def contents(self) -> dict[str, str]:
        digests = _in_threads(lambda file: _guarded(DataFile.digest, file), self.files)
        # The columns that folders give are part of a file's rows.
        return {
            file.uri: "/".join([digest, *(f"{key}={value}" for key, value in file.partitions.items())])
            for file, digest in zip(self.files, digests, strict=True)
        }

    def is_outdated(self) -> bool:
        return self._planned_versions != _versions(DatasetScanner(self.config.uri).scan())

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        """Files that have moved, and kept their order and contents, still mean the same rows."""
        current = self.plan_splits(parts)
        now_at = {_content(split): split.origin for split in current}
        moved = [
            split
            if split.origin in self._index_of
            else replace(split, origin=now_at.get(_content(split), split.origin))
            for split in splits
        ]
        if self.reads_any_cut:
            moved, current = _whole_files(moved), _whole_files(current)
        check_unchanged(moved, current)

    def read_split(self, split: Split, cursor: Cursor) -> Iterator[Chunk]:
        schema = self.selected_schema
        with reporting("cannot be read", split.origin):
            index = self._find(split)
            file, present = self.files[index], set(self._file_schemas[index].names)
            stored = pa.schema(field for field in schema if field.name in present)
            for rows, after in self.read_file(file, split.extent, stored, cursor):
                yield Chunk(conformed(rows, schema, file.uri, file.partitions), after)

    @cached_property
    def _file_schemas(self) -> list[pa.Schema]:
        def inspect(file: DataFile) -> pa.Schema:
            schema = self.file_schema(file)
            if "://" in file.uri:  # Its ends are still in the cache, which later they may not be.
                file._known_fingerprint()
            return schema

        return _in_threads(lambda file: _guarded(inspect, file), self.files)

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {file.uri: index for index, file in enumerate(self.files)}

    def _find(self, split: Split) -> int:
        """A split's file by name or, if the data has moved, by its index in the list."""
        index: int = self._index_of.get(split.origin, split.extent["file"])
        file = self.files[index] if index < len(self.files) else None
        if not file or not _identity(file, file.fingerprint()).items() <= split.extent.items():
            raise RecError(
                "the file has changed or gone since reading began",
                where=split.origin,
                remedy="Put it back as it was, or start again with a new model_dir.",
            )
        return index

    def _folder_fields(self, file: DataFile, stored: pa.Schema) -> list[pa.Field]:
        return [pa.field(key, pa.string()) for key in file.partitions if key not in stored.names]

    def _require(self, names: Sequence[str]) -> None:
        for file, stored in zip(self.files, self._file_schemas, strict=True):
            for name in names:
                copies = len(stored.get_all_field_indices(name))
                if copies > 1:
                    what = f"{copies} columns are named {name!r}"
                    raise RecError(what, where=file.uri, remedy="Give each a name of its own.")
                if not copies and name not in file.partitions:
                    remedy = self.missing_column_remedy(name, [*stored.names, *file.partitions])
                    raise RecError(f"there is no column {name!r}", where=file.uri, remedy=remedy)

    def _column_type(self, name: str, held: list[tuple[DataFile, pa.Field]]) -> pa.DataType:
        fields = [field for _, field in held]
        if (common := self.common_type(fields)) is not None:
            return common
        if not self.needs(name):
            return fields[0].type
        # The first file that disagrees with those before it, and one of those that it disagrees with.
        odd = next(end for end in range(1, len(held)) if self.common_type(fields[: end + 1]) is None)
        other = next((at for at in range(odd) if self.common_type([fields[at], fields[odd]]) is None), 0)
        other_file, other_field = held[other]
        raise RecError(
            f"the column {name!r} is {fields[odd].type} here, but {other_field.type} in {other_file.uri}",
            where=held[odd][0].uri,
            remedy=f"Mend the file, or declare one type: `input_fields: [{{name: {name}, type: string}}]`.",
        )


def _identity(file: DataFile, fingerprint: str) -> dict[str, Any]:
    """What decides a file's rows, wherever it lies."""
    return {"fingerprint": fingerprint, "folders": file.partitions}


def _whole_files(splits: Sequence[Split]) -> list[Split]:
    kept = ("file", "fingerprint", "folders")
    extents = {
        split.origin: {key: split.extent[key] for key in kept if key in split.extent} for split in splits
    }
    return [Split(origin, extent, 0) for origin, extent in extents.items()]


def _versions(files: list[DataFile]) -> list[tuple[object, ...]]:
    return _in_threads(lambda file: _guarded(DataFile._version, file), files)


def _content(split: Split) -> tuple[int, str]:
    return split.extent["file"], split.extent["fingerprint"]


def _guarded(work: Callable[[DataFile], T], file: DataFile) -> T:
    with reporting("cannot be read", file.uri):
        return work(file)


def _in_threads(work: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Map in threads, as a source may be thousands of remote files, each a round trip away."""
    if len(items) == 1:
        return [work(items[0])]
    # This pool's threads are daemons, so one that waits out an outage does not hold up a signal.
    with ThreadPool(8) as pool:
        try:
            return list(pool.imap(work, items))
        except Exception:
            pool.terminate()
            pool.join()
            raise
