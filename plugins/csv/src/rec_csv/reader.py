"""CSV files, a block at a time."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import pyarrow as pa

from rec import Chunk, DataFile, FileReader, RecError, Split
from rec_csv.cells import Kind, Notation, type_of
from rec_csv.config import CsvReaderConfig
from rec_csv.decoder import Decoder, first_undecodable, undecodable
from rec_csv.dialect import Storage, delimiter_remedy
from rec_csv.survey import Survey, survey
from rec_csv.table import Table, find_table, refuse_total

logger = logging.getLogger("rec.io.csv")

_SAMPLE_BYTES = 1 << 20
_LEAST_SAMPLE_BYTES = 1 << 14
_LEAST_STEP_BYTES = 1 << 20
_STEP_BYTES = 16 << 20
_FINGERPRINTED_BYTES = 1 << 17
"""A fingerprint covers all of a file up to this size."""
_MANY_FILES = 64
_MOST_JUDGEMENTS = 50_000

_judgements: dict[Hashable, tuple[Table, Survey]] = {}

_told: dict[tuple[object, ...], object] = {}
"""What this process has logged. A run makes many readers of one source, and reads it many times."""


class CsvReader(FileReader):
    """Reads CSV, TSV and other delimited text files."""

    # Extents are offsets in a file's text, once it is decompressed and in UTF-8. A cursor is such an offset,
    # and the number of rows that the split has skipped before it.

    Config = CsvReaderConfig
    config: CsvReaderConfig

    def file_schema(self, file: DataFile) -> pa.Schema:
        table, found = self._judged(file)
        columns = table.columns
        if not table.width:  # Among other files, an empty one is a part with no rows.
            columns = next((other.columns for other in map(self._table, self.files) if other.width), [])
        return pa.schema(self._field(name, found) for name, _ in columns)

    def _judged(self, file: DataFile) -> tuple[Table, Survey]:
        """A run makes many readers of a source, and one of thousands of files is slow to judge."""
        content = file.revision or (file.fingerprint() if file.size <= _FINGERPRINTED_BYTES else None)
        if content is None or len(self.files) < _MANY_FILES:
            return self._table(file), self._survey(file)
        key = self._options, file.uri, content
        if not (known := _judgements.get(key)):
            if len(_judgements) >= _MOST_JUDGEMENTS:
                _judgements.clear()
            known = _judgements[key] = self._table(file), self._survey(file)
        self._tables[file.uri], self._surveys[file.uri] = known
        return known

    @cached_property
    def _options(self) -> Hashable:
        """All that a file's table and survey depend on, besides the file."""
        selected = None if self.reads_all_columns else frozenset(self.columns)
        columns = selected, frozenset(self.text_columns), frozenset(self.number_columns)
        return type(self), self.config.model_dump_json(), *columns, len(self.files)

    def _field(self, name: str, found: Survey) -> pa.Field:
        is_float = self.number_columns.get(name) == pa.float64()
        kind = Kind.NUMBER if is_float else found.kinds.get(name, Kind.BLANK)
        alone = type_of([kind], saw_every_row=found.saw_every_row, may_be_ids=self.reads_all_columns)
        return pa.field(
            name, alone, metadata={"kind": kind, "seen": "all" if found.saw_every_row else "some"}
        )

    def common_type(self, fields: Sequence[pa.Field]) -> pa.DataType | None:
        if not all(field.metadata for field in fields):  # A folder's name gives this column.
            return pa.string()
        return type_of(
            {Kind(field.metadata[b"kind"].decode()) for field in fields},
            saw_every_row=all(field.metadata[b"seen"] == b"all" for field in fields),
            may_be_ids=self.reads_all_columns,
        )

    def missing_column_remedy(self, name: str, present: Sequence[str]) -> str:
        if list(present[:1]) == ["c0"] and list(present[1:2]) in ([], ["c1"]):
            return (
                "The file has no header, so name every column in order with `input_fields`. "
                "If its first row is one, set `with_header: true`."
            )
        remedy = delimiter_remedy(present, self.config.delimiter or ",") or super().missing_column_remedy(
            name, present
        )
        if any(map(self.needs, present)):
            return remedy
        return f"{remedy} If that is no header, set `skip_lines`, or `with_header` and `input_fields`."

    def can_seek(self, file: DataFile) -> bool:
        return self._table(file).source.storage.can_seek

    def cut_file(self, file: DataFile, marks: Sequence[int]) -> list[Split]:
        table = self._table(file)
        source, density = table.source, self._rows_per_byte[table.source.storage]

        def split(start: int, stop: int | None, size: int) -> Split:
            return Split(file.uri, {"start": start, "stop": stop}, size, rows=round(size * density))

        if not marks and not self.can_seek(file):
            return [split(table.start, table.stop, file.size)]
        length = source.length() if table.stop is None else table.stop
        found = source.row_starts_near(table.start, [mark * length // file.size for mark in marks])
        cuts = {table.start, *(cut for cut in found if cut < length), length}
        for start, stop in pairwise(sorted(cuts)):
            cuts.update(source.cheap_row_starts(start, stop, self._step))
        end = length if self.can_seek(file) else table.stop
        return [
            split(start, stop if stop < length else end, max((stop - start) * file.size // length, 1))
            for start, stop in pairwise(sorted(cuts))
        ]

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        try:
            super().check_plan(splits, parts)
        except RecError:
            # Offsets count decoded bytes, so a file that was read in another encoding seems to have changed.
            for table in map(self._table, [] if self.config.encoding else self.files):
                head = next(table.source.blocks(table.start), None)
                if head and (offset := first_undecodable(head.text)) is not None:
                    raise undecodable(table.source, table.source.where(head.start + offset)) from None
            raise

    def read_file(
        self, file: DataFile, extent: dict[str, Any], schema: pa.Schema, cursor: Sequence[int] | None
    ) -> Iterator[Chunk]:
        decoder = self._survey(file).decoder
        for field in schema:
            if pa.types.is_nested(field.type) or pa.types.is_float16(field.type):
                remedy = "Declare it as string, which features split and convert."
                raise RecError(
                    f"the column {field.name!r} cannot be {field.type}", where=file.uri, remedy=remedy
                )
        (start, skipped), last = cursor or (extent["start"], 0), [b"", b""]
        for block in decoder.source.blocks(start, extent["stop"]):
            rows, bad = decoder.decode(block, schema)
            if bad and _is_news("bad row", file.uri):
                error = decoder.explain(bad[0], schema)
                logger.warning("Skipping malformed rows, such as %s: %s", error.where, error.what)
            skipped, last = skipped + len(bad), [last[1], block.text]
            if rows.num_rows:
                yield Chunk(rows, [block.stop, skipped])
        if extent["stop"] is None and self.config.footer_rows is None:
            # The end of a file that cannot seek is first seen here.
            refuse_total(b"".join(last), file.uri)
        if skipped and _is_news("skipped", file.uri, extent["start"], extent["stop"], skipped):
            part = f"bytes {extent['start']} to {extent['stop'] or 'the end'}"
            logger.warning("Malformed rows skipped in %s, %s: %d", file.uri, part, skipped)

    @cached_property
    def _step(self) -> int:
        """The bytes between cheap cuts, which let workers share the reading and more ranks resume it."""
        total = sum(file.size for file in self.files)
        step = max(_LEAST_STEP_BYTES, min(total // 16, _STEP_BYTES))
        # Each cut searches the text before it for quotes, so a large source gets a bounded number.
        return max(step, total // 64) if self.config.quoting else step

    @cached_property
    def _rows_per_byte(self) -> dict[Storage, float]:
        """For each way of storing text, as in the largest file that has it."""
        sources = [self._table(file).source for file in sorted(self.files, key=lambda file: file.size)]
        largest = {source.storage: source for source in sources}
        return {storage: source.lines_per_stored_byte() for storage, source in largest.items()}

    @cached_property
    def _tables(self) -> dict[str, Table]:
        return {}

    @cached_property
    def _surveys(self) -> dict[str, Survey]:
        return {}

    def _table(self, file: DataFile) -> Table:
        if file.uri not in self._tables:
            if not any(each.size for each in self.files):
                raise RecError("the file is empty", where=file.uri, remedy="Write it again, or leave it out.")
            names = {field.name for field in self.config.input_fields or ()}
            names |= {
                *self.text_columns,
                *self.number_columns,
                *([] if self.reads_all_columns else self.columns),
            }
            names -= file.partitions.keys()
            table = find_table(file, self.config, names, by_name=not self.reads_all_columns)
            self._tell(file, table.detected)
            self._tables[file.uri] = table
        return self._tables[file.uri]

    def _survey(self, file: DataFile) -> Survey:
        if file.uri in self._surveys:
            return self._surveys[file.uri]
        config, table = self.config, self._table(file)
        notation = Notation(config.decimal, has_groups=True) if config.decimal else Notation()
        indices = dict(table.columns)
        decoder = Decoder(
            table.source,
            table.width,
            indices,
            frozenset(self.number_columns),
            notation,
            skips_bad_rows=config.on_bad_row == "skip",
            skips_undecodable_rows=config.encoding is not None,
        )
        types = {each.name: each.arrow_type for each in config.input_fields or () if each.type}
        numbers = self.number_columns.keys() | {name for name in types if pa.types.is_floating(types[name])}
        needed = set(filter(self.needs, indices))
        found = self._surveys[file.uri] = survey(
            table,
            decoder,
            max(_SAMPLE_BYTES // len(self.files), _LEAST_SAMPLE_BYTES),
            unknown=needed - types.keys() - self.text_columns - numbers,
            numbers=needed & numbers,
            may_be_ids=self.reads_all_columns,
            is_one_of_many=len(self.files) >= _MANY_FILES,
        )
        if found.decoder.notation != notation:
            self._tell(file, ["decimal commas"])
        return found

    def _tell(self, file: DataFile, detected: list[str]) -> None:
        if detected and _is_news(*self.config.uri, *detected):
            logger.info("Detected in %s: %s.", file.uri, ", ".join(detected))


def _is_news(*key: object) -> bool:
    """True once for each key, even among threads."""
    return _told.setdefault(key, first := object()) is first
