"""CSV files, a block at a time."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import pyarrow as pa
from pydantic import model_validator

from rec import Chunk, DataFile, FileReader, ReaderConfig, RecError, Split
from rec_csv.blocks import TextFile
from rec_csv.cells import Kind, kind_of, type_of
from rec_csv.decoder import Decoder, cells_of
from rec_csv.dialect import Delimiter, default_delimiter, delimiter_remedy, detect

_SAMPLE_BYTES = 1 << 20
_LEAST_SAMPLE_BYTES = 1 << 14
_LEAST_STEP_BYTES = 1 << 20
_STEP_BYTES = 16 << 20


class CsvReaderConfig(ReaderConfig):
    """The options of a CSV source."""

    delimiter: Delimiter | None = None
    """What separates cells. Unset, a tab in a `.tsv` file and otherwise a comma."""
    with_header: bool = True
    """Whether each file's first row names its columns. If not, `input_fields` must."""
    quoting: bool = True
    """Whether a cell that starts with `"` is quoted. If not, quotes are plain text."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.with_header and not self.input_fields:
            raise ValueError("with `with_header: false`, `input_fields` must name every column in order")
        return self


class CsvReader(FileReader):
    """Reads delimited text. Extents and cursors are offsets in a file's decompressed bytes."""

    Config = CsvReaderConfig
    config: CsvReaderConfig

    def file_schema(self, file: DataFile) -> pa.Schema:
        decoder = self._decoder(file)
        declared = {field.name for field in self.config.input_fields or () if field.arrow_type is not None}
        unknown = set(filter(self.needs, decoder.names)) - declared - self.text_columns
        size = max(_SAMPLE_BYTES // len(self.files), _LEAST_SAMPLE_BYTES)
        blocks = decoder.source.blocks(decoder.start, size=size)
        kinds, saw_every_row = {}, True
        if block := next(blocks, None):
            sample = decoder.decode(block, pa.schema((name, pa.string()) for name in unknown))
            # A last row with no line break comes as a block of its own.
            if (more := next(blocks, None)) and len(block.text) + len(more.text) < size:
                sample = pa.concat_batches([sample, decoder.decode(more, sample.schema)])
                more = next(blocks, None)
            kinds, saw_every_row = {name: kind_of(sample.column(name)) for name in unknown}, more is None
        return pa.schema(
            self._field(name, kinds.get(name, Kind.BLANK), saw_every_row) for name in decoder.names
        )

    def _field(self, name: str, kind: Kind, saw_every_row: bool) -> pa.Field:
        alone = type_of([kind], saw_every_row=saw_every_row, may_be_ids=self.reads_all_columns)
        return pa.field(name, alone, metadata={"kind": kind, "seen": "all" if saw_every_row else "some"})

    def common_type(self, fields: Sequence[pa.Field]) -> pa.DataType | None:
        if not all(field.metadata for field in fields):  # A folder's name gives this column.
            return pa.string()
        return type_of(
            {Kind(field.metadata[b"kind"].decode()) for field in fields},
            saw_every_row=all(field.metadata[b"seen"] == b"all" for field in fields),
            may_be_ids=self.reads_all_columns,
        )

    def missing_column_remedy(self, name: str, present: Sequence[str]) -> str:
        remedy = super().missing_column_remedy(name, present)
        if self.config.with_header and any(cell.replace(".", "", 1).isdigit() for cell in present):
            return f"{remedy} If the first row is data, set `with_header: false` and list `input_fields`."
        if "" in present[1:]:
            return f"{remedy} If a title stands above the header, remove it."
        return delimiter_remedy(present, self.config.delimiter or ",") or remedy

    def can_seek(self, file: DataFile) -> bool:
        return self._compression(file) is None

    def cut_file(self, file: DataFile, marks: Sequence[int]) -> list[Split]:
        decoder = self._decoder(file)
        source, density = decoder.source, self._rows_per_byte[self._compression(file)]

        def split(start: int, stop: int | None, size: int) -> Split:
            return Split(file.uri, {"start": start, "stop": stop}, size, rows=round(size * density))

        if not marks and not self.can_seek(file):
            return [split(decoder.start, None, file.size)]
        length = source.length()
        found = source.row_starts_near(decoder.start, [mark * length // file.size for mark in marks])
        cuts = {decoder.start, *found, length}
        for start, stop in pairwise(sorted(cuts)):
            cuts.update(source.cheap_row_starts(start, stop, self._step))
        return [
            split(start, stop, max((stop - start) * file.size // length, 1))
            for start, stop in pairwise(sorted(cuts))
        ]

    def read_file(
        self, file: DataFile, extent: dict[str, Any], schema: pa.Schema, cursor: int | None
    ) -> Iterator[Chunk]:
        decoder = self._decoder(file)
        for field in schema:
            if pa.types.is_nested(field.type) or pa.types.is_float16(field.type):
                remedy = "Declare it as string, which features split and convert."
                raise RecError(
                    f"the column {field.name!r} cannot be {field.type}", where=file.uri, remedy=remedy
                )
        for block in decoder.source.blocks(extent["start"] if cursor is None else cursor, extent["stop"]):
            if (rows := decoder.decode(block, schema)).num_rows:
                yield Chunk(rows, block.stop)

    @cached_property
    def _step(self) -> int:
        """The bytes between cheap cuts, which let workers share the reading and more ranks resume it."""
        total = sum(file.size for file in self.files)
        step = max(_LEAST_STEP_BYTES, min(total // 16, _STEP_BYTES))
        # Each cut searches the text before it for quotes, so a large source gets a bounded number.
        return max(step, total // 64) if self.config.quoting else step

    @cached_property
    def _rows_per_byte(self) -> dict[str | None, float]:
        """By compression, as in the largest file that has it."""
        largest = {self._compression(file): file for file in sorted(self.files, key=lambda file: file.size)}
        return {codec: self._decoder(file).source.lines_per_stored_byte() for codec, file in largest.items()}

    def _compression(self, file: DataFile) -> str | None:
        return self._decoder(file).source.dialect.compression

    @cached_property
    def _decoders(self) -> dict[str, Decoder]:
        return {}

    def _decoder(self, file: DataFile) -> Decoder:
        if file.uri not in self._decoders:
            self._decoders[file.uri] = self._read_header(file)
        return self._decoders[file.uri]

    def _read_header(self, file: DataFile) -> Decoder:
        config = self.config
        delimiter = config.delimiter or default_delimiter(file.uri, config.type)
        source = TextFile(file, detect(file, delimiter, config.quoting))
        if not config.with_header and any(each.size for each in self.files):
            # Among other files, an empty one is a part with no rows.
            return Decoder(source, [field.name for field in config.input_fields or ()], source.dialect.start)
        blocks = source.blocks(source.dialect.start, size=_LEAST_SAMPLE_BYTES)
        header = next((row for block in blocks for row in source.rows(block)), None)
        if header is None:
            raise RecError("the file is empty", where=file.uri, remedy="Write it again, or leave it out.")
        names = cells_of(header, source)
        if len(names) == 1 and not config.delimiter and (remedy := delimiter_remedy(names, delimiter)):
            what = f"the header has no {delimiter!r}: {names[0][:100]!r}"
            raise RecError(what, where=source.place(header.start), remedy=remedy)
        return Decoder(source, names, header.stop)
