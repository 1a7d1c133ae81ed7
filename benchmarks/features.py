"""Rows per second for each type of feature, on one core, from Arrow columns to a batch."""

import argparse
import importlib.util
import os
import statistics
import string
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

import rec

SEPARATOR = "\x1d"
HASHED = {"hash_bucket_size": 1_000_000}
SECONDS_PER_REPEAT = 0.05


class Case(NamedTuple):
    variant: str
    row: str
    """What one row of its input holds."""
    feature: dict[str, Any]
    columns: dict[str, pa.Array]


class Columns:
    """Generates a batch of each kind of column, the same in every run."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._random = np.random.default_rng(0)

    def integers(self, below: int) -> pa.Array:
        return pa.array(self._random.integers(below, size=self.rows))

    def floats(self) -> pa.Array:
        return pa.array(self._random.uniform(0, 100, self.rows))

    def vectors(self, width: int) -> pa.Array:
        return pa.array(list(self._random.random((self.rows, width), np.float32)))

    def tokens(self, count: int, distinct: int, form: str = "w{}", separator: str = SEPARATOR) -> pa.Array:
        """`count` tokens to a row: `form`, filled with one of `distinct` numbers."""
        numbers = self._random.integers(distinct, size=(self.rows, count)).tolist()
        return pa.array([separator.join(map(form.format, row)) for row in numbers])

    def maps(self, count: int, form: str = "w{}:0.25", separator: str = SEPARATOR) -> pa.Array:
        """`count` entries to a row, with half of the `2 * count` possible keys."""
        keys = self._random.random((self.rows, 2 * count)).argsort()[:, :count].tolist()
        return pa.array([separator.join(map(form.format, row)) for row in keys])


def id_cases(make: Columns) -> Iterator[Case]:
    hashed, word = {"type": "id", **HASHED}, {"x": make.tokens(1, 10**9)}
    yield Case("hash", "1 word", hashed, word)
    yield Case("hash", "1 int64", hashed, {"x": make.integers(10**9)})
    yield Case("farm", "1 word", hashed | {"hash": "farm"}, word)
    vocabulary = {"type": "id", "vocab_list": [f"w{number}" for number in range(10_000)]}
    yield Case("vocabulary", "1 of 10,000 words", vocabulary, {"x": make.tokens(1, 10_000)})
    yield Case("multi-value", "5 words", hashed, {"x": make.tokens(5, 10**9)})
    yield Case("weighted", "5 pairs", hashed | {"weighted": True}, {"x": make.maps(5)})
    history = {"x": make.tokens(50, 10**9, separator=";")}
    yield Case("sequence", "50 words", hashed | {"sequence_length": 50}, history)


def number_cases(make: Columns) -> Iterator[Case]:
    number = {"x": make.floats()}
    yield Case("dense", "1 float64", {"type": "raw"}, number)
    yield Case("100 boundaries", "1 float64", {"type": "raw", "boundaries": list(range(100))}, number)
    expr = {"type": "expr", "variables": ["x", "y"]}
    ratio = expr | {"expression": "x > y ? log(1 + x) / (1 + y) : 0"}
    yield Case("6 operations", "2 float64", ratio, number | {"y": make.floats()})
    vectors = {"x": make.vectors(16), "y": make.vectors(16)}
    yield Case("dot", "2 lists of 16", expr | {"expression": "dot(x, y)"}, vectors)
    combine = {"type": "combine", "value_map": {f"w{number}": number for number in range(10)}}
    yield Case("value_map, sum", "5 words", combine, {"x": make.tokens(5, 10)})
    moments = make.integers(2 * 10**12).cast(pa.timestamp("ms"))
    yield Case("hour", "1 timestamp", {"type": "time", "part": "hour"}, {"x": moments})


def map_cases(make: Columns) -> Iterator[Case]:
    lookup = {"type": "lookup", "map": "x", "key": "y"}
    yield Case("sum", "10 pairs, 2 keys", lookup, {"x": make.maps(10), "y": make.tokens(2, 20)})
    match = {"type": "match", "nested_map": "x", "pkey": "y", "skey": "z"}
    nested = make.maps(4, "w{}^w0:0.25,w1:0.5,w2:0.75", "|")
    yield Case("dense", "4 × 3 pairs", match, {"x": nested, "y": make.tokens(1, 8), "z": make.tokens(1, 3)})
    product = {"type": "kv_dot_product", "query": "x", "document": "y"}
    yield Case("dense", "10 and 10 pairs", product, {"x": make.maps(10), "y": make.maps(10)})


def text_cases(make: Columns, folder: Path) -> Iterator[Case]:
    combo = {"type": "combo", "expression": ["x", "y"], **HASHED}
    yield Case("hash", "1 × 1 words", combo, {"x": make.tokens(1, 10**9), "y": make.tokens(1, 10**9)})
    overlap = {"type": "overlap", "query": "x", "title": "y", "method": "query_common_ratio"}
    terms = {"x": make.tokens(3, 30), "y": make.tokens(10, 30)}
    yield Case("query_common_ratio", "3 and 10 words", overlap, terms)
    mask = {"type": "bool_mask", "expression": ["x", "y"], **HASHED}
    yield Case("hash", "5 words, 5 flags", mask, {"x": make.tokens(5, 10**9), "y": make.tokens(5, 2, "{}")})
    if importlib.util.find_spec("tokenizers"):
        titles = make.tokens(10, 10_000, separator=" ")
        tokenize = {"type": "tokenize", "vocab_file": write_tokenizer(folder)}
        yield Case("bpe", "10 words", tokenize, {"x": titles})


def write_tokenizer(folder: Path) -> str:
    """A BPE that merges digits in pairs."""
    import tokenizers

    tokenizers.set_max_threads(1)
    merges = [(left, right) for left in string.digits for right in string.digits]
    vocabulary = {token: row for row, token in enumerate(["w", *string.digits, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(path := str(folder / "tokenizer.json"))
    return path


def batches_per_second(case: Case, repeats: int) -> float:
    """The median of `repeats`, after a first batch that compiles the kernels."""
    parser = rec.DataParser.from_config(features=[{"name": "x", **case.feature}])
    parser.to_batch(parser.parse(case.columns))
    rates = []
    for _ in range(repeats):
        batches, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < SECONDS_PER_REPEAT:
            parser.to_batch(parser.parse(case.columns))
            batches += 1
        rates.append(batches / elapsed)
    return statistics.median(rates)


def use_one_core() -> None:
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--rows", type=positive, default=8192, help="rows in a batch (%(default)s)")
    flags.add_argument("--repeats", type=positive, default=7, help="timings of each case (%(default)s)")
    options = flags.parse_args()
    use_one_core()
    make = Columns(options.rows)
    print(f"Batches of {options.rows:,} rows, one core, median of {options.repeats}.\n")
    print("| Type | Case | A row holds | Rows/s |\n|---|---|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for case in (*id_cases(make), *number_cases(make), *map_cases(make), *text_cases(make, Path(folder))):
            rate = float(f"{options.rows * batches_per_second(case, options.repeats):.3g}")
            print(f"| {case.feature['type']} | {case.variant} | {case.row} | {rate:,.0f} |", flush=True)
    if not importlib.util.find_spec("tokenizers"):
        print("\ntokenize was left out, as the tokenizers package is not installed.")


if __name__ == "__main__":
    main()
