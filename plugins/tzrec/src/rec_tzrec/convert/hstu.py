"""DLRM-HSTU, Ultra-HSTU and `hstu_match`."""

import re

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.features import INPUT_KEYS
from rec_tzrec.convert.layers import mlp
from rec_tzrec.convert.matching import matching_parts, similarity_of
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.objectives import objective
from rec_tzrec.convert.samplers import SAMPLERS

RANKERS = ("dlrm_hstu", "ultra_hstu")

_INTERLEAVING = "contextual_interleave_preprocessor"
_TIMED_OUTPUT = "timestamp_layernorm_postprocessor"
_OUTPUT_NORMS = {"l2norm_postprocessor": "l2", "layernorm_postprocessor": "layer", _TIMED_OUTPUT: "layer"}
_CONTENTS = ("slice_content_encoder", "pad_content_encoder", "mlp_content_encoder")
_FULL_TURN = 6.28
"""TorchEasyRec takes pi to be 3.14."""


def ranking_model(key: str, draft: Draft) -> Options:
    block = draft.model_config.block(key)
    row = _row(block, draft)
    candidates = _sequences("candidate", draft)
    parts = block.blocks("hstu") if key == "ultra_hstu" else [block.block("hstu")]
    if not any(parts):
        raise block.error("hstu", "this key is missing", "Add it.")
    channels = [_transducer(each, block, row, draft, has_candidates=True) for each in parts]
    is_timed = any("times" in each for each in channels)
    request_time = _number("candidate_timestamp", draft, is_needed=is_timed)
    _keep_all_items([*candidates, *filter(None, [request_time])], block, draft)
    if not block.get("enable_global_average_loss", True):
        reason = "on several ranks, the loss is still the mean over the candidates of them all"
        block.note(Kind.LEARNING, "enable_global_average_loss", reason)
    tower = block.block("fusion_mtl_tower")
    return present(
        {
            "type": key,
            **row,
            "candidates": candidates,
            "request_time": request_time,
            **({"channels": channels} if key == "ultra_hstu" else channels[0]),
            "candidate_units": block.get("item_embedding_hidden_dim", 512),
            "tower": mlp(tower.block("mlp")),
            "tasks": _tasks(tower, draft),
        }
    )


def matching_job(key: str, draft: Draft) -> Options:
    block = draft.model_config.block(key)
    user, item = block.block("user_tower"), block.block("item_tower")
    row = _row(block, draft)
    options = _transducer(user.block("hstu"), user, row, draft, has_candidates=False)
    if user.get("input", "uih") != (name := user.block("hstu").get("name", "") or "uih"):
        raise user.error("input", f"the layers read the group {name!r}", "Name that group here.")
    has_ages = "query_time" in draft.groups and bool(options.get("ages"))
    request_time = _number("query_time", draft, is_needed=has_ages)
    draft.groups.chosen["item"] = _sequences(item.require("input", str), draft)
    if not draft.data_config.which(SAMPLERS):
        raise draft.data_config.error("negative_sampler", "hstu_match needs a sampler", "Add one.")
    prefix, delimiter = _as_single_items(draft.groups.chosen["item"], draft)
    model = {
        "type": key,
        **row,
        **present({"request_time": request_time}),
        **options,
        "item_tower": mlp(item.block("mlp")),
        "output_dim": block.get("output_dim", 0) or None,
        **similarity_of(block, "INNER_PRODUCT"),
    }
    parts = matching_parts(block, draft)
    retrieval = parts["retrieval"]
    # A sampler names its columns without the prefix that they have in the rows.
    retrieval["item_id_field"] = prefix + retrieval["item_id_field"].removeprefix(prefix)
    retrieval["attr_fields"] = [prefix + name.removeprefix(prefix) for name in retrieval["attr_fields"]]
    retrieval |= {"several_items": True, "item_id_delim": delimiter}
    return {"model": model, **parts}


def _row(block: Block, draft: Draft) -> Options:
    is_joined = block.get("concat_contextual_features", False)
    if has_context := "contextual" in draft.groups:
        draft.groups.take("contextual", "context")
        # Of a group of sequences, only the other features are the context.
        chosen = draft.groups.chosen
        chosen["context"] = [name for name in chosen["context"] if name not in draft.features.sequences]
    return {
        "order": "oldest_first" if block.get("sequence_timestamp_is_ascending", True) else "newest_first",
        "context": "none" if not has_context else "joined" if is_joined else "separate",
    }


def _tasks(tower: Block, draft: Draft) -> list[Options]:
    tasks = []
    for block in tower.blocks("task_configs"):
        name = block.require("task_name", str)
        task = {
            "name": name,
            "label": unless(block.require("label_name", str), name),
            "bitmask": block.find("task_bitmask", int),
            **objective(block, draft.features),
            "weight": unless(block.get("weight", 1.0), 1.0),
        }
        tasks.append(present(task))
    if not tasks:
        raise tower.error("task_configs", "the model has no task", "Add one.")
    for option in ("num_class", "losses", "metrics", "train_metrics"):
        draft.model_config.leave(Kind.RUNTIME, option, "each task has its own")
    labels = [task.get("label", task["name"]) for task in tasks]
    draft.data["label_fields"] = list(dict.fromkeys([*draft.data["label_fields"], *labels]))
    if draft.data.pop("sample_weight_fields", None):
        draft.data_config.note(Kind.RUNTIME, "sample_weight_fields", "TorchEasyRec too weighs no candidate")
    return tasks


def _transducer(block: Block, parent: Block, row: Options, draft: Draft, *, has_candidates: bool) -> Options:
    """The options for one `hstu` block. `parent` has its `max_seq_len`."""
    group = block.get("name", "") or "uih"
    holder = block.block("input_preprocessor")
    kind = _one_of(
        holder, ("contextual_preprocessor", _INTERLEAVING) if has_candidates else ("uih_preprocessor",)
    )
    tokens = holder.block(kind)
    options = {"history": _sequences(group, draft), **_actions(tokens, group, draft)}
    if has_candidates:
        options |= {"content": _content(tokens), "projection": _projection(tokens.block("content_mlp"))}
    if kind == _INTERLEAVING and tokens.get("enable_interleaving", True):
        options["interleave"] = True
    options |= _positions(block.block("positional_encoder")) | _output(block.block("output_postprocessor"))
    is_timed = bool(options["ages"]) or "periods" in options
    options |= present({"times": _number(f"{group}_timestamp", draft, is_needed=is_timed)})
    if not is_timed:
        del options["ages"]
    options |= _layers(block, parent.require("max_seq_len", int))
    return options | _context_in_attention(block.block("stu"), row, draft)


def _layers(block: Block, max_length: int) -> Options:
    stu = block.block("stu")
    for key in ("recompute_normed_x", "recompute_uvqk", "recompute_y", "sort_by_length"):
        stu.leave(Kind.RUNTIME, key, "it concerns only speed")
    sparse = {"recent": stu.get("sla_k1", 0), "first": stu.get("sla_k2", 0)}
    if is_sparse := any(sparse.values()):
        stu.leave(Kind.RUNTIME, "max_attn_len", "sla_k1 and sla_k2 decide what a token sees")
    truncation = {
        "after_layers": block.get("attn_truncation_split_layer", 0),
        "keep": block.get("attn_truncation_tail_len", 0),
    }
    divisor = stu.get("scaling_seqlen", -1)
    options = {
        "dim": stu.require("embedding_dim", int),
        "num_layers": block.get("attn_num_layers", 3),
        "num_heads": stu.require("num_heads", int),
        "value_dim": stu.require("hidden_dim", int),
        "attention_dim": stu.require("attention_dim", int),
        "attention_scale": stu.find("attn_alpha", float) or None,
        "attention_divisor": divisor if divisor >= 0 else max_length,
        "norm_by_head": stu.get("use_group_norm", False) or None,
        "input_dropout": block.get("input_dropout_ratio", 0.2),
        "dropout": stu.get("output_dropout_ratio", 0.3),
        "window": None if is_sparse else stu.find("max_attn_len", int) or None,
        "sparse_attention": sparse if is_sparse else None,
        "truncation": truncation if any(truncation.values()) else None,
    }
    return present(options)


def _context_in_attention(stu: Block, row: Options, draft: Draft) -> Options:
    length, groups = stu.get("contextual_seq_len", -1), draft.groups
    count = int(row["context"] == "joined")
    if row["context"] == "separate":
        count = len(groups.chosen["context"]) + len(groups.sequences)
    if length > 0 and length != count:
        stu.note(Kind.MODEL, "contextual_seq_len", f"attention takes the context to be its {count} tokens")
    return {"context_as_history": True} if count and not length else {}


def _actions(tokens: Block, group: str, draft: Draft) -> Options:
    block = tokens.block("action_encoder").block("simple_action_encoder")
    thresholds = block.all("watchtime_to_action_thresholds", int)
    feature = _number(f"{group}_action", draft, is_needed=bool(block))
    watched = _number(f"{group}_watchtime", draft, is_needed=bool(thresholds))
    if not block:
        tokens.leave(Kind.RUNTIME, "action_mlp", "there is no action_encoder")
        return {}
    masks = block.all("watchtime_to_action_weights", int)
    actions = {
        "feature": feature,
        "masks": block.all("action_weights", int),
        "watch_time": {"feature": watched, "thresholds": thresholds, "masks": masks} if watched else None,
        "dim": block.require("action_embedding_dim", int),
        "init_std": block.find("embedding_init_std", float),
        "projection": _projection(tokens.block("action_mlp")),
    }
    return {"actions": present(actions)}


def _content(tokens: Block) -> object:
    holder = tokens.block("content_encoder")
    block = holder.block(kind := _one_of(holder, _CONTENTS))
    if kind == "mlp_content_encoder":
        return {"history": mlp(block.block("uih_mlp")), "candidates": mlp(block.block("target_mlp"))}
    return "pad" if kind == "pad_content_encoder" else "cut"


def _projection(holder: Block) -> Options:
    block = holder.block(kind := _one_of(holder, ("simple_mlp", "parameterized_mlp")))
    options: Options = {"units": block.require("hidden_dim", int)}
    if kind == "parameterized_mlp":
        options |= {"from_context": True, "context_dropout": block.get("contextual_dropout_ratio", 0.3)}
    return options


def _positions(block: Block) -> Options:
    positions = block.require("num_position_buckets", int) if block else None
    if not block.get("use_time_encoding", False):
        for key in ("num_time_buckets", "time_bucket_fn", "time_bucket_increments"):
            block.leave(Kind.RUNTIME, key, "use_time_encoding is off")
        return {"positions": positions, "ages": None}
    ages = {
        "buckets": block.require("num_time_buckets", int),
        "unit": block.get("time_bucket_increments", 60.0),
        "function": block.choice("time_bucket_fn", {"sqrt": "sqrt", "log": "log"}, "sqrt"),
    }
    return {"positions": positions, "ages": ages}


def _output(holder: Block) -> Options:
    block = holder.block(kind := _one_of(holder, tuple(_OUTPUT_NORMS)))
    options: Options = {"output_norm": _OUTPUT_NORMS[kind]}
    if kind == _TIMED_OUTPUT:
        lengths, counts = (block.all(f"time_duration_{x}", int) for x in ("period_units", "units_per_period"))
        if len(lengths) != len(counts):
            what = f"it has {len(counts)} values for {len(lengths)} time_duration_period_units"
            raise block.error("time_duration_units_per_period", what, "Give one for each.")
        periods = [{"unit": unit, "units": units} for unit, units in zip(lengths, counts, strict=True)]
        options |= {"periods": periods, "full_turn": _FULL_TURN}
    return options


def _one_of(holder: Block, keys: tuple[str, ...]) -> str:
    if not (key := holder.which(keys)):
        raise holder.error(keys[0], "this key is missing", f"Add one of: {', '.join(keys)}.")
    return key


def _sequences(group: str, draft: Draft) -> list[str]:
    """The layers read only the sequences of a group."""
    return [name for name in draft.groups.members(group) if name in draft.features.sequences]


def _number(group: str, draft: Draft, *, is_needed: bool) -> str | None:
    """The one feature of a group. A config lists such a group even where it has no effect."""
    names = draft.groups.members(group) if is_needed or group in draft.groups else []
    if is_needed and len(names) != 1:
        what = f"the group {group!r} has {len(names)} features"
        raise draft.model_config.error("feature_groups", what, "Give it one raw feature.")
    return names[0] if is_needed else None


def _holder(name: str, draft: Draft) -> Options:
    """The options that have a sequence's length and delimiter: its own, or those of its group."""
    feature = draft.features.outputs[name]
    groups = (x for x in draft.features.entries if any(each is feature for each in x.get("features", ())))
    return next(groups, feature)


def _keep_all_items(names: list[str], block: Block, draft: Draft) -> None:
    for holder in (_holder(name, draft) for name in names if name in draft.features.sequences):
        holder.setdefault("sequence_delim", ";")
        if (length := holder.pop("sequence_length", None)) and not draft.features.is_encoded:
            reason = f"every candidate of a row is scored, where TorchEasyRec keeps the first {length}"
            block.note(Kind.CHECK, "hstu", reason)


def _as_single_items(names: list[str], draft: Draft) -> tuple[str, str]:
    """Make these sequences features of one item. Gives the prefix of their columns, and their delimiter."""
    features, prefix, delimiter = draft.features, "", ";"
    for name in (name for name in names if name in features.outputs):
        feature, holder = features.outputs[name], _holder(name, draft)
        delimiter = holder.get("sequence_delim", ";")
        if holder is not feature:
            prefix = f"{holder['name']}__"
            holder["features"].remove(feature)
            features.entries.append(feature)
            if not holder["features"]:
                features.entries.remove(holder)
            for key in feature.keys() & INPUT_KEYS:
                feature[key] = _with_prefix(feature[key], prefix)
        for key in ("sequence_length", "sequence_delim", "sequence_fields"):
            feature.pop(key, None)
        feature["name"] = name
        feature.setdefault("value_dim", 1)
        if not features.is_encoded:
            feature["default_value"] = feature.get("default_value") or "0"
        features.sequences.remove(name)
    return prefix, delimiter


def _with_prefix(inputs: str | list[str], prefix: str) -> object:
    if isinstance(inputs, list):
        return [_with_prefix(each, prefix) for each in inputs]
    return re.sub(r"^item:", lambda side: side[0] + prefix, inputs)
