"""The formula language, against Python's own arithmetic row by row."""

import math
import random
import re
import statistics
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rec.columns.ragged import Ragged
from rec.features.formula.functions import FUNCTIONS, OPERATORS
from rec.features.formula.parse import MAX_LENGTH, MAX_NESTING, parse_formula


def evaluate(text, fill=math.nan, **columns):
    """Each column is a list of vectors, as is the result."""
    variables = {
        name: Ragged(np.concatenate(rows), np.array([len(row) for row in rows], np.int32))
        for name, rows in columns.items()
    }
    result = parse_formula(text, columns).of_vectors(variables, fill=fill)
    return [row.tolist() for row in np.split(result.values, result.offsets[1:-1])]


def value_of(text):
    return parse_formula(text, ["x"]).of_arrays({"x": np.array([3])}).item()


def rounded(x, digits=0):
    return float(Decimal(x).quantize(Decimal(1).scaleb(-int(digits)), ROUND_HALF_UP))


def great_circle(*degrees):
    """From the chord between two points in space."""
    lng1, lat1, lng2, lat2 = map(math.radians, degrees)
    points = [
        (math.cos(lat) * math.cos(lng), math.cos(lat) * math.sin(lng), math.sin(lat))
        for lng, lat in ((lng1, lat1), (lng2, lat2))
    ]
    return 2 * 6371 * math.asin(math.dist(*points) / 2)


ANY, UNIT, ABOVE_ONE, LNG, LAT = (-9, 9), (-1, 1), (1, 99), (-180, 180), (-90, 90)
OF_NUMBERS = {
    **{
        name: (getattr(math, name), [domain])
        for domain, names in {
            ANY: "sin cos tan atan sinh cosh tanh asinh exp floor ceil trunc",
            UNIT: "asin acos atanh",
            ABOVE_ONE: "acosh log2 log10 log sqrt",
        }.items()
        for name in names.split()
    },
    "ln": (math.log, [ABOVE_ONE]),
    "sign": (lambda x: (x > 0) - (x < 0), [ANY]),
    "abs": (abs, [ANY]),
    "sigmoid": (lambda x: (1 + math.tanh(x / 2)) / 2, [ANY]),
    "isnan": (math.isnan, [ANY]),
    "rint": (round, [ANY]),
    "round": (rounded, [ANY]),
    "roundp": (rounded, [(-999, 999), (-3, 5)]),
    "mod": (math.fmod, [ANY, ANY]),
    "sphere_dist": (great_circle, [LNG, LAT] * 2),
    "haversine": (great_circle, [LNG, LAT] * 2),
    "min": (min, [ANY] * 3),
    "max": (max, [ANY] * 2),
    "sum": (lambda *terms: math.fsum(terms), [ANY] * 4),
    "avg": (lambda *terms: statistics.mean(terms), [ANY] * 3),
}
OF_VECTORS = {
    "len": len,
    "l2_norm": lambda x: math.hypot(*x),
    "squared_norm": lambda x: math.hypot(*x) ** 2,
    "reduce_min": min,
    "reduce_max": max,
    "reduce_sum": math.fsum,
    "reduce_mean": statistics.mean,
    "reduce_prod": math.prod,
    "variance": statistics.pvariance,
    "std_dev": statistics.pstdev,
    "pop_variance": statistics.variance,
    "pop_std_dev": statistics.stdev,
    "dot": np.dot,
    "euclid_dist": math.dist,
    "corr": statistics.correlation,
}
OF_PAIRS = {
    "||": lambda x, y: bool(x or y),
    "&&": lambda x, y: bool(x and y),
    "|": lambda x, y: int(x) | int(y),
    "&": lambda x, y: int(x) & int(y),
    "==": float.__eq__,
    "!=": float.__ne__,
    "<": float.__lt__,
    "<=": float.__le__,
    ">": float.__gt__,
    ">=": float.__ge__,
    "+": float.__add__,
    "-": float.__sub__,
    "*": float.__mul__,
    "/": float.__truediv__,
}


def random_columns(domains, shortest):
    generator = random.Random(0)
    lengths = [generator.randint(shortest, 6) for _ in range(50)]
    return {
        name: [[generator.uniform(*domain) for _ in range(length)] for length in lengths]
        for name, domain in zip("abcd", domains, strict=False)
    }


def test_every_function_and_operator_has_a_reference():
    assert set(FUNCTIONS) == {*OF_NUMBERS, *OF_VECTORS}
    assert set(OPERATORS) == set(OF_PAIRS)


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_functions_of_numbers_apply_to_each_element(name):
    reference, domains = OF_NUMBERS[name]
    columns = random_columns(domains, shortest=1)
    results = evaluate(f"{name}({', '.join(columns)})", **columns)
    for result, *row in zip(results, *columns.values(), strict=True):
        assert result == pytest.approx([float(value) for value in map(reference, *row)], rel=1e-9)


@pytest.mark.parametrize("name", OF_VECTORS)
def test_functions_of_vectors_give_one_number_for_each_cell(name):
    columns = random_columns([ANY] * FUNCTIONS[name].arity, shortest=2)
    results = evaluate(f"{name}({', '.join(columns)})", **columns)
    for result, *row in zip(results, *columns.values(), strict=True):
        assert result == pytest.approx([OF_VECTORS[name](*row)], rel=1e-9)


@pytest.mark.parametrize("symbol", OF_PAIRS)
def test_operators(symbol):
    numbers = [-6.0, -1.5, 0.0, 0.5, 3.0, 5.0]
    pairs = [(x, y) for x in numbers for y in numbers if y or symbol != "/"]
    x, y = np.array(pairs).T
    results = parse_formula(f"x {symbol} y", "xy").of_arrays({"x": x, "y": y})
    assert results.tolist() == [OF_PAIRS[symbol](*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "1 + 2 * x": 7,
        "(1 + 2) * x": 9,
        "10 - x - 2": 5,
        "12 / x / 2": 2,
        "2 * x ^ 2": 18,
        "2 ^ x ^ 2": 512,
        "-x ^ 2": -9,
        "2 ^ -1 * 4": 2,
        "1 - -+-x": -2,
        "1 + 1 == 2": 1,
        "x > 2 > 1": 0,
        "2 & 2 == 2": 0,
        "4 | 2 & 1": 4,
        "0 && 0 | 1": 0,
        "1 || 1 && 0": 1,
        "0 || 1 ? 5 : 6 + 1": 5,
        "x < 2 ? 1 : x < 4 ? 2 : x < 6 ? 3 : 4": 2,
        "x ? 0 ? 1 : 2 : 3": 2,
        "x > 0 ? x : 1 / 0": 3,
        "(x > 0) + (x > 1)": 2,
        "1.5e1 + .5 + 2. + 1E-1 * 10": 18.5,
        "\tx\n+ 1 ": 4,
        "_pi": math.pi,
        "_e": math.e,
        "round(2.5)": 3,
        "round(-2.5)": -3,
        "round(0.49999999999999994)": 0,
        "rint(2.5)": 2,
        "roundp(0.125, 2)": 0.13,
        "roundp(1250, -2)": 1300,
        "sigmoid(-1000)": 0,
        "sign(0)": 0,
        "min(x)": 3,
        "variance(x)": 0,
        "isnan(sqrt(-x))": 1,
        "isnan(max(0 / 0, 1))": 1,
        "isnan(0 / 0 | 1)": 1,
        "isnan(1e19 & 1)": 1,
        "isnan(pop_variance(x))": 1,
        "0 / 0 < 1": 0,
        "0 / 0 ? 1 : 2": 1,
        "round(haversine(0, 0, 180, 0))": 20015,
    }.items(),
)
def test_precedence_literals_and_edges(text, expected):
    assert value_of(text) == expected


def test_scalars_are_repeated_and_vectors_padded_cell_by_cell():
    columns = {"x": [[1, 2, 3], [5], [1, 2], [7]], "y": [[10, 20], [1, 2], [3], [1]]}
    assert evaluate("x + y", fill=100, **columns) == [[11, 22, 103], [6, 7], [4, 5], [8]]
    assert evaluate("isnan(x + y)", **columns) == [[0, 0, 1], [0, 0], [0, 0], [0]]
    assert evaluate("dot(x, y)", fill=0, **columns) == [[50], [15], [9], [7]]
    assert evaluate("x - reduce_mean(x)", **columns) == [[-1, 0, 1], [0], [-0.5, 0.5], [0]]
    assert evaluate("x > 1 ? y : -1", fill=0, **columns) == [[-1, 20, 0], [1, 2], [-1, 3], [1]]


def test_spread_is_exact_for_constant_vectors_and_far_from_zero():
    assert evaluate("isnan(corr(x, y))", x=[[0.1] * 3], y=[[1, 2, 4]]) == [[1]]
    assert evaluate("pop_variance(x)", x=[[1e12 + 1, 1e12 + 2, 1e12 + 3]]) == [[1]]


def test_a_variable_may_have_the_name_of_a_function_or_be_in_any_script():
    assert evaluate("len(len) * 价格", len=[[5, 5]], 价格=[[4]]) == [[8]]


@pytest.mark.parametrize(
    ("text", "message"),
    {
        "1+sqr(price)": "'sqr' is not a function, at character 3: `1+>>>sqr(price)`. Did you mean 'sqrt'?",
        "2 * prise": "'prise' is not a variable, at character 5: `2 * >>>prise`. Did you mean 'price'?",
        "pi": "Did you mean '_pi'?",
        "item:price": "without its side",
        "log price": "Write log(...)",
        "mod(price)": "mod takes 2 arguments, not 1, at character 1",
        "abs(1, 2)": "abs takes 1 argument, not 2",
        "min()": "found ')', at character 5",
        "rnd(1)": "rnd takes no arguments",
        "": "found the end, at character 1",
        "price + ": "found the end, at character 8",
        "(price": "expected an operator or ')'",
        "price)": "expected an operator, but found ')', at character 6",
        "2price": "expected an operator, but found 'price'",
        "price ? 1": "expected ':'",
        "price ** 2": "Write x ^ y.",
        "price % 2": "Write mod(x, y).",
        "price = 2": "Write x == y.",
        "price.real": "found '.'",
        "1e999": "too large",
    }.items(),
)
def test_a_mistake_is_located_and_explained(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_formula(text, ["price"])


def test_chains_may_fill_the_whole_length():
    assert value_of("+".join("x" * (MAX_LENGTH // 2))) == 3 * MAX_LENGTH // 2
    assert value_of("-" * (MAX_LENGTH - 1) + "x") == -3
    assert value_of("0?1:" * 2000 + "x") == 3
    assert value_of(f"avg({','.join('x' * 4000)})") == 3
    with pytest.raises(ValueError, match="10,001 characters, and the limit is 10,000"):
        value_of("x" + "+x" * (MAX_LENGTH // 2))


@pytest.mark.parametrize(
    ("opening", "closing"), [("(", ")"), ("1^", ""), ("1?", ":0"), ("0||1&&1|1&1==1+0*abs(", ")")]
)
def test_nesting_is_limited(opening, closing):
    assert value_of(f"{opening * MAX_NESTING}1{closing * MAX_NESTING}") == 1
    with pytest.raises(ValueError, match="nested more than 50 deep"):
        value_of(f"{opening * (MAX_NESTING + 1)}1{closing * (MAX_NESTING + 1)}")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*OPERATORS, *"x1(),?:^ .é", "min(", "dot(", "rnd()"]), max_size=8))
def test_any_text_is_refused_with_a_place_or_gives_a_result_for_each_cell(tokens):
    try:
        outcome = len(evaluate("".join(tokens), x=[[1, 2], [0]]))
    except ValueError as error:
        outcome = str(error)
    assert outcome == 2 or "at character" in outcome
