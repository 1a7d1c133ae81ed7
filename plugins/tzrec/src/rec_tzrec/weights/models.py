"""The map of each model's weights."""

from collections.abc import Callable

from rec_tzrec.weights import hstu, matching, multi_task, ranking, sid, tdm, wide
from rec_tzrec.weights.map import WeightMap

MAPS: dict[str, Callable[[WeightMap], None]] = {
    **hstu.MAPS,
    **matching.MAPS,
    **multi_task.MAPS,
    **ranking.MAPS,
    **sid.MAPS,
    **tdm.MAPS,
    **wide.MAPS,
}
"""By the model's key in `model_config`."""
