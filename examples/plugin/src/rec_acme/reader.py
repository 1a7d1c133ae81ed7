"""JSON Lines: an object on each line."""

from itertools import pairwise

import pyarrow as pa
import pyarrow.json

import rec

BLOCK_BYTES = 1 << 18


class JsonLinesReader(rec.FileReader):
    """Reads uncompressed *.jsonl. A file's first 256 KiB decide its columns and their types."""

    def file_schema(self, file):
        with file.open() as stream:
            schema = _parse(_lines(stream, BLOCK_BYTES), file, 0).schema
        # Arrow takes text that looks like a time for one, and would not give it back as it was written.
        return pa.schema(x.with_type(pa.string()) if pa.types.is_timestamp(x.type) else x for x in schema)

    def cut_file(self, file, marks):
        edges = {0, file.size}
        with file.open() as stream:
            for mark in marks:
                stream.seek(mark)
                edges.add(mark + len(stream.readline()))
        return [rec.Split(file.uri, {"bytes": [a, b]}, size=b - a) for a, b in pairwise(sorted(edges))]

    def read_file(self, file, extent, schema, cursor):
        """The cursor is the byte at which the next line starts."""
        start, stop = extent["bytes"]
        offset = start if cursor is None else cursor
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        with file.open() as stream:
            stream.seek(offset)
            while offset < stop and (block := _lines(stream, min(BLOCK_BYTES, stop - offset))):
                rows = _parse(block, file, offset, options)
                offset += len(block)
                for batch in rows.combine_chunks().to_batches():
                    yield rec.Chunk(batch, cursor=offset)


def _lines(stream, size):
    """That many bytes, and the rest of the last line."""
    return stream.read(size - 1) + stream.readline()


def _parse(block, file, offset, options=None):
    whole = pyarrow.json.ReadOptions(block_size=len(block) + 1)
    try:
        return pyarrow.json.read_json(pa.BufferReader(block), whole, options)
    except pa.ArrowInvalid as error:
        remedy = "Mend the line, or declare the column's type in `input_fields`."
        raise rec.RecError(str(error), where=f"{file.uri}, after byte {offset}", remedy=remedy) from None
