"""Models with a tower for the user and one for the item."""

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.layers import mlp, stack
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.objectives import distinct
from rec_tzrec.convert.samplers import retrieval_of

MODELS = ("dssm", "dssm_v2", "dat", "mind")

_SIMILARITIES = {"INNER_PRODUCT": "dot", "COSINE": "cosine"}
_CAPSULES = {
    "max_k": int,
    "num_iters": int,
    "routing_logits_scale": float,
    "routing_logits_stddev": float,
    "squash_pow": float,
    "const_caps_num": bool,
}


def matching_job(key: str, draft: Draft) -> Options:
    """The job's `model`, `retrieval` and `metrics`, for this key of `model_config`."""
    block = draft.model_config.block(key)
    towers = {side: block.block(f"{side}_tower") for side in ("user", "item")}
    for side, tower in towers.items():
        owner = "" if key == "dssm_v2" else f"{side}_tower"  # Only there do the towers share their tables.
        draft.groups.take(tower.require("input", str), side, owner=owner)
        if key == "dat":
            draft.groups.take(tower.require("augment_input", str), f"{side}_augment", owner=owner)

    width = block.get("output_dim", 0) or None
    if key == "mind":
        model = {
            "type": "tzrec_mind",
            **_interests(towers["user"], draft),
            **block.given({"simi_pow": float}),
        }
    else:
        model = {"type": "dat" if key == "dat" else "dssm", "user_tower": mlp(towers["user"].block("mlp"))}
    model |= {"item_tower": mlp(towers["item"].block("mlp")), "output_dim": width}
    if width and key != "mind":
        model["output_bias"] = True
    if key == "dat":
        model |= block.given({"amm_u_weight": float, "amm_i_weight": float})
        model["amm_reduction"] = "mean" if draft.data.get("sample_weight_fields") else "sum"
    model |= similarity_of(block, "COSINE" if key == "mind" else "INNER_PRODUCT")
    return {"model": model, **matching_parts(block, draft)}


def similarity_of(block: Block, default: str) -> Options:
    return {
        "similarity": block.choice("similarity", _SIMILARITIES, default),
        "temperature": block.get("temperature", 1.0),
    }


def matching_parts(block: Block, draft: Draft) -> Options:
    """The job's `retrieval` and `metrics`, for a model's block. Its groups have been taken."""
    config = draft.model_config
    config.leave(Kind.RUNTIME, "num_class", "a retrieval model has no classes")
    for holder in config.blocks("losses"):
        if (loss := holder.block("softmax_cross_entropy")).get("label_smoothing", 0.0):
            loss.note(Kind.LEARNING, "label_smoothing", "a retrieval model's labels are not smoothed")
    metrics = [
        {"type": "recall_at_k", "k": recall.get("top_k", 5)}
        for holder in config.blocks("metrics")
        if (recall := holder.block("recall_at_k"))
    ]
    if draft.data["label_fields"]:  # rec would skip the rows whose label is 0.
        draft.data["label_fields"] = []
        draft.data_config.note(Kind.RUNTIME, "label_fields", "every row is a positive, whatever its label")
    return present({"retrieval": retrieval_of(block, draft), "metrics": distinct(metrics) or None})


def _interests(tower: Block, draft: Draft) -> Options:
    names = draft.groups.members(tower.require("history_input", str), owner="user_tower")
    if tower.find("user_seq_combine", str) == "SUM":
        tower.note(Kind.RUNTIME, "user_seq_combine", "TorchEasyRec too joins the history's features")
    options = {
        "history": [name for name in names if name in draft.features.sequences],
        "hist_seq_mlp": _ended_mlp(tower.block("hist_seq_mlp"), bias=False),
        "capsules": _capsules(tower.block("capsule_config")),
        "user_mlp": _ended_mlp(tower.block("user_mlp"), bias=True),
        "concat_mlp": mlp(tower.block("concat_mlp")),
    }
    if not options["user_mlp"]:
        raise tower.error("user_mlp", "the user's features need an MLP", "Give it hidden_units.")
    return present(options)


def _capsules(block: Block) -> Options:
    options = {key: block.require(key, int) for key in ("max_seq_len", "high_dim")} | block.given(_CAPSULES)
    if block.choice("routing_init_method", {"normal": False, "zeros": True}, "normal"):
        options["routing_logits_stddev"] = 0
    elif options.get("routing_logits_stddev", 1):
        reason = "TorchEasyRec draws the first logits anew for every score, and rec only in training"
        block.note(Kind.CHECK, "routing_init_method", reason)
    return options


def _ended_mlp(block: Block, *, bias: bool) -> Options | None:
    """The last width is that of a plain linear layer, and the first share of dropout is that of all."""
    for key in ("use_ln", "bias"):
        block.leave(Kind.RUNTIME, key, "TorchEasyRec too ignores it in this MLP")
    options, has_norm = stack(block, ""), block.get("use_bn", False)
    if not options["hidden_units"]:
        return None
    *hidden, last = options["hidden_units"]
    if not hidden:
        return {"hidden_units": [], "output_dim": last}
    if isinstance(options.get("dropout"), list):
        options["dropout"] = options["dropout"][0]
    extra = {"norm": "batch" if has_norm else None, "bias": None if bias else False}
    return options | {"hidden_units": hidden, "output_dim": last} | present(extra)
