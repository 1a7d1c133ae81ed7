"""The layers that any model may have before its own: vectors for numbers, and variational dropout."""

import re

import torch

from rec_tzrec.convert.groups import Groups
from rec_tzrec.weights.map import WeightMap

_DROPOUTS = "group_variational_dropouts"


def map_inputs(weights: WeightMap, groups: Groups) -> None:
    _number_vectors(weights, groups)
    _dropouts(weights, groups)


def _number_vectors(weights: WeightMap, groups: Groups) -> None:
    specs, keys = weights.task.layout.number_vectors, weights.names()
    for spec, module in zip(specs, weights.ours.number_vectors, strict=True):
        home, feature = groups.tables[spec.name].home, groups.original(spec.name)
        ours = f"number_vectors.{module}"
        first, second, vectors = (
            _key(keys, home, f"{x}_{feature}") for x in ("proj_w", "proj_m", "meta_emb")
        )
        if spec.number_vector[0].type == "linear":
            weights.copy(f"{ours}.weight", first, _as_linear)
        else:
            weights.copy(f"{ours}.hidden.weight", first, _as_linear)
            weights.copy(f"{ours}.logits.weight", second)
            weights.copy(f"{ours}.vectors.weight", vectors, _as_linear)
    # A feature that only an unused group has.
    used = {spec.name for spec in specs}
    for name in (x for x, spec in weights.task.layout.specs.items() if spec.number_vector and x not in used):
        for part in ("proj_w", "proj_m", "meta_emb"):
            weights.drop(_key(keys, "embedding_group", f"{part}_{name}"))


def _key(keys: list[str], home: str, name: str) -> str:
    """The middle of a key spells out the feature's data group and options, so only its ends are matched."""
    pattern = re.compile(rf"{re.escape(home)}\.emb_impls\.\w+\.dense_ec\..+\.{re.escape(name)}\.weight")
    return next(filter(pattern.fullmatch, keys), f"{home}.emb_impls.*.dense_ec.*.{name}.weight")


def _as_linear(weight: torch.Tensor) -> torch.Tensor:
    """Theirs is [inputs, outputs], or [outputs] for one input."""
    return torch.t(torch.atleast_2d(weight))


def _dropouts(weights: WeightMap, groups: Groups) -> None:
    for module, dropout in weights.ours.group_dropouts.items():
        name = groups.sources[dropout.group]
        tower = f"{dropout.group}_tower.{_DROPOUTS}.{name}"
        theirs = tower if weights.has(tower) else f"{_DROPOUTS}.{name}"
        weights.copy(f"group_dropouts.{module}.logits", f"{theirs}.feature_p")
        weights.drop(f"{theirs}.feature_dim_repeat")  # It holds the features' widths.
    if "variational_dropout" in weights.config:
        for name in groups.unused():
            weights.drop(f"{_DROPOUTS}.{name}")
