"""The weights of the models with one task."""

from itertools import accumulate, combinations

import torch

from rec_tzrec.weights.map import WeightMap


def mask_blocks(weights: WeightMap) -> None:
    """The map's scope is MaskNet's blocks, with the norm before them and the MLP after them."""
    weights.module("norm", "ln_emb")
    for index in range(len(weights.ours.blocks)):
        block = weights.under(f"blocks.{index}", f"mask_blocks.{index}")
        block.module("mask", "mask_generator")
        block.module("hidden", "ffn")
    weights.mlp("top", "top_mlp")


def _mask_net(weights: WeightMap) -> None:
    mask_blocks(weights.under("masked", "mask_net_layer"))
    weights.module("output", "output_linear")


def _dcn(weights: WeightMap) -> None:
    weights.module("cross.weights", "cross.w")
    biases = [f"cross.b.{index}" for index in range(len(weights.ours.cross.weights))]
    weights.copy("cross.biases", biases, lambda *each: torch.stack(each))
    weights.mlp("deep", "deep")
    # These have two names in TorchEasyRec's cross networks.
    weights.mlp("final", "final" if weights.has("final") else "final_dnn")
    weights.module("output", "output_mlp" if weights.has("output_mlp") else "output_linear")


def _dcn_v2(weights: WeightMap) -> None:
    weights.mlp("backbone", "backbone")
    for index in range(len(weights.ours.cross.layers)):
        weights.module(f"cross.layers.{index}.0", f"cross.u_kernels.{index}")
        weights.module(f"cross.layers.{index}.1", f"cross.v_kernels.{index}")
    weights.mlp("deep", "final" if weights.ours.stacked else "deep")
    weights.mlp("final", "final")
    weights.module("output", "output_mlp")


def _xdeepfm(weights: WeightMap) -> None:
    for index in range(len(weights.ours.cin)):
        layer = weights.under(f"cin.{index}", f"cin.cin_layers.{index}")
        layer.copy("weight", "weight", lambda kernel: kernel.flatten(1))
        layer.copy("bias", "bias")
    weights.mlp("deep", "deep")
    weights.mlp("final", "final")
    weights.module("output", "output_mlp")


def _dlrm(weights: WeightMap) -> None:
    _top(weights)
    if (dense := weights.ours.dense) is None:
        return
    weights.mlp("dense.mlp", "dense_mlp")
    # The dense field is their first and our last, both in the pairs and among the fields that are kept.
    fields = len(weights.job.feature_groups["sparse"]) + 1
    their_pairs = {pair: column for column, pair in enumerate(combinations(range(fields), 2))}
    dots = [their_pairs[min(pair), max(pair)] for pair in combinations([*range(1, fields), 0], 2)]
    kept = range(len(dots), len(dots) + (fields - weights.ours.first_kept) * dense.mlp.width)
    _reorder_inputs(weights, [*dots, *kept[dense.mlp.width :], *kept[: dense.mlp.width]])


def _wukong(weights: WeightMap) -> None:
    weights.mlp("dense.mlp", "dense_mlp")
    for index in range(len(weights.ours.layers)):
        layer = weights.under(f"layers.{index}", f"_wukong_layers.{index}")
        layer.copy("mixtures.weight", "fmb.weight", torch.t)
        layer.module("fm.0", "fmb.norm")
        layer.mlp("fm.1", "fmb.mlp")
        layer.module("fm.2", "fmb.feature_out_liner")
        layer.copy("linear.weight", "lcb.weight", torch.t)
        if layer.ours.residual.state_dict():
            layer.copy("residual.weight", "residual_projection.weight", torch.t)
        layer.module("norm", "norm")
    _top(weights)


def _multi_tower(weights: WeightMap) -> None:
    model = weights.ours
    if model.config.type == "din":
        _top(weights, "deep")
        return
    _top(weights)
    for index, name in enumerate(model.names):
        weights.mlp(f"towers.{index}", f"towers.{name}")
    # They join the towers in the config's order and we by name. Encoded histories follow in both.
    widths = {name: tower.width for name, tower in zip(model.names, model.towers, strict=True)}
    order = list(model.config.towers)
    starts = dict(zip(order, accumulate((widths[name] for name in order), initial=0), strict=False))
    _reorder_inputs(weights, [starts[name] + unit for name in model.names for unit in range(widths[name])])


def _top(weights: WeightMap, ours: str = "top") -> None:
    weights.mlp(ours, "final_mlp")
    weights.module("output", "output_mlp")


def _reorder_inputs(weights: WeightMap, columns: list[int]) -> None:
    """`columns` says which of their inputs each of the top's first inputs is. The others stay in place."""
    has_layers = len(weights.ours.top) > 0
    first = weights.under(
        *(("top.0.0", "final_mlp.mlp.0.perceptron.0") if has_layers else ("output", "output_mlp"))
    )
    order = [*columns, *range(len(columns), first.ours.in_features)]
    # A matrix of another shape is left as it is, for the check of shapes to name it.
    first.copy(
        "weight", "weight", lambda saved: saved[:, order] if saved.shape[1:] == (len(order),) else saved
    )


MAPS = {
    "dcn_v1": _dcn,
    "dcn_v2": _dcn_v2,
    "dlrm": _dlrm,
    "mask_net": _mask_net,
    "multi_tower": _multi_tower,
    "multi_tower_din": _multi_tower,
    "wukong": _wukong,
    "xdeepfm": _xdeepfm,
}
