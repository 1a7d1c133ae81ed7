"""The tunnel's downloads."""

import json
import struct

import pyarrow as pa
from odps.crc import Crc32c
from plugins.odps.server.store import Reply, Session

_CODECS = {"x-lz4-frame": "lz4", "zstd": "zstd"}
_CHUNK_BYTES = 1 << 16


def open_session(service, request, table):
    rows = service.snapshot(table.rows(request.query.get("partition")))
    return session(service, request, table, service.add(Session(table, rows)))


def session(service, request, table, name=None):
    name = name or request.query["downloadid"]
    found = service.session(name, table)
    reply = {"DownloadID": name, "Status": found.status.lower(), "RecordCount": len(found.rows)}
    return Reply(reply | {"Schema": table.definition()})


def read(service, request, table):
    found = service.live(request.query["downloadid"], table)
    start, count = json.loads(f"[{request.query['rowrange'][1:-1]}]")
    columns = [name for name in table.schema.names if name in request.query["columns"].split(",")]
    rows = service.served(request, found.rows.select(columns), start, count)
    body = _framed(b"".join(batch.serialize() for batch in rows.to_batches(service.batch_rows)))
    if (encoding := request.headers.get("accept-encoding")) in _CODECS:
        return Reply(
            pa.compress(body, _CODECS[encoding], asbytes=True), headers={"Content-Encoding": encoding}
        )
    return Reply(body)


def _framed(data):
    """The chunk size, each full chunk with its checksum, and the rest with the checksum of all."""
    whole = len(data) - len(data) % _CHUNK_BYTES
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, whole, _CHUNK_BYTES))
    checked = [chunk + _checksum(chunk) for chunk in chunks]
    return b"".join([struct.pack("!I", _CHUNK_BYTES), *checked, data[whole:], _checksum(data)])


def _checksum(data):
    crc = Crc32c()
    crc.update(bytearray(data))
    return struct.pack("!I", crc.getvalue())
