"""Each MaxCompute reader's rate against bare pyodps, on the tests' server in a process of its own."""

import json
import multiprocessing
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from odps import ODPS
from odps.apis import storage_api as api
from odps.tunnel import TableTunnel

import rec

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from plugins.odps.server import Service

ROWS, ROUNDS, BATCH_ROWS, TARGET = 1_000_000, 11, 4096, 0.7
URI = "odps://shop/tables/clicks"


def serve(pipe):
    rng = np.random.default_rng(0)
    columns = {f"id{n}": rng.integers(10**6, size=ROWS) for n in range(6)}
    columns |= {f"x{n}": rng.random(ROWS, np.float32) for n in range(4)}
    columns["text"] = pa.array(rng.integers(10**9, size=ROWS)).cast(pa.string())
    columns["history"] = pa.ListArray.from_arrays(np.arange(ROWS + 1) * 4, rng.integers(10**6, size=4 * ROWS))
    with Service() as service:
        service.batch_rows = BATCH_ROWS
        service.put(URI, pa.table(columns))
        remember_reads(service)
        pipe.send(service.environment())
        pipe.recv()


def remember_reads(service):
    """Encoding a reply again would measure the server, and hide the difference between its clients."""
    answer, replies = service.answer, {}

    def remembering(request):
        key = tuple(request.query.get(name) for name in ("rowrange", "row_index", "row_count"))
        if not any(key):
            return answer(request)
        if key not in replies:
            replies[key] = answer(request)
        return replies[key]

    service.answer = remembering


def client():
    keys = (os.environ[f"ALIBABA_CLOUD_ACCESS_KEY_{name}"] for name in ("ID", "SECRET"))
    return ODPS(*keys, project="shop", endpoint=os.environ["ODPS_ENDPOINT"])


def bare_storage():
    odps = client()
    table = odps.get_table("clicks")
    storage = api.StorageApiArrowClient(odps, table)
    request = api.TableBatchScanRequest(
        required_data_columns=table.table_schema.names,
        split_options=api.SplitOptions.get_default_options(api.SplitOptions.SplitMode.ROW_OFFSET),
    )
    session = storage.create_read_session(request).session_id
    count = storage.get_read_session(api.SessionRequest(session)).record_count
    stream = storage.read_rows_arrow(api.ReadRowsRequest(session, row_count=count))
    while (rows := stream.read()) is not None:
        yield rows


def bare_tunnel():
    session = TableTunnel(client()).create_download_session("clicks", compress_algo="lz4")
    yield from session.open_arrow_reader(0, session.count, compress=True, columns=session.schema.names)


def ours(config):
    return config.component(config).to_batches(BATCH_ROWS)


def seconds(read):
    """On the clock, and of this process's CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    assert sum(map(len, read())) == ROWS
    return np.array([time.perf_counter(), time.process_time()]) - start


def compare(route, bare):
    reads = (bare, partial(ours, rec.open_reader(json.dumps({"uri": URI, "type": route})).config))
    # The first round fills the server's memory of replies.
    rounds = np.array([[seconds(read) for read in reads] for _ in range(1 + ROUNDS)])[1:]
    clock, cpu = (statistics.median(rounds[:, 0, kind] / rounds[:, 1, kind]) for kind in (0, 1))
    theirs, mine = ROWS / 1e6 / np.median(rounds[:, :, 0], axis=0)
    print(f"{route}: {mine:.2f} M rows/s, bare {theirs:.2f}; ratio {clock:.2f}, by CPU time {cpu:.2f}")
    return clock


def main():
    for name in [name for name in os.environ if name.startswith(("ODPS_", "ALIBABA_CLOUD_"))]:
        del os.environ[name]
    near, far = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(far,), daemon=True).start()
    far.close()
    os.environ.update(near.recv())
    os.environ.update(ODPS_TUNNEL_ENDPOINT=os.environ["ODPS_ENDPOINT"], no_proxy="127.0.0.1")
    ratios = [compare("odps", bare_storage), compare("odps_tunnel", bare_tunnel)]
    near.send("stop")
    return min(ratios) < TARGET


if __name__ == "__main__":
    sys.exit(int(main()))
