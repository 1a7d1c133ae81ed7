"""The value that two keys have in a map of maps."""

from typing import Self

import numpy as np
from pydantic import model_validator

from rec.columns.limits import most_values
from rec.columns.ragged import Ragged, sum_runs
from rec.columns.text import Text
from rec.columns.values import Values, show
from rec.errors import RecError
from rec.features.config import Expression, Input
from rec.features.operators.hits import HitOptions, HitsFeature, split_values
from rec.features.operators.keys import find_keys, for_joined_text, is_first, labelled
from rec.features.operators.pairs import entries_of, values_of

_WILDCARD = "ALL"


class MatchConfig(HitOptions):
    """The options of a `match` feature."""

    spare_vocab_rows = 1  # So that the table has the shape of TorchEasyRec's.

    nested_map: Expression = "nested_map"
    """The input that holds the maps: `p1^s1:v,s2:v|p2^s3:v`, or a map column of `s1:v,s2:v` text."""
    pkey: Expression = "pkey"
    """The input that holds the outer key, or `ALL` to match every outer key."""
    skey: Expression = "skey"
    """The input that holds the inner key, or `ALL` to match every inner key."""
    show_pkey: bool = False
    """Include the outer key in the text of each match, after the feature's name."""
    show_skey: bool = False
    """Include the inner key in the text of each match, before the value."""

    @model_validator(mode="after")
    def _check_shown_keys(self) -> Self:
        self._check_gives_text("show_pkey")
        self._check_gives_text("show_skey")
        return self


class MatchFeature(HitsFeature):
    """Looks up an outer and an inner key in a two-level map. Either key may be a wildcard."""

    Config = MatchConfig
    config: MatchConfig
    map_inputs = (0,)

    def __init__(self, config: MatchConfig) -> None:
        super().__init__(config)
        self.bucketizer = for_joined_text(self.bucketizer, self.conventions)

    @property
    def inputs(self) -> list[Input]:
        keys = [key for key in (self.config.pkey, self.config.skey) if key != _WILDCARD]
        return [Input.parse(expression) for expression in (self.config.nested_map, *keys)]

    def separator_of(self, index: int) -> str | None:
        return "|" if index == 0 else self.separator

    @property
    def gives_numbers(self) -> bool:
        return not self.config.gives_names

    @property
    def keeps_every_hit(self) -> bool:
        return True

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        config, conventions = self.config, self.conventions
        # Entries are tested against the keys, so the work does not grow with outer times inner keys.
        outer = entries_of(inputs[0], "^")
        if config.pkey != _WILDCARD:
            outer = outer.keep(find_keys(outer, inputs[1], conventions) >= 0)
        outer = outer.keep(is_first(outer, conventions))
        inner = _inner_maps(values_of(outer))
        if config.skey != _WILDCARD:
            by_cell = Ragged(inner.values, sum_runs(inner.lengths, outer.lengths))
            inner = inner.keep(find_keys(by_cell, inputs[-1], conventions) >= 0)
        inner = inner.keep(is_first(inner, conventions))

        values = self._labels(outer, inner) if config.gives_text else values_of(inner)
        hits = Ragged(values, sum_runs(inner.lengths, outer.lengths))
        if self.gives_numbers and self.value_dim > 1:
            return split_values(hits, config.separator, keep_places=True)
        return self._fitted(hits)

    def _labels(self, outer: Ragged[Values], inner: Ragged[Values]) -> Text:
        parts: list[str | Values] = [self.config.short_name]
        if self.config.show_pkey:
            parts.append(outer.values[np.repeat(np.arange(len(inner)), inner.lengths)])
        if self.config.show_skey:
            parts.append(inner.values)
        return labelled(*parts, values_of(inner), conventions=self.conventions)


def _inner_maps(texts: Values) -> Ragged[Values]:
    """A cell for each text of the form `s1:v,s2:v`."""
    if isinstance(texts, Text):
        return entries_of(Ragged(*texts.split(",", most=most_values(len(texts)))))
    if len(texts):
        raise RecError(f"{show(texts, 0)} is not an inner map", remedy="Give text such as 's1:1,s2:2'.")
    return entries_of(Ragged(texts, np.empty(0, np.int32)))
