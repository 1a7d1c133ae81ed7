"""The values that some keys have in a map."""

from typing import Self

from pydantic import model_validator

from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.columns.values import Values
from rec.features.config import Character, Expression, Input
from rec.features.operators.hits import Combiner, HitOptions, HitsFeature, combine, split_values
from rec.features.operators.keys import find_keys, for_joined_text, labelled
from rec.features.operators.pairs import entries_of, values_of


class LookupConfig(HitOptions):
    """The options of a `lookup` feature."""

    map: Expression = "map"
    """The input that holds the map: a map column, or `key:value` tokens."""
    key: Expression = "key"
    """The input that holds the keys to look for."""
    combiner: Combiner = "sum"
    """How the numbers that are found are combined into one. `""` keeps them all. Ids and vectors are never
    combined."""
    need_key: bool = False
    """Prefix each value that is found with its key, as `<key>_<value>`."""
    value_separator: Character = ","
    """The separator between the parts of a value in the map, when `value_dim` is above 1."""

    @property
    def gives_vectors(self) -> bool:
        return (self.value_dim or 0) > 1

    @model_validator(mode="after")
    def _check_hits(self) -> Self:
        self._check_gives_text("need_key")
        if self.gives_vectors and self.need_key:
            raise ValueError("need_key does not go with a value_dim above 1")
        if self.gives_vectors and self.value_separator == ":":
            raise ValueError("value_separator cannot be ':', which ends a key")
        return self


class LookupFeature(HitsFeature):
    """Looks up one or more keys in a map.

    The values that it finds are combined into a number, or kept as ids or as a vector.
    """

    Config = LookupConfig
    config: LookupConfig
    map_inputs = (0,)

    def __init__(self, config: LookupConfig) -> None:
        super().__init__(config)
        if config.need_key:
            self.bucketizer = for_joined_text(self.bucketizer, self.conventions)

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(self.config.map), Input.parse(self.config.key)]

    @property
    def gives_numbers(self) -> bool:
        return not self.config.gives_names

    @property
    def keeps_every_hit(self) -> bool:
        return self.config.need_discrete or not self.config.combiner or not self.gives_numbers

    @property
    def keeps_missing(self) -> bool:
        """It overrides `default_cell` only to shape the job's default, and has none of its own."""
        return self.config.keeps_missing

    def default_cell(self) -> Values:
        config = self.config
        if not config.gives_vectors:
            return super().default_cell()
        parts = config.default.replace(config.separator, config.value_separator).split(config.value_separator)
        words = [word for word in parts if word]
        return Text.of(words * self.value_dim if len(words) == 1 else words)

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        config, entries, keys = self.config, entries_of(inputs[0]), inputs[1]
        indices = find_keys(keys, entries, self.conventions)
        found = keys.keep(indices >= 0)
        values = values_of(entries)[indices[indices >= 0]]
        if config.need_key:
            values = labelled(found.values, values, conventions=self.conventions)
        hits = Ragged(values, found.lengths)
        if config.gives_vectors:
            return split_values(hits.head(1), config.value_separator, keep_places=self.gives_numbers)
        return self._fitted(hits) if self.keeps_every_hit else combine(hits, config.combiner)
