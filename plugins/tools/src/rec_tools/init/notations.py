"""Text that holds a list, or an amount as a spreadsheet shows it. One is easily taken for the other."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec_tools.init import cells
from rec_tools.init.profile import Column
from rec_tools.init.spelling import quoted

_MOST_CELLS = 20_000
_CONTROLS = [cells.LIST_SEPARATOR, "\x03", "\x02", "\x01"]
_LEAST_WORDS = 6
_BRACKETS = "[]"
"""The separator with which a feature reads `[18, 20]`."""
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{} '\x{{a0}}\x{{202f}}]\d{{3}})+"
_PLAIN = r"[-+]?\d*[.,]?\d+"
_WITH_GROUPS = _GROUPED.format(".,") + r"([.,]\d+)?"
_UNIT = r"\p{Zs}?(\p{Sc}|%|EUR|USD|GBP|CHF)\p{Zs}?"
_AMOUNT = rf"({_PLAIN}|{_WITH_GROUPS})"
_WITH_UNIT = rf"[-+(]?{_UNIT}{_AMOUNT}\)?|{_AMOUNT}{_UNIT}"


@dataclass(frozen=True)
class Lists:
    separator: str
    values: pa.Array
    lengths: cells.Codes

    @property
    def are_decimals(self) -> bool:
        return bool(
            cells.matches(self.values, cells.NUMBER).all() and (cells.as_numbers(self.values) % 1).any()
        )

    @property
    def are_vectors(self) -> bool:
        return self.are_decimals and self.lengths.min() == self.lengths.max()


def lists_in(column: Column) -> Lists | None:
    distinct = column.sample.drop_null()[:_MOST_CELLS].unique()
    if not len(distinct):
        return None
    if cells.is_list(column.type):
        return _split(distinct, cells.LIST_SEPARATOR)
    if cells.matches(distinct, r"(?s)^\[.*\]$").mean() > 0.9:
        return _in_brackets(distinct)
    for separator in [*_CONTROLS, "|", ";", "^", ",", " "]:
        share = np.asarray(pc.match_substring(distinct, separator)).mean()
        if share > (0 if separator in _CONTROLS else 0.1) and _are_lists(
            lists := _split(distinct, separator)
        ):
            return lists
    return None


def are_nested(column: Column) -> bool:
    """Whether its text spells lists of lists or of mappings."""
    return bool(cells.matches(column.sample[:_MOST_CELLS], r"^\[\s*[\[{(]").mean() > 0.1)


def _in_brackets(text: pa.Array) -> Lists | None:
    """Split text such as `[18, 20]`, closely enough to the feature's own way to count its values."""
    text = text.filter(~cells.matches(text, r"^\[\s*\]$"))
    inner = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$|np\.\w+\(|\)""", "")
    are_words = cells.matches(text, "['\"]").any()
    between = r"""['"],?\s*['"]""" if are_words else r"[,\s]+"
    lists = _split(pc.replace_substring_regex(inner, between, cells.LIST_SEPARATOR), cells.LIST_SEPARATOR)
    return replace(lists, separator=_BRACKETS) if len(text) else None


def _split(text: pa.Array, separator: str) -> Lists:
    lists = pc.split_pattern(text, separator)
    return Lists(separator, lists.flatten(), np.asarray(pc.list_value_length(lists), np.int64))


def _are_lists(lists: Lists) -> bool:
    """Punctuation also occurs in names and titles, but their parts seldom recur."""
    if lists.separator in _CONTROLS:
        return True
    are_codes = cells.matches(lists.values, r"^[\w.+-]*\d$").mean() > 0.95
    if lists.separator == " ":
        is_prose = lists.lengths.mean() >= _LEAST_WORDS and len(lists.lengths) >= 100
        return bool(are_codes or is_prose)
    recur = len(pc.ascii_trim_whitespace(lists.values).unique()) <= len(lists.values) / 2
    is_tight = lists.separator != "," and not cells.matches(lists.values, "^ ").any()
    return bool(are_codes or recur or is_tight)


def decimal_mark(text: pa.Array) -> str | None:
    """The decimal mark of a column of numbers, if a value such as `1.234,5` leaves no doubt of it."""
    filled = _filled(text)
    if _are(filled, _AMOUNT).all():
        for mark, other in (",.", ".,"):
            if _are(filled, rf"{_GROUPED.format(other)}[{mark}]\d+").any():
                return mark
    return None


def why_not_numbers(column: Column) -> str:
    """Why text with units or thousands separators is not read as numbers. Empty for any other column."""
    filled = _filled(column.sample)
    if column.word is None or cells.is_list(column.type) or not len(filled):
        return ""
    if _are(filled, f"{_AMOUNT}|{_WITH_UNIT}").all():
        if (found := _are(filled, _WITH_UNIT)).any():
            return f"not read as numbers, because of the unit in {quoted(filled[found.argmax()].as_py())}"
        # `123,456` may be a list of ids. A first group of one or two digits marks an amount.
        found = _are(filled, r"[-+]?\d\d?\D\d.*")
        if found.any() and _are(filled, rf"{_WITH_GROUPS}|[-+]?\d{{1,3}}").all():
            example = quoted(filled[found.argmax()].as_py())
            return f"not read as numbers such as {example}, unless the source's `decimal` is set"
    return ""


def _filled(text: pa.Array) -> pa.Array:
    return text.filter(pc.invert(pc.is_in(text, pa.array(cells.NULL_MARKS)))).drop_null()


def _are(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return cells.matches(text, f"^({pattern})$")
