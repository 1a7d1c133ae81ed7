import os
import threading
from contextlib import closing
from itertools import islice

import pytest
import torch
from core.io.memory import MemoryReader, Rank, saved, source
from hypothesis import given, settings
from hypothesis import strategies as st

from rec import ALL_COLUMNS, DataParser, RecError
from rec.loading.loader import Loader

pytestmark = pytest.mark.timeout(120)

PARSER = DataParser.from_config(features=[{"type": "raw", "name": "x"}], label_fields=["label"])
FILES = st.lists(st.integers(0, 60), min_size=1, max_size=4)


def load(config, batch_size=4, keep=("row",), **options):
    return Loader(config, PARSER, batch_size=batch_size, keep=keep, **options)


def rows_of(batch):
    rows = batch.kept_columns["row"].to_pylist()
    assert batch.dense_features["__BASE__"].values().flatten().tolist() == rows
    assert batch.labels["label"].tolist() == [row % 2 for row in rows]
    return rows


def run(config, ranks, position=None, steps=None, **options):
    """Each rank's batches for up to `steps` steps, and the checkpoint after them."""
    batches, positions = [], []
    for rank in range(ranks):
        loader = load(config, world=Rank(rank, ranks), **options)
        positions.append(position.copy() if position else loader.start())
        batches.append([])
        with closing(loader.batches(2, positions[-1])) as stream:
            for batch in islice(stream, steps):
                positions[-1].advance(batch.checkpoint_meta)
                batches[-1].append(rows_of(batch))
    return batches, saved(positions)


def flat(batches):
    return [row for rank in batches for batch in rank for row in batch]


def children():
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rec-loader")]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(FILES, st.integers(1, 3), st.integers(1, 7), st.booleans(), st.integers(1, 5), st.integers(0, 6))
def test_resuming_twice_gives_the_batches_of_an_unbroken_run(
    files, ranks, batch_size, shuffle, window, steps
):
    config = source(*files)
    options = {"batch_size": batch_size, "shuffle": shuffle, "shuffle_buffer_size": window}
    whole, end = run(config, ranks, **options)
    first, position = run(config, ranks, None, steps, **options)
    second, position = run(config, ranks, position, 2, **options)
    third, _ = run(config, ranks, position, **options)

    assert [a + b + c for a, b, c in zip(first, second, third, strict=True)] == whole
    assert sorted(flat(whole)) == list(range(sum(files)))
    assert all(len(batch) == batch_size for rank in whole for batch in rank[:-1])
    assert all(batch for rank in whole for batch in rank)
    assert flat(run(config, ranks, end, **options)[0]) == []


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    FILES, st.lists(st.tuples(st.integers(1, 4), st.integers(1, 7), st.booleans()), min_size=2, max_size=4)
)
def test_each_row_comes_once_however_ranks_and_batches_change(files, stages):
    seen, position = [], None
    for stage, (ranks, batch_size, shuffle) in enumerate(stages, 1):
        steps = None if stage == len(stages) else 2
        options = {"batch_size": batch_size, "shuffle": shuffle, "shuffle_buffer_size": 5}
        batches, position = run(source(*files), ranks, position, steps, **options)
        seen += flat(batches)
    assert sorted(seen) == list(range(sum(files)))


@pytest.mark.parametrize(("ranks", "shuffle"), [(1, False), (2, False), (1, True)])
def test_workers_change_neither_batches_nor_resuming(ranks, shuffle):
    config, options = source(90, 1, 47, awkward=True), {"shuffle": shuffle, "shuffle_buffer_size": 6}
    whole, _ = run(config, ranks, **options)
    first, position = run(config, ranks, None, 5, num_workers=2, **options)
    rest, _ = run(config, ranks, position, num_workers=3, **options)
    assert [a + b for a, b in zip(first, rest, strict=True)] == whole


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_share_the_reading_of_one_file(shuffle):
    batches = load(source(256), keep=["pid"], num_workers=2, shuffle=shuffle)
    pids = [pid for batch in batches for pid in batch.kept_columns["pid"].to_pylist()]
    assert os.getpid() not in pids
    assert [pids.count(pid) for pid in set(pids)] == [128, 128]


def test_a_killed_worker_is_reported_with_the_settings_to_lower():
    had_children = children()
    with pytest.raises(RecError, match=r"(?s)worker.*died.*num_workers"):
        list(load(source(100, fatal_row=50), num_workers=2))
    assert children() == had_children


@pytest.mark.parametrize("num_workers", [0, 2])
def test_closing_early_leaves_no_thread_or_process(num_workers):
    before = loader_threads(), children()
    batches = load(source(10**9), num_workers=num_workers).batches()
    next(batches)
    assert loader_threads() != before[0]
    batches.close()
    assert (loader_threads(), children()) == before


def test_closing_a_shuffled_pass_stops_the_reading_of_its_next_round(monkeypatch):
    monkeypatch.setattr("rec.io.stream.shuffled.ROUND_BYTES", 1)
    before = loader_threads()
    batches = load(source(*[30] * 3000), shuffle=True).batches()
    next(batches)
    batches.close()
    assert loader_threads() == before


@pytest.mark.parametrize(("shuffle", "num_workers"), [(False, 0), (True, 0), (True, 1)])
def test_a_parse_error_names_the_file_of_its_row(shuffle, num_workers):
    with pytest.raises(RecError, match=r"^file1, .*oops"):
        list(load(source(3, 3, 3, bad_row=4), batch_size=9, shuffle=shuffle, num_workers=num_workers))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((20, 20, 0, 1), "file3: it was added"),
        ((20,), "file1: it has gone"),
        ((20, 21), "file1: .*rows was 20 and is 21"),
    ],
)
def test_a_changed_source_is_refused_in_the_middle_of_an_epoch(files, message):
    _, position = run(source(20, 20), 1, None, 1)
    with pytest.raises(RecError, match=message):
        run(source(*files), 1, position)


def test_the_changed_file_is_named_although_the_others_are_cut_anew():
    _, position = run(source(200, 20), 1, None, 1, shuffle=True)
    with pytest.raises(RecError, match=r"^file1: .*rows was 20 and is 90"):
        run(source(200, 90), 1, position, shuffle=True)


def test_a_source_may_change_between_epochs():
    batches, position = run(source(3, 6), 1, load(source(20)).start(), 1)
    assert flat(batches + run(source(3, 6), 1, position)[0]) == list(range(9))


def test_a_checkpoint_tells_the_reader_only_of_consumed_rows(monkeypatch):
    monkeypatch.setattr("rec.io.stream.shuffled.ROUND_BYTES", 1)

    class Told(MemoryReader):
        def on_checkpoint(self, cursors):
            started = [(split.extent["range"][0], at["row"]) for split, at in cursors if at]
            self.before = {row for first, last in started for row in range(first, last)}

    config, options = source(400, reader=Told), {"shuffle": True, "shuffle_buffer_size": 16}
    batches, position = run(config, 1, None, 60, **options)
    loader = load(config, **options)
    loader.on_checkpoint(position)
    assert len(loader.reader.before) > 64
    assert loader.reader.before <= set(flat(batches))


def test_the_fraction_follows_the_rows_consumed():
    assert run(source(40, 40), 1, None, 15)[1].fraction == 0.75
    assert run(source(40, 40), 2, shuffle=True)[1].fraction == 1


def test_kept_columns_are_read_as_text_unless_they_are_labels():
    loader = load(source(2), keep=["pid", "label"])
    assert sorted(loader.schema.names) == ["label", "pid", "x"]
    assert "pid" in loader.reader.text_columns
    assert "label" not in loader.reader.text_columns
    assert next(iter(loader)).kept_columns.schema.names == ["pid", "label"]
    assert next(iter(load(source(2), keep=()))).kept_columns is None
    assert next(iter(load(source(2), keep=ALL_COLUMNS))).kept_columns.schema.names == [
        "row",
        "x",
        "label",
        "pid",
    ]


def test_a_missing_column_is_found_before_any_row_is_read():
    with pytest.raises(RecError, match="no column 'rows'"):
        load(source(2), keep=["rows"])


def test_the_last_short_batch_can_be_dropped():
    assert run(source(6), 1, drop_remainder=True)[0] == [[[0, 1, 2, 3]]]


def test_a_dataset_shares_its_rows_among_a_torch_loaders_workers():
    dataset = load(source(21)).dataset
    batches = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=rows_of)
    assert sorted(flat([batches])) == list(range(21))
