"""The weights of the encoders of histories."""

from collections.abc import Callable

from rec_tzrec.weights.map import WeightMap

ENCODERS: dict[str, Callable[[WeightMap], None]] = {}
"""By the encoder's type in the job. Each is given the map of one encoder. One without weights needs none."""
