import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from core.io.memory import MemoryReader, source

from rec import Chunk, RecError, Split
from rec.io.reader import InputField
from rec.io.stream.position import Position
from rec.io.stream.sharing import Shuffle, share_of
from rec.runtime.world import World


def rows_of(batches):
    return [batch["row"].to_pylist() for batch in batches]


@pytest.mark.parametrize("awkward", [False, True])
def test_batches_run_across_files_and_chunks_in_order(awkward):
    reader = MemoryReader(source(5, 0, 1, 4, awkward=awkward))
    assert rows_of(reader.to_batches(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert rows_of(reader.to_batches(4, drop_remainder=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_only_selected_columns_are_read_with_their_declared_types():
    reader = MemoryReader(source(2, input_fields=[{"name": "x", "type": "FLOAT"}]), columns=["x", "row"])
    (batch,) = reader.to_batches(4)
    assert batch.equals(pa.record_batch({"x": pa.array([0, 1], pa.float32()), "row": [0, 1]}))


def test_a_value_that_does_not_fit_its_declared_type_names_file_and_column():
    reader = MemoryReader(source(2, 2, bad_row=3, input_fields=[{"name": "x", "type": "int64"}]))
    with pytest.raises(RecError, match=r"file1, column 'x'.*oops"):
        list(reader.to_batches(4))


def test_a_missing_column_names_the_source_and_suggests_another():
    with pytest.raises(RecError, match=r"numbers://: there is no column 'lable'\s+Did you mean 'label'"):
        list(MemoryReader(source(2), columns=["lable"]).to_batches(4))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_saved_state_continues_the_pass(shuffle):
    options = {"shuffle": shuffle, "shuffle_buffer_size": 3}
    reader, again = MemoryReader(source(30, 41)), MemoryReader(source(30, 41))
    batches = reader.to_batches(4, **options)
    next(batches), next(batches)
    again.load_state_dict(json.loads(json.dumps(reader.state_dict())))
    assert rows_of(again.to_batches(4, **options)) == rows_of(batches)


def test_shuffling_depends_on_seed_and_epoch_alone():
    def order(**options):
        return np.concatenate(
            rows_of(MemoryReader(source(200)).to_batches(8, shuffle=True, **options))
        ).tolist()

    assert sorted(order()) == list(range(200))
    assert order() == order()
    assert len({tuple(each) for each in (order(), order(seed=1), order(epoch=1), range(200))}) == 4


@pytest.mark.parametrize("files", [[20_000], [100] * 200])
def test_every_batch_of_a_source_sorted_by_label_is_mixed(files):
    reader = MemoryReader(source(*files, chunk_rows=500), columns=["row"])
    batches = rows_of(reader.to_batches(250, shuffle=True, shuffle_buffer_size=2))
    assert all(0.35 < np.mean(np.array(rows) < 10_000) < 0.65 for rows in batches[:-2])


def test_reading_stays_a_bounded_way_ahead():
    class Counting(MemoryReader):
        chunks = 0

        def read_split(self, split, cursor):
            for chunk in super().read_split(split, cursor):
                self.chunks += 1
                yield chunk

    reader = Counting(source(10**12), columns=["row"])
    batches = reader.to_batches(4)
    assert next(batches)["row"].to_pylist() == [0, 1, 2, 3]
    batches.close()
    assert reader.chunks < 2000


@pytest.mark.parametrize("shuffle", [None, Shuffle(64, seed=0, epoch=3)])
def test_ranks_get_even_shares_of_uneven_files(shuffle):
    splits = MemoryReader(source(9000, 3, 500, 1, 496)).plan_splits(96)
    shares = [share_of(splits, World(rank, 3), shuffle) for rank in range(3)]
    assert sorted(index for share in shares for index in share) == list(range(len(splits)))
    assert all(abs(sum(splits[index].size for index in share) - 3333) < 110 for share in shares)


def test_an_endless_split_of_a_source_that_claims_an_end_is_refused():
    class Endless(MemoryReader):
        def plan_splits(self, parts):
            return [Split("topic", {}, 1, endless=True)]

    with pytest.raises(RecError, match=r"topic: .*endless"):
        list(Endless(source(1)).to_batches(1))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, None),
        ("float32", pa.float32()),
        ("DOUBLE", pa.float64()),
        ("list<int64>", pa.list_(pa.int64())),
        ("ARRAY_ARRAY_STRING", pa.list_(pa.list_(pa.string()))),
        ("map<string, float>", pa.map_(pa.string(), pa.float32())),
        ("MAP_INT64_STRING", pa.map_(pa.int64(), pa.string())),
    ],
)
def test_type_names(name, expected):
    assert InputField(name="a", type=name).arrow_type == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [(["a", "a"], "declared twice"), ([{"name": "a", "type": "int65"}], "not a column type")],
)
def test_bad_input_fields_are_refused(fields, message):
    with pytest.raises(RecError, match=message):
        source(1, input_fields=fields)


def test_validating_a_source_does_not_load_torch():
    code = "import sys, rec.loading.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_chunk_without_rows_moves_the_cursor():
    class Passing(MemoryReader):
        def read_split(self, split, cursor):
            yield from super().read_split(split, cursor)
            yield Chunk(pa.record_batch({}), "past bad rows")

    reader = Passing(source(5))
    assert sum(map(len, reader.to_batches(4))) == 5
    assert [cursor for _, cursor in Position.from_json(reader.state_dict()).cursors()] == ["past bad rows"]
