"""The weights of DLRM-HSTU, Ultra-HSTU and `hstu_match`."""

import torch

from rec_tzrec.weights.map import WeightMap
from rec_tzrec.weights.matching import export_listed_items


def _ranker(weights: WeightMap) -> None:
    count = len(weights.ours.channels)
    for index in range(count):
        theirs = f"_hstu_transducer._transducers.{index}" if count > 1 else "_hstu_transducer"
        _transducer(weights.under(f"channels.{index}", theirs))
    weights.module("candidate", "_item_embedding_mlp")
    weights.mlp("tower", "_multitask_module.tower_mlp")
    weights.module("output", "_multitask_module.linear")


def _match(weights: WeightMap) -> None:
    _transducer(weights.under("transducer", "user_tower._hstu_encoder"))
    weights.module("user_output", "user_tower.output")
    weights.mlp("item_tower", "item_tower.mlp")
    weights.module("item_output", "item_tower.output")
    export_listed_items(weights)


def _transducer(weights: WeightMap) -> None:
    _tokens(weights.under("", "_input_preprocessor"))
    for ours, theirs in [("positions", "position"), ("ages", "timestamp")]:
        if getattr(weights.ours, ours) is not None:
            weights.copy(ours, f"_positional_encoder._{theirs}_embeddings_weight")
    for index in range(len(weights.ours.layers)):
        layer = weights.under(f"layers.{index}", f"_stu_module._stu_layers.{index}")
        layer.copy("projection.weight", "_uvqk_weight", torch.t)
        layer.copy("projection.bias", "_uvqk_beta")
        layer.copy("output.weight", "_output_weight", torch.t)
        for name in ("input_norm.weight", "input_norm.bias", "output_norm.weight", "output_norm.bias"):
            layer.copy(name, f"_{name.replace('.', '_')}")
    output = weights.under("", "_output_postprocessor")
    output.module("output_norm", "_layer_norm")
    output.module("time_mixer", "_time_feature_combiner")
    # These repeat the config.
    output.drop("_period_units")
    output.drop("_units_per_period")


def _tokens(weights: WeightMap) -> None:
    if weights.ours.context:
        weights.copy("context.weight", "_batched_contextual_linear_weights")
        weights.copy("context.bias", "_batched_contextual_linear_bias", lambda bias: bias.flatten(1))
    if isinstance(weights.ours.content, torch.nn.Linear):
        weights.module("content", "_input_projection")
    else:
        _projection(weights.under("content.projection", "_content_embedding_mlp"))
        content = weights.under("content", "_content_encoder")
        content.mlp("history_mlp", "uih_mlp")
        content.mlp("candidate_mlp", "target_mlp")
        if content.ours.padding is not None:
            content.copy("padding", "_target_enrich_dummy_embeddings", torch.flatten)
    if weights.ours.actions:
        _projection(weights.under("actions.projection", "_action_embedding_mlp"))
        actions = weights.under("actions", "_action_encoder")
        actions.copy("vectors", "_action_embedding_table")
        actions.drop("_combined_action_weights")
        if actions.ours.unknown is None:  # No token that is read sees it.
            actions.drop("_target_action_embedding_table")
        else:
            actions.copy("unknown", "_target_action_embedding_table", torch.flatten)


def _projection(weights: WeightMap) -> None:
    if hasattr(weights.ours, "block"):
        weights.module("block", "_mlp")
        return
    weights.module("summary", "_dense_features_compress")
    weights.module("matrix", "_attn_raw_weights.0")
    weights.module("matrix_norm", "_attn_weights_norm")
    weights.module("bias", "_res_weights")


MAPS = {"dlrm_hstu": _ranker, "ultra_hstu": _ranker, "hstu_match": _match}
