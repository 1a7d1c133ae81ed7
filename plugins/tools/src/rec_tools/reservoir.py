"""A uniform sample of rows, drawn in one pass and in bounded memory."""

import sys

import numpy as np
import pyarrow as pa


class Reservoir:
    """Each row draws a random number and those with the lowest are kept, whatever the order of the source."""

    def __init__(
        self, schema: pa.Schema, random: np.random.Generator, most_rows: int, most_bytes: int = sys.maxsize
    ) -> None:
        self._random, self._most_rows, self._most_bytes = random, most_rows, most_bytes
        self._rows = schema.empty_table()
        self._draws = np.empty(0)
        self._threshold = 1.0

    def add(self, rows: pa.Table) -> None:
        draws = self._random.random(len(rows))
        kept = draws < self._threshold
        self._rows = pa.concat_tables([self._rows, rows.filter(kept)])
        self._draws = np.concatenate([self._draws, draws[kept]])
        if len(self._rows) > 2 * self._most_rows or self._rows.nbytes > 2 * self._most_bytes:
            self._trim()

    def sample(self) -> pa.Table:
        """The rows that are kept, in random order."""
        self._trim()
        return self._rows.combine_chunks()

    def _trim(self) -> None:
        fitting = len(self._rows) * self._most_bytes // max(self._rows.nbytes, 1)
        size, order = max(1, min(self._most_rows, fitting)), np.argsort(self._draws)
        if size < len(order):
            self._threshold = self._draws[order[size]]
        self._rows, self._draws = self._rows.take(order[:size]), self._draws[order[:size]]
