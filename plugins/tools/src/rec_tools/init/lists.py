"""Cells that hold several values."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_tools.init import cells
from rec_tools.init.profile import Column

_MOST_CELLS = 20_000
_CONTROLS = [cells.LIST_SEPARATOR, "\x03", "\x02", "\x01"]
_LEAST_WORDS = 6
_BRACKETS = "[]"
"""The separator with which a feature reads `[18, 20]`."""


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
    """Near enough to how the feature will cut them to count their values."""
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
