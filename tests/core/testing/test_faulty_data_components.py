"""Each check of readers, writers and features fails on a component with that one fault."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
from pydantic import field_validator

import rec
from rec.testing import check_feature, check_reader, check_writer

ROWS = pa.table({"n": range(20), "square": [n * n for n in range(20)]})


def reader_with(fault):
    plans = itertools.count()

    class Reader(rec.BaseReader):
        class Config(rec.ReaderConfig):
            level: int = 1

            @field_validator("level")
            @classmethod
            def _convert(cls, level):
                if fault == "refuses its options" and level < 0:
                    raise ValueError("must be positive")
                return -level if fault in ("changes its options", "refuses its options") else level

        def read_schema(self):
            return ROWS.schema

        def plan_splits(self, parts):
            edges = [20 * part // parts for part in range(parts + 1)]
            extra = {"stamp": {"unsteady plan": next(plans), "extent": b""}.get(fault)}
            return [
                rec.Split("rows", {"range": [start, min(stop + (fault == "overlap"), 20)], **extra}, 1)
                for start, stop in itertools.pairwise(edges)
            ]

        def read_split(self, split, cursor):
            place, last = split.extent["range"]
            place = place if cursor is None or fault == "ignores cursor" else cursor
            while place < last - (fault == "drops a row"):
                self.place = stop = place + 1
                rows = ROWS[place:stop].to_batches()[0]
                if fault == "by position":
                    rows = pa.record_batch(rows.columns[: len(self.columns)], names=self.columns)
                yield rec.Chunk(rows, {"early cursor": place, "numpy": np.int64(stop)}.get(fault, stop))
                place = self.place if fault == "shared state" else stop

    return {"uri": "rows://", "type": Reader}


def writer_with(fault, store):
    class Writer(rec.BaseWriter):
        def open(self, shared):
            self.batches = []

        def write(self, rows):
            self.batches = [rows] if fault == "last batch" else [*self.batches, rows]

        def finish(self):
            if fault == "early":
                self.commit([self.batches])
            if fault == "needs rows":
                return [pa.concat_batches(self.batches)]
            return threading.Lock() if fault == "unpicklable" else self.batches

        def commit(self, parts):
            parts = parts[:1] if fault == "first part" else parts
            store[self.config.uri] = pa.Table.from_batches(itertools.chain(*parts), self.schema)

        def abort(self):
            if fault == "needs open":
                self.batches.clear()
            if fault == "publishes on abort":
                self.commit([getattr(self, "batches", [])])

    return lambda name: {"uri": f"store://{name}", "type": Writer}


def feature_with(fault):
    class Length(rec.BaseFeature):
        class Config(rec.OneInputOptions, rec.NumberOptions):
            pass

        @property
        def inputs(self):
            return [self.config.input]

        def compute(self, cells):
            words = cells.values if fault == "codes" else cells.values.decoded()
            sizes, lengths = words.ends - words.starts, cells.lengths
            if fault == "writes":
                lengths[0] = 0
            if fault == "needs values" and len(cells) > 1:
                sizes.max()
            return {
                "bare": lambda: sizes,
                "cells": lambda: rec.Ragged(sizes, lengths[lengths > 0]),
                "values": lambda: rec.Ragged(sizes[1:], lengths),
                "int64": lambda: rec.Ragged(sizes, lengths.astype(np.int64)),
                "wrong": lambda: rec.Ragged(sizes + 1, lengths),
                "batch": lambda: rec.Ragged(sizes - sizes.min(initial=9) + 1, lengths),
            }.get(fault, lambda: rec.Ragged(sizes, lengths))()

    return {"name": "word", "type": Length}


def check_a_writer(fault, **options):
    store = {}
    check_writer(writer_with(fault, store), ROWS, read=lambda uri: store.get(uri, ROWS[:0]), **options)


def check_a_feature(fault):
    check_feature(feature_with(fault), {"word": ["a", "abc", None]}, [[1], [3], [0]])


def test_without_a_fault_they_pass():
    check_reader(reader_with(None), ROWS)
    check_a_writer(None)
    check_a_writer("early", atomic=False)
    check_a_feature(None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("changes its options", "level changed when the saved options.*accept its own values"),
        ("refuses its options", "saved options are refused.*must be positive"),
        ("drops a row", "reading the source gave 19 rows, not 20.*every row once"),
        ("overlap", "a plan for 5 readers gave 24 rows.*meet exactly"),
        ("by position", "reading only 'square' gave {'square': 2} as row 2.*own name"),
        ("extent", "saving the extent.*as JSON"),
        ("unsteady plan", "resuming on unchanged data.*override check_plan"),
        ("numpy", "saving the cursor.*as JSON"),
        ("ignores cursor", "at the cursor 1 gave 20 rows, not 19.*go on from there"),
        ("early cursor", "at the cursor 0 gave 20 rows, not 19.*just after its last row"),
        ("shared state", "two splits in turns.*not on self"),
    ],
)
def test_a_faulty_reader(fault, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_reader(reader_with(fault), ROWS)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("last batch", "one rank gave 19 rows, not 20.*every batch"),
        ("early", "before the commit.*only in `commit`"),
        ("unpicklable", "pickling the result of `finish`.*not a client"),
        ("needs rows", "one of them without rows raised"),
        ("first part", "three ranks.*gave 10 rows, not 20.*publish them all"),
        ("needs open", "aborting raised AttributeError.*whether or not"),
        ("publishes on abort", "after an abort.*discards"),
    ],
)
def test_a_faulty_writer(fault, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_a_writer(fault)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("writes", "changed its input.*make new ones"),
        ("bare", "gave a ndarray.*Return rec.Ragged"),
        ("cells", "gave 2 cells for 3"),
        ("values", "gave 1 values, and lengths that add up to 2"),
        ("int64", "lengths of int64.*as int32"),
        ("wrong", r"the sample gave \[\[2.0\], \[4.0\]"),
        ("batch", "each row alone.*not on its batch"),
        ("codes", r"with a dictionary.*decoded\(\)"),
        ("needs values", "raised ValueError.*no values"),
    ],
)
def test_a_faulty_feature(fault, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_a_feature(fault)


def test_these_suites_need_neither_pytest_nor_torch():
    script = (
        "import sys; sys.modules.update(pytest=None, torch=None);"
        "from rec.testing import check_feature, check_reader, check_writer"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
