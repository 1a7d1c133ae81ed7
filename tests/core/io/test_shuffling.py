import errno
import gzip
import io
import json
import tempfile
from contextlib import closing
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from core.io.memory import MemoryReader, saved, source

import rec
from rec import RecError, World
from rec.io.files import reader as file_reader
from rec.io.stream import shuffled as shuffling
from rec.io.stream import spill
from rec.io.stream.position import Position

ROWS, POSITIVES = 120_000, 1200


@pytest.fixture
def small_runs(monkeypatch):
    """Memory holds a few thousand rows, so that the rest go to the temporary file."""
    monkeypatch.setattr(shuffling, "RUN_BYTES", 1 << 16)
    monkeypatch.setattr(spill, "RUN_BYTES", 1 << 16)
    monkeypatch.setattr(spill, "_BLOCK_BYTES", 1 << 14)


def write_sorted(folder, suffix, files=1, **options):
    """The first rows are the positives. Of several files, the first holds them all."""
    edges = [0, *np.linspace(POSITIVES, ROWS, files, dtype=int)] if files > 1 else [0, ROWS]
    for number in range(files):
        rows, path = range(edges[number], edges[number + 1]), folder / f"part-{number:03}{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.table({"row": rows, "pad": ["x" * 8] * len(rows)}), path, **options)
        else:
            text = ("row,pad\n" + "".join(f"{row:06},{row * row % 99_991}\n" for row in rows)).encode()
            path.write_bytes(gzip.compress(text, 1) if suffix.endswith(".gz") else text)
    return lambda: rec.open_reader(str(folder))


def read(new_reader, ranks=1, state=None, steps=None, batch_size=500, shuffle=True, **options):
    """The rows of each step over all ranks, and the position after them."""
    shares, positions = [], []
    for rank in range(ranks):
        reader = new_reader()
        reader.load_state_dict(state or {})
        with closing(
            reader.to_batches(batch_size, shuffle=shuffle, world=World(rank, ranks), **options)
        ) as all_:
            shares.append([batch["row"].cast(pa.int64()).to_pylist() for batch in islice(all_, steps)])
        positions.append(Position.from_json(reader.state_dict()))
    joined = [[row for batch in step for row in batch] for step in zip_longest(*shares, fillvalue=[])]
    return joined, saved(positions).to_json()


def assert_fair(steps, rows=ROWS, positives=POSITIVES):
    order = np.concatenate(steps)
    assert np.array_equal(np.sort(order), np.arange(rows))
    shares = [np.mean(part < positives) * rows / positives for part in np.array_split(order, 10)]
    assert 0.6 < min(shares) < max(shares) < 1.4


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".csv", {}),
        (".csv.gz", {}),
        (".csv", {"files": 30}),
        (".parquet", {}),
        (".parquet", {"row_group_size": 5000}),
        (".parquet", {"files": 30}),
    ],
)
def test_a_rare_label_of_sorted_files_is_spread_over_the_epoch(tmp_path, small_runs, suffix, options, ranks):
    assert_fair(read(write_sorted(tmp_path, suffix, **options), ranks, shuffle_buffer_size=4)[0])


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
def test_ranks_that_each_read_their_own_splits_spread_it_too(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(file_reader, "_SMALL_SOURCE_BYTES", 0)
    monkeypatch.setattr(file_reader.FileReader, "smallest_split", 1024)
    assert_fair(read(write_sorted(tmp_path, suffix), ranks=3)[0])


def test_ranks_share_the_rows_of_a_small_source_evenly_and_resume(tmp_path):
    pq.write_table(pa.table({"row": range(600)}), tmp_path / "rows.parquet")

    def steps(ranks, **options):
        return read(lambda: rec.open_reader(str(tmp_path)), ranks, batch_size=20, **options)

    (whole, _), (first, state) = steps(3), steps(3, steps=4)
    assert [len(step) for step in whole] == [60] * 10
    assert first + steps(3, state=state)[0] == whole
    second, state = steps(2, state=state, steps=3)
    third, state = steps(1, state=state, steps=2)
    fourth, _ = steps(4, state=state)
    assert sorted(row for step in first + second + third + fourth for row in step) == list(range(600))


@pytest.mark.parametrize("seed", range(3))
def test_every_round_of_a_source_too_large_for_one_is_a_fair_sample(monkeypatch, seed):
    monkeypatch.setattr(shuffling, "ROUND_BYTES", 40_000)
    config = source(*[20] * 1000, chunk_rows=20)
    steps, _ = read(lambda: MemoryReader(config, columns=["row"]), shuffle_buffer_size=1, seed=seed)
    assert_fair(steps, 20_000, 2000)
    assert len({row // 20 for step in steps[:4] for row in step}) <= 200


def test_a_source_no_larger_than_the_buffer_is_shuffled_whole(monkeypatch):
    monkeypatch.setattr(shuffling, "ROUND_BYTES", 1)

    def files_in_first_batch(buffer):
        new_reader = lambda: MemoryReader(source(*[100] * 32, chunk_rows=100))  # noqa: E731
        steps, _ = read(new_reader, steps=1, batch_size=400, shuffle_buffer_size=buffer)
        return len({row // 100 for row in steps[0]})

    assert (files_in_first_batch(1), files_in_first_batch(8)) == (8, 32)


@pytest.mark.parametrize("stop", [1, 4, 5, 11])
def test_resuming_is_exact_across_rounds_whatever_the_chunks(monkeypatch, stop):
    monkeypatch.setattr(shuffling, "ROUND_BYTES", 1)
    monkeypatch.setattr(shuffling, "RUN_BYTES", 500)

    def steps(chunk_rows=7, **options):
        config = source(*[10] * 48, chunk_rows=chunk_rows)
        return read(lambda: MemoryReader(config), **{"batch_size": 20, "shuffle_buffer_size": 2, **options})

    first, state = steps(steps=stop)
    assert first + steps(chunk_rows=3, state=state)[0] == steps()[0]
    second, state = steps(state=state, ranks=2, steps=2, batch_size=9, seed=1)
    third, _ = steps(state=state, ranks=3, shuffle=False)
    assert sorted(row for step in first + second + third for row in step) == list(range(480))


def test_memory_holds_a_small_part_of_what_is_shuffled(small_runs, monkeypatch):
    monkeypatch.setattr(spill, "_BLOCK_BYTES", 1 << 12)
    monkeypatch.setattr(spill, "_LEAST_BLOCK_BYTES", 1 << 12)
    reader, before = MemoryReader(source(200_000, chunk_rows=1000), columns=["x"]), pa.total_allocated_bytes()
    held = [
        (pa.total_allocated_bytes() - before, rows.nbytes) for rows in reader.to_batches(500, shuffle=True)
    ]
    assert max(allocated for allocated, _ in held) < sum(size for _, size in held) / 4


def test_a_full_disk_is_reported_and_a_small_source_needs_none(small_runs, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert len(read(lambda: MemoryReader(source(100)))[0][0]) == 100
    with pytest.raises(RecError, match=r"(?s)No space left.*TMPDIR"):
        read(lambda: MemoryReader(source(10_000, chunk_rows=500)))


def test_a_position_with_the_half_taken_windows_of_format_1_gives_each_remaining_row_once(tmp_path):
    for part in range(3):
        (tmp_path / f"part{part}.csv").write_text("row\n" + "".join(f"{40 * part + n}\n" for n in range(40)))
    # As the last release saved it, after five steps on three ranks and one on two.
    files = [
        (114, "3091e1ec", 28806601345698, 8),
        (124, "b58fce5c", 100985299929070, 4),
        (144, "a6b45168", 26565059465154, 8),
    ]
    state = {"format": 1, "parts": 48, "splits": [], "places": {}, "windows": [], "fraction": 0.575}
    for part, (size, checksum, seed, taken) in enumerate(files):
        extent = {"start": 4, "stop": size, "file": part, "fingerprint": f"{size}-{checksum}", "folders": {}}
        state["splits"].append({"origin": f"/moved/part{part}.csv", "extent": extent, "size": size - 4})
        state["places"][str(part)] = [32, None, 32, False]
        state["windows"].append(
            {"stretches": [[part, [16, None, 16, False], 16]], "seed": seed, "taken": taken}
        )
    seen = [*range(16), *range(40, 56), *range(80, 96), 24, 31, 21, 25, 20, 18, 16, 19, 65, 62, 66, 58]
    seen += [103, 107, 97, 102, 105, 99, 100, 104]

    new_reader = lambda: rec.open_reader(str(tmp_path))  # noqa: E731
    first, state = read(new_reader, 2, json.loads(json.dumps(state)), steps=2, batch_size=4)
    rest, _ = read(new_reader, 1, state, shuffle=False)
    assert sorted(seen + [row for step in first + rest for row in step]) == list(range(120))


def prices(project, mode, *overrides):
    loader = rec.create_dataloader(project.job(*overrides), mode)
    return np.concatenate([batch.dense_features["__BASE__"].values()[:, 0] for batch in loader]).tolist()


def test_training_rows_are_shuffled_unless_the_job_says_otherwise(project):
    stored = np.float32(project.train_rows["price"]).tolist()
    assert sorted(shuffled := prices(project, "train")) == sorted(stored)
    assert shuffled != stored
    assert prices(project, "train", "data.shuffle=false") == stored
    assert prices(project, "eval") == np.float32(project.eval_rows["price"]).tolist()


def test_a_loss_that_groups_rows_gets_them_in_order(project):
    project.define(loss={"type": "jrc", "grouping_key": "user"})
    assert prices(project, "train") == np.float32(project.train_rows["price"]).tolist()
    with pytest.raises(RecError, match=r"data\.shuffle: the loss compares the rows of one 'user'"):
        project.job("data.shuffle=true")


def test_an_endless_source_is_not_shuffled(project):
    assert not rec.create_task(project.job("data.train=kafka://127.0.0.1:9/clicks")).shuffles


def wide_table(count):
    """Flat columns of every width, with nulls and long cells, among columns that cannot be packed."""
    rng = np.random.default_rng(0)
    numbers, lengths = rng.integers(0, 100, count), rng.choice([0, 1, 7, 8, 9, 126, 127, 128, 300], count)
    texts = [(f"{row}é" * length)[:length] for row, length in enumerate(lengths)]
    kinds = [pa.int8(), pa.uint16(), pa.float32(), pa.float64(), pa.timestamp("ms", "UTC")]
    columns = [(numbers.tolist(), kind) for kind in kinds]
    columns += [(texts, kind) for kind in (pa.string(), pa.large_string(), pa.binary())]
    columns += [(numbers > 50, pa.bool_()), ([[n] * (n % 3) for n in numbers], pa.list_(pa.int64()))]
    columns += [([""] * count, pa.string()), ([None] * count, pa.string())]
    arrays = [
        pa.array(values, kind).take(pa.array(np.arange(count), mask=rng.random(count) < 0.2))
        for values, kind in columns
    ]
    return pa.table({f"c{at}": array for at, array in enumerate(arrays)} | {"row": range(count)})


@pytest.mark.parametrize("group_rows", [61, 3000])
def test_wide_rows_come_out_whole_and_resume_in_the_same_order(tmp_path, small_runs, monkeypatch, group_rows):
    monkeypatch.setattr(file_reader, "_SMALL_SOURCE_BYTES", 0)
    pq.write_table(table := wide_table(3000), tmp_path / "rows.parquet", row_group_size=group_rows)
    new_reader = lambda: rec.open_reader(str(tmp_path))  # noqa: E731

    shuffled = pa.Table.from_batches(new_reader().to_batches(500, shuffle=True))
    shuffled.validate(full=True)
    order = shuffled["row"].to_pylist()
    assert order != sorted(order) == list(range(3000))
    assert shuffled.to_pylist() == table.take(order).to_pylist()

    first, state = read(new_reader, steps=5)
    assert [row for step in first + read(new_reader, state=state)[0] for row in step] == order


def test_a_disk_that_fills_up_midway_is_reported(small_runs, monkeypatch):
    class Filling(io.BytesIO):
        def write(self, data):
            if self.tell() > 20_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: io.BufferedRandom(Filling()))
    with pytest.raises(RecError, match=r"(?s)No space left.*TMPDIR"):
        read(lambda: MemoryReader(source(10_000, chunk_rows=500)))
