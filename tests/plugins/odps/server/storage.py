"""The Storage API, version 1."""

import json

import pyarrow as pa
from plugins.odps.server.store import Refusal, Reply, Session, levels, type_name

_CODECS = {"LZ4_FRAME": "lz4", "ZSTD": "zstd"}


def open_session(service, request, table):
    options = json.loads(request.body)
    if request.query["session_type"] == "batch_write":
        table.rows(options["PartitionSpec"])
        name = service.add(Session(table, status="INIT", options=options))
        return Reply({"SessionId": name, "SessionStatus": "INIT"}, 202)
    assert options["SplitOptions"]["SplitMode"] == "RowOffset"
    [spec] = options["RequiredPartitions"] or [""]
    columns = [name for name in table.schema.names if name in options["RequiredDataColumns"]]
    assert len(columns) == len(options["RequiredDataColumns"])
    name = service.add(Session(table, service.snapshot(table.rows(spec)).select(columns), "INIT"))
    return Reply({"SessionId": name, "SessionStatus": "INIT"}, 202)


def session(service, request, table, name):
    found = service.session(name, table)
    if found.status == "COMMITTING" and found.options.pop("has_said_so", False):
        found.status = "COMMITTED"
    found.options["has_said_so"] = found.status == "COMMITTING"
    if found.status == "INIT":
        found.status = "NORMAL"
    if found.status == "NORMAL" and request.query.get("session_refresh"):
        found.touched = service.clock
    reply = {"SessionId": name, "SessionStatus": found.status}
    if found.rows is not None:
        columns = [{"Name": column.name, "Type": type_name(column.type)} for column in found.rows.schema]
        reply |= {
            "RecordCount": len(found.rows),
            "DataSchema": {"DataColumns": columns, "PartitionColumns": []},
        }
    return Reply(reply)


def read(service, request, table):
    found = service.live(request.query["session_id"], table)
    rows = service.served(
        request, found.rows, int(request.query["row_index"]), int(request.query["row_count"])
    )
    body = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=_CODECS.get(request.headers["accept-encoding"]))
    with pa.ipc.new_stream(body, rows.schema, options=options) as stream:
        stream.write_table(rows, min(service.batch_rows, int(request.query["max_batch_rows"])))
    return Reply(body.getvalue().to_pybytes())


def write(service, request, table, name):
    rows = pa.ipc.open_stream(request.body).read_all()
    if rows.schema != table.schema:
        raise Refusal(400, "InvalidArgument", f"the block has the columns {rows.schema}")
    receipt = f"{request.query['block_number']}.{request.query['attempt_number']}"
    if service.live(name, table).blocks.setdefault(receipt, rows) is not rows:
        raise Refusal(400, "InvalidArgument", f"the block and attempt {receipt} came twice")
    return Reply({"CommitMessage": receipt})


def commit(service, request, table):
    name = request.query["session_id"]
    found = service.live(name, table)
    partition = levels(found.options["PartitionSpec"])
    kept = table.schema.empty_table() if found.options["Overwrite"] else table.parts[partition]
    blocks = [found.blocks[receipt] for receipt in json.loads(request.body)["CommitMessages"]]
    table.set_rows(partition, pa.concat_tables([kept, *blocks]))
    found.status = "COMMITTING"
    return Reply({"SessionId": name, "SessionStatus": found.status}, 202)
