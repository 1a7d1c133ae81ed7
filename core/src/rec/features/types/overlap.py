"""How well two lists of terms match."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from rec.columns.ragged import Ragged, ones
from rec.columns.values import Numbers, Values
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.config import Expression, Input
from rec.features.operators.terms import Matches
from rec.features.options import NumberOptions

Method = Literal[
    "query_common_ratio",
    "title_common_ratio",
    "is_equal",
    "is_contain",
    "index_of",
    "proximity_min_cover",
    "proximity_min_dist",
    "proximity_max_dist",
    "proximity_avg_dist",
]


class OverlapConfig(NumberOptions):
    """The options of an `overlap` feature."""

    query: Expression | None = None
    """The input that holds the terms to look for."""
    title: Expression | None = None
    """The input that holds the terms to search in."""
    method: Method | None = None
    """What to measure."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        # A feature that is read already encoded needs none of the three.
        given = {"query": self.query, "title": self.title, "method": self.method}
        if any(given.values()) and (missing := [option for option, value in given.items() if not value]):
            raise ValueError(f"an overlap feature needs {' and '.join(missing)}")
        if self.value_dim not in (None, 1):
            raise ValueError("an overlap is one number, so value_dim can only be 1")
        return self


class OverlapFeature(BaseFeature):
    """Measures how the terms of a query overlap with those of a title. It is missing if either is empty."""

    Config = OverlapConfig
    config: OverlapConfig

    def __init__(self, config: OverlapConfig) -> None:
        super().__init__(config)
        if self.conventions == "pyfg" and config.default_value != "0":
            raise RecError("default_value has no effect: under pyfg's conventions an empty input gives 0")

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(source) for source in (self.config.query, self.config.title) if source]

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        query, title = inputs
        assert self.config.method
        scores = _measure(self.config.method, Matches(query, title, self.conventions))
        both = (query.lengths > 0) & (title.lengths > 0)
        cells = Ragged(np.where(both, scores, 0).astype(np.float64), ones(len(query)))
        return cells if self.conventions == "pyfg" else cells.keep(both)


def _measure(method: Method, matches: Matches) -> Numbers:
    query_sizes, title_sizes = matches.query.lengths, matches.title.lengths
    match method:
        case "query_common_ratio":
            return _ratio(matches.shared_in_query(), query_sizes)
        case "title_common_ratio":
            return _ratio(matches.shared_in_title(), title_sizes)
        case "is_equal":
            return np.where(query_sizes == title_sizes, matches.starts() == 0, False)
        case "is_contain":
            return matches.starts() >= 0
        case "index_of":
            return matches.starts()
        case "proximity_min_cover":
            return matches.covers()
    gaps = matches.gaps()
    distances = {
        "proximity_min_dist": gaps.least,
        "proximity_max_dist": gaps.greatest,
        "proximity_avg_dist": _ratio(gaps.total, gaps.pairs),
    }
    return np.where(gaps.pairs > 0, distances[method], title_sizes + 1)


def _ratio(totals: Numbers, counts: Numbers) -> Numbers:
    ratios: Numbers = totals / np.maximum(counts, 1)
    return ratios
