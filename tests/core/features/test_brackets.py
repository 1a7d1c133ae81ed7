"""Lists that were printed into a cell."""

import json

import numpy as np
import pyarrow as pa
import pytest

import rec

SPELLINGS = [
    str,
    json.dumps,
    lambda values: str(np.array(values)),
    lambda values: str(list(np.array(values))),
]


def parsed(cells, **options):
    parser = rec.DataParser.from_config([{"name": "x", **options}])
    return {name: tensor.tolist() for name, tensor in parser.parse({"x": pa.array(cells)}).items()}


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize("option", ["separator", "sequence_delim"])
@pytest.mark.parametrize(
    "lists", [[[18, 20], [], [7], list(range(40))], [["New York", "a, b", "it's"], ["x"]]]
)
def test_a_printed_list_gives_the_ids_of_the_list(spell, option, lists):
    options = {"type": "id", "hash_bucket_size": 10**6, option: "[]"}
    assert parsed(list(map(spell, lists)), **options) == parsed(lists, **options)


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_printed_vector_gives_its_numbers(spell):
    vectors = [[0.5, 1.0], [-2.25, 100.0]]
    assert parsed(list(map(spell, vectors)), type="raw", value_dim=2, separator="[]")["x.values"] == vectors
