"""The expr feature, through the parser."""

import re
import zlib

import numpy as np
import pyarrow as pa
import pytest

from rec import DataParser, RecError


def run(expression, columns, **options):
    feature = {"name": "f", "type": "expr", "expression": expression, "separator": ","}
    parser = DataParser.from_config(
        features=[feature | {"variables": list(columns)} | options], conventions="pyfg"
    )
    tensors = parser.parse({name.rpartition(":")[2]: pa.array(rows) for name, rows in columns.items()})
    return {key.removeprefix("f."): tensor.tolist() for key, tensor in tensors.items()}


def test_an_empty_input_gives_the_default():
    columns = {"user:x": ["1", "", "3", "nan", "true"], "item:y": [10, 20, None, 40, 50]}
    assert run("x + y", columns, default_value=-1) == {"values": [[11], [-1], [-1], [-1], [51]]}


@pytest.mark.parametrize("rows", [[], [None, None]])
def test_a_batch_may_have_nothing_to_compute(rows):
    columns = {"x": pa.array(rows, pa.list_(pa.float32()))}
    assert run("corr(x, x) + rnd()", columns, default_value=7) == {"values": [[7]] * len(rows)}


def test_integers_neither_wrap_nor_divide_as_integers():
    assert run("x * x / y", {"x": [2**40, 1], "y": [2**60, 2]}) == {"values": [[2**20], [0.5]]}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("expression", ["1 / x", "x / x", "log(x)", "sqrt(2 * x - 1)", "10 ^ (39 - 39 * x)"])
def test_a_result_that_is_not_a_finite_float32_gives_the_default(expression):
    assert run(expression, {"x": [0, 1]}, default_value=-7)["values"][0] == [-7]
    sparse = run(expression, {"x": [0, 1]}, default_value="", boundaries=[-1])
    assert sparse == {"values": [1], "lengths": [0, 1]}


def test_one_bad_element_gives_the_whole_cell_the_default():
    result = run("1 / x", {"x": [[1, 0], [2, 4]]}, value_dim=2, default_value="8,9")
    assert result == {"values": [[8, 9], [0.5, 0.25]]}


def test_fill_missing_pads_the_shorter_vector():
    columns = {"x": ["1,2,3", "2"], "y": [[10, 20], [1, 2, 3]]}
    assert run("x * y", columns, value_dim=3)["values"] == [[0, 0, 0], [2, 4, 6]]
    assert run("x * y", columns, value_dim=3, fill_missing=-1)["values"] == [[10, 40, -3], [2, 4, 6]]


def test_value_dim_zero_gives_an_id_for_each_element():
    result = run("2 * x", {"x": ["0,1,2", None, "1"]}, value_dim=0, boundaries=[1, 3], default_value="")
    assert result == {"values": [0, 1, 2, 1], "lengths": [3, 0, 1]}


def test_the_result_is_normalized_and_the_default_is_not():
    result = run("x + 1", {"x": [4, None]}, normalizer="method=minmax,min=0,max=10", default_value=3)
    assert result == {"values": [[0.5], [3]]}


def test_a_sequence_repeats_the_users_input_for_each_item():
    columns = {"user:taste": ["1,2", "3,4", None], "item:seen": ["1,0;;0,1;9,9", "", "1,1"]}
    result = run("dot(taste, seen)", columns, sequence_length=3, default_value=-1)
    assert result == {"values": [[1], [-1], [2], [-1], [-1]], "lengths": [3, 1, 1]}


def test_items_may_be_vectors():
    columns = {"user:x": [10, 20], "item:y": [[[1, 2], [3, 4]], [[5, 6]]]}
    dense = run("x - y", columns, sequence_length=5, value_dim=2)
    assert dense == {"values": [[9, 8], [7, 6], [15, 14]], "lengths": [2, 1]}
    sparse = run("x - y", columns, sequence_length=5, value_dim=0, boundaries=[7, 15])
    assert sparse == {"values": [1, 1, 1, 0, 2, 1], "lengths": [2, 1], "key_lengths": [2, 2, 2]}


def test_draws_are_uniform_and_unrelated():
    columns = {"x": np.arange(20_000)}
    first, renamed = np.ravel(run("rnd()", columns)["values"]), run("rnd()", columns, name="g")["g.values"]
    second = np.ravel(run("0 * rnd() + rnd()", columns)["values"])
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([2000] * 10, rel=0.07)
    assert np.corrcoef([first, second, np.ravel(renamed), np.roll(first, 1)]) == pytest.approx(
        np.eye(4), abs=0.03
    )


def test_a_draw_depends_on_the_cells_numbers_alone():
    rows = [[1.0, 2.0], None, [2.0, 1.0], [0.0], [1.0, 2.0], [-0.0], [0.0, 0.0]]
    whole = run("rnd()", {"x": rows})["values"]
    assert whole == [run("rnd()", {"x": [row]})["values"][0] for row in rows]
    assert whole == run("rnd()", {"x": ["1,2", "", "2,1", "0", "1.0,2", "0", "0,0"]})["values"]
    assert len({draw for (draw,) in whole}) == 5


def test_draws_never_change():
    """Exported models rely on this. The reference is SplitMix64 on Python's integers."""

    def mix(bits):
        bits = (bits + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    one = 0x3FF0000000000000
    expected = mix(mix(zlib.crc32(b"f:0") + mix(mix(one)))) / 2**64
    assert run("rnd()", {"x": [1]})["values"] == [[pytest.approx(expected)]]


@pytest.mark.parametrize(
    ("expression", "columns", "message"),
    [
        ("prise", {"price": [1]}, "Did you mean 'price'?"),
        ("", {"x": [1]}, "found the end"),
        ("x", {"user:x": [1], "item:x": [1]}, "2 variables are named 'x'"),
        ("1", {"unit price": [1]}, "cannot name 'unit price'"),
        (None, {"x": [1]}, "set both expression and variables"),
        ("x", {"x": ["cheap"]}, "'cheap' is not a number"),
        ("x", {"x": ["1,2"]}, "has 2 numbers, but value_dim is 1"),
    ],
)
def test_mistakes_are_explained(expression, columns, message):
    with pytest.raises(RecError, match=re.escape(message)):
        run(expression, columns)


def test_only_encoded_columns_need_no_formula(parse):
    assert parse([0.5], type="expr", fg_mode="none") == {"values": [[0.5]]}
    with pytest.raises(RecError, match="it has no inputs"):
        parse([0.5], type="expr")


@pytest.mark.parametrize("fg_mode", ["dag", "normal"])
def test_a_missing_formula_is_refused_before_any_data(fg_mode):
    with pytest.raises(RecError, match="feature 'f': it has no inputs"):
        DataParser.from_config(features=[{"name": "f", "type": "expr"}], fg_mode=fg_mode)
