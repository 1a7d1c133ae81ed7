"""The Tree-based Deep Model, with its sampler and its tree."""

import os
from dataclasses import replace
from glob import glob
from pathlib import Path

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.encoders import encoder_of
from rec_tzrec.convert.layers import mlp
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.objectives import objective
from rec_tzrec.convert.samplers import table_of

_RECALL = 200
"""How many items TorchEasyRec retrieves by default. Its beam is twice as wide."""
_CHANCES = {name.upper(): name for name in ("uniform", "arithmetic", "reciprocal")}
_FILES = ("item_input_path", "predict_edge_input_path")


def tdm_job(key: str, draft: Draft) -> Options:
    """The job's `model`, `loss`, `metrics`, `retrieval` and `tree`."""
    config, sampler = draft.model_config, draft.data_config.block("tdm_sampler")
    model = _model(config.block(key), draft)
    without_metrics = replace(
        config, fields=[x for x in config.fields if x.key not in ("metrics", "train_metrics")]
    )
    config.leave(Kind.MEASURE, "metrics", f"evaluation searches the tree, and gives recall@{_RECALL}")
    if labels := draft.data["label_fields"]:
        draft.data_config.note(Kind.CHECK, "label_fields", f"only rows where {labels[0]!r} is above 0 count")
    item_id = sampler.require("item_id_field", str)
    sampler.leave(Kind.RUNTIME, "edge_input_path", "the ancestors follow from the edges to children")
    has_tree = all(_exists(sampler, each, draft) for each in _FILES)
    items, tree = _given_tree(sampler, draft) if has_tree else ({}, _new_tree(sampler, draft))
    if (share := sampler.get("remain_ratio", 1.0)) < 1:
        chances = sampler.choice("probability_type", _CHANCES, "UNIFORM")
        tree |= present({"level_share": share, "level_chances": unless(chances, "uniform")})
    else:
        sampler.leave(Kind.RUNTIME, "probability_type", "every level is learned")
    return {
        "model": model,
        "loss": objective(without_metrics, draft.features)["loss"],
        "metrics": [f"recall@{_RECALL}"],
        "retrieval": {"item_id_field": item_id, **items},
        "tree": tree | {"beam": 2 * _RECALL},
    }


def _model(block: Block, draft: Draft) -> Options:
    """The group of type SEQUENCE is attended to, and the others are side by side, in their order."""
    groups, config = draft.groups, draft.model_config
    kinds = {
        x.require("group_name", str): x.get("group_type", "DEEP") for x in config.blocks("feature_groups")
    }
    histories = [name for name, kind in kinds.items() if kind == "SEQUENCE"]
    if not histories:
        raise config.error("feature_groups", "tdm needs a group of the type SEQUENCE", "Add one.")
    encoder = encoder_of("window_attention", block.block("multiwindow_din"))
    groups.encode(groups.members(histories[-1]), encoder, {}, "multiwindow_din")
    deep = groups.chosen["deep"] = []
    for group in (name for name in kinds if name not in histories):
        for name in groups.members(group):
            deep.append(_copy(name, draft) if name in deep else name)
    return {"type": "tdm", **mlp(block.block("final"))}


def _copy(name: str, draft: Draft) -> str:
    """A group of rec takes a feature only once, so a second use is a copy with the same table."""
    copy = draft.features.add_copy(name, "copy")
    draft.groups.tables[copy] = draft.groups.tables[name]
    return copy


def _exists(sampler: Block, key: str, draft: Draft) -> bool:
    """A remote file is taken to exist. A local path may hold wildcards."""
    uris = draft.locations.several(sampler, key)
    paths = [draft.locations.folder.resolve() / Path(uri).expanduser() for uri in uris if "://" not in uri]
    return bool(uris) and all(glob(os.path.normpath(path)) or path.exists() for path in paths)  # noqa: PTH207


def _given_tree(sampler: Block, draft: Draft) -> tuple[Options, Options]:
    items = {
        "items": table_of(sampler, "item_input_path", draft),
        "attr_fields": ["tree_level", "tree_node", *sampler.all("attr_fields", str)],
        **sampler.given({"attr_delimiter": str}),
    }
    tree = {"edges": table_of(sampler, "predict_edge_input_path", draft)}
    return items, tree | present({"negatives": sampler.all("layer_num_sample", int)[1:] or None})


def _new_tree(sampler: Block, draft: Draft) -> Options:
    reason = "the sampler's tree files are not there, so rec builds a tree of the training rows' items"
    draft.model_config.note(Kind.LEARNING, "tdm", f"{reason}; imported weights then only score given pairs")
    counts = sampler.all("layer_num_sample", int)[1:]
    negatives = round(sum(counts) / len(counts)) if counts else 0
    if negatives:
        sampler.note(
            Kind.LEARNING, "layer_num_sample", f"each level of the new tree gets the mean, {negatives}"
        )
    for key in (*_FILES, "attr_fields", "attr_delimiter", "field_delimiter"):
        sampler.leave(Kind.RUNTIME, key, "the items' columns come from the training rows")
    return present({"branching": 2, "negatives": negatives or None})
