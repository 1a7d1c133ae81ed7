"""The dot product of two sparse vectors."""

from typing import Literal

import numpy as np

from rec.columns.ragged import Ragged
from rec.columns.text import Text
from rec.columns.values import Numbers, Values, as_numbers
from rec.features.base import BaseFeature
from rec.features.config import Character, Expression, Input
from rec.features.operators.keys import find_keys
from rec.features.operators.pairs import split_pairs, values_of
from rec.features.options import NumberOptions


class KvDotProductConfig(NumberOptions):
    """The options of a `kv_dot_product` feature."""

    query: Expression = "query"
    """The first input: a map column, or `key:weight` tokens. A key without a weight has the weight 1."""
    document: Expression = "document"
    """The other input, in any of the same forms."""
    kv_delimiter: Character = ":"
    """What separates a key from its weight."""
    value_dim: Literal[1] | None = None
    """Always 1."""

    @property
    def default(self) -> str:
        return self.default_value or "0"


class KvDotProductFeature(BaseFeature):
    """The dot product of two sparse vectors.

    For each key that both inputs have, it multiplies the two weights, and then it sums these products.
    """

    Config = KvDotProductConfig
    config: KvDotProductConfig

    @property
    def inputs(self) -> list[Input]:
        return [Input.parse(self.config.query), Input.parse(self.config.document)]

    def compute(self, *inputs: Ragged[Values]) -> Ragged[Values]:
        (query, query_weights), (document, document_weights) = map(self._weighted, inputs)
        # The weights of a repeated key add up on both sides, which keeps the product symmetric.
        totals = np.bincount(find_keys(document, document, self.conventions), document_weights)
        indices = find_keys(query, document, self.conventions)
        shared = indices >= 0
        cells = np.repeat(np.arange(len(query)), query.lengths)[shared]
        with np.errstate(all="ignore"):  # What is not finite is dealt with once it is encoded.
            products = query_weights[shared] * totals[indices[shared]]
        sums = np.bincount(cells, products, minlength=len(query)).astype(np.float64, copy=False)
        has_both = (query.lengths > 0) & (document.lengths > 0)
        return Ragged(sums[has_both], has_both.astype(np.int32))

    def _weighted(self, cells: Ragged[Values]) -> tuple[Ragged[Values], Numbers]:
        """Keys and their weights. A key that weighs NaN is missing."""
        pairs = split_pairs(cells, self.config.kv_delimiter)
        weights = values_of(pairs)
        if isinstance(weights, Text):
            written, weights = weights, np.ones(len(weights))
            filled = written.is_filled()
            weights[filled] = as_numbers(written.compress(filled))
        known = weights == weights
        return Ragged(pairs.values, pairs.lengths).keep(known), weights[known].astype(np.float64, copy=False)
