"""Reading and writing as a user's code would."""

import json

import pyarrow as pa

import rec


def numbers(start, stop):
    return pa.table(
        {"n": pa.arange(start, stop), "text": pa.array([f"row {n}" for n in range(start, stop)], pa.string())}
    )


def reader(uri, route="odps", columns=rec.ALL_COLUMNS, **options):
    return rec.open_reader(json.dumps({"uri": uri, "type": route, **options}), columns=columns)


def read(uri, route="odps", columns=rec.ALL_COLUMNS, **options):
    source = reader(uri, route, columns, **options)
    return pa.Table.from_batches(source.to_batches(4096), source.selected_schema)


def write(uri, rows, **options):
    with rec.open_writer(json.dumps({"uri": uri, **options}), rows.schema) as output:
        output.write(rows)


def ids(batches):
    return [n for batch in batches for n in batch["n"].to_pylist()]
