"""Models with a tower for the user and one for the item."""

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.layers import mlp, optional_mlp
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.objectives import distinct
from rec_tzrec.convert.samplers import retrieval_of

MODELS = ("dssm", "dssm_v2", "mind")

_SIMILARITIES = {"INNER_PRODUCT": "dot", "COSINE": "cosine"}
_CAPSULES = {
    "max_k": int,
    "max_seq_len": int,
    "high_dim": int,
    "num_iters": int,
    "routing_logits_scale": float,
    "routing_logits_stddev": float,
    "squash_pow": float,
    "const_caps_num": bool,
    "routing_init_method": str,
}


def matching_job(key: str, draft: Draft) -> Options:
    """The job's `model`, `retrieval` and `metrics`, for this key of `model_config`."""
    config, block = draft.model_config, draft.model_config.block(key)
    user, item = block.block("user_tower"), block.block("item_tower")
    if key == "mind":
        model = {"type": "mind", **_interests(user, draft), **block.given({"simi_pow": float})}
    else:
        draft.groups.take(user.require("input", str), "user")
        model = {"type": "dssm", "user_tower": mlp(user.block("mlp"))}
    draft.groups.take(item.require("input", str), "item")
    model["item_tower"] = mlp(item.block("mlp"))
    if not (width := block.get("output_dim", 0)):
        width = (model["item_tower"]["hidden_units"] or [64])[-1]
        block.note(Kind.MODEL, "output_dim", f"a tower always ends in a linear layer, here of {width}")
    model |= {
        "output_dim": width,
        "similarity": block.choice(
            "similarity", _SIMILARITIES, "COSINE" if key == "mind" else "INNER_PRODUCT"
        ),
        "temperature": block.get("temperature", 1.0),
    }

    config.leave(Kind.RUNTIME, "num_class", "a retrieval model has no classes")
    for holder in config.blocks("losses"):
        if (loss := holder.block("softmax_cross_entropy")).get("label_smoothing", 0.0):
            loss.note(Kind.MODEL, "label_smoothing", "a retrieval model's labels are not smoothed")
    metrics = [
        {"type": "recall_at_k", "k": recall.get("top_k", 5)}
        for holder in config.blocks("metrics")
        if (recall := holder.block("recall_at_k"))
    ]
    if labels := draft.data["label_fields"]:
        draft.data_config.note(Kind.CHECK, "label_fields", f"only rows where {labels[0]!r} is above 0 count")
    retrieval = retrieval_of(block, draft)
    return present({"model": model, "retrieval": retrieval, "metrics": distinct(metrics) or None})


def _interests(tower: Block, draft: Draft) -> Options:
    names = draft.groups.members(tower.require("history_input", str))
    history = [name for name in names if name in draft.features.sequences]
    draft.groups.take(tower.require("input", str), "user")
    combine = tower.choice("user_seq_combine", {"SUM": "sum", "CONCAT": "concat"}, "SUM")
    features = [draft.features.outputs[name] for name in history]
    if combine == "sum" and len({x.get("embedding_dim") or x.get("value_dim", 1) for x in features}) > 1:
        combine, kind = "concat", Kind.MODEL if "user_seq_combine" in tower else Kind.CHECK
        tower.note(kind, "user_seq_combine", "the history's features differ in width, so they are joined")
    options = {
        "history": history,
        "user_seq_combine": combine,
        "hist_seq_mlp": optional_mlp(tower.block("hist_seq_mlp")),
        "capsules": tower.block("capsule_config").given(_CAPSULES),
        "user_mlp": mlp(tower.block("user_mlp")),
        "concat_mlp": mlp(tower.block("concat_mlp")),
    }
    return present(options)
