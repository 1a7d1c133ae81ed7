"""Short ways to read and write files through the real plugins."""

import json

import pyarrow as pa

from rec.io.source import resolve_source
from rec.io.writer import open_writer, resolve_sink
from rec.plugins.registry import Plugins
from rec.runtime.world import World


def reader_of(uri, columns="ALL_COLUMNS", text=(), numbers=(), **options):
    uris = [str(each) for each in (uri if isinstance(uri, list) else [uri])]
    config = resolve_source({"uri": uris, **options}, Plugins())
    floats = dict.fromkeys(numbers, pa.float64())
    return config.component(config, columns=columns, text_columns=[*text, *numbers], number_columns=floats)


def table_of(reader, parts=1):
    chunks = [chunk for split in reader.plan_splits(parts) for chunk in reader.read_split(split, None)]
    return pa.Table.from_batches([chunk.rows for chunk in chunks], reader.selected_schema)


def read(uri, columns="ALL_COLUMNS", text=(), parts=1, **options):
    return table_of(reader_of(uri, columns, text, **options), parts).to_pydict()


def writing(uri, schema, world=None, **options):
    return open_writer(resolve_sink({"uri": str(uri), **options}, Plugins()), schema, world or World())


def write(uri, table, **options):
    with writing(uri, table.schema, **options) as writer:
        writer.write(table)


def saved(value):
    """`value` as a checkpoint gives it back."""
    return json.loads(json.dumps(value))
