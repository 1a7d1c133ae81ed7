"""The weights of the models with a tower for the user and one for the item."""

import logging

from rec import RecError
from rec_tzrec.weights.map import WeightMap

logger = logging.getLogger("rec.tzrec")


def _two_towers(weights: WeightMap) -> None:
    for name in ("user_tower", "item_tower"):
        _tower(weights, name, f"{name}.mlp", f"{name}.output")
    export_listed_items(weights)


def _mind(weights: WeightMap) -> None:
    _tower(weights, "item_tower", "item_tower.mlp", "item_tower.output")
    _tower(weights, "user_tower", "user_tower._concat_mlp", "user_tower.output")
    for ours, theirs in [("user_mlp", "user_tower.user_mlp"), ("history_mlp", "user_tower._hist_seq_mlp")]:
        if ours == "user_mlp" or weights.job.model.hist_seq_mlp:
            # A single layer may stand under the MLP's own name.
            _tower(weights, ours, theirs, theirs if weights.has(f"{theirs}.weight") else f"{theirs}_out")
    weights.copy("capsules.bilinear", "user_tower._capsule_layer.bilinear_matrix")
    weights.keep("capsules.first_logits")
    export_listed_items(weights)


def _tower(weights: WeightMap, ours: str, mlp: str, output: str) -> None:
    weights.mlp(f"{ours}.0", mlp)
    weights.module(f"{ours}.1", output)


def export_listed_items(weights: WeightMap) -> None:
    """A checkpoint holds no items, so its export has a catalogue only if the config's table is there."""
    task = weights.task
    try:
        task.exports_catalogue = bool(task.config.items and task.catalogue)
    except RecError as error:
        task.exports_catalogue = False
        advice = "The export has no items, and recommends only when it is given --items. %s: %s"
        logger.warning(advice, error.where, error.what)


MAPS = {"dssm": _two_towers, "dssm_v2": _two_towers, "dat": _two_towers, "mind": _mind}
