"""The `retrieval` block: the catalogue, and where negatives come from."""

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.data import source_of
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.notes import Kind

SAMPLERS = {
    "negative_sampler": "negative",
    "negative_sampler_v2": "unseen_negative",
    "hard_negative_sampler": "hard_negative",
    "hard_negative_sampler_v2": "hard_unseen_negative",
}


def retrieval_of(model: Block, draft: Draft) -> Options:
    is_in_batch = model.get("in_batch_negative", False)
    if key := draft.data_config.which(SAMPLERS):
        retrieval = _sampled(SAMPLERS[key], draft.data_config.block(key), draft)
        if is_in_batch and "hard" in key:
            reason = "a hard negative counts only for its own row, and not for the whole batch"
            model.note(Kind.LEARNING, "in_batch_negative", reason)
    else:
        draft.data_config.leave(Kind.RUNTIME, "negative_sample_mask_prob", "there is no sampler")
        column = _likely_id(draft)
        retrieval = {"item_id_field": column}
        advice = f"with no sampler, {column!r} is taken to be the item's id, and evaluation ranks all items"
        model.note(Kind.CHECK, "in_batch_negative", advice)
        if not is_in_batch:
            model.note(Kind.LEARNING, "in_batch_negative", "there is no sampler, so it is switched on")
    # TorchEasyRec neither corrects nor masks a negative, and reads a row's item from the row.
    softmax = "sampled" if key and not is_in_batch else "in_batch"
    return retrieval | {
        "softmax": softmax,
        "log_q": False,
        "mask_own_item": False,
        "own_item_features": "row",
    }


def _likely_id(draft: Draft) -> str:
    """The column of the item's id feature with the largest table. A price or a category would merge items."""

    def rank(name: str) -> tuple[bool, int]:
        feature: Options = draft.features.outputs.get(name, {})
        hashed = feature.get("hash_bucket_size") or feature.get("zch", {}).get("zch_size", 0)
        return feature.get("type") == "id", int(feature.get("num_buckets") or hashed)

    name = max(draft.groups.chosen["item"], key=rank, default="item_id")
    return draft.features.column(name) or name


def _sampled(kind: str, block: Block, draft: Draft) -> Options:
    count = block.require("num_sample", int)
    sampler: Options = {"type": kind, "num_sample": count}
    if "unseen" in kind:
        sampler["power"] = 0  # These samplers draw evenly, whatever their documentation says.
        sampler["positive_edges"] = _edges(block, "pos_edge_input_path", draft)
        reason = "a user's positive is masked for that user, where TorchEasyRec avoids it in drawing"
        block.note(Kind.LEARNING, "pos_edge_input_path", reason)
    else:
        sampler["avoid_batch_items"] = True
    if "hard" in kind:
        sampler["num_hard_sample"] = block.require("num_hard_sample", int)
        sampler["hard_edges"] = _edges(block, "hard_neg_edge_input_path", draft)
        reason = "of a user's more numerous edges rec draws this many, where TorchEasyRec takes the first"
        block.note(Kind.LEARNING, "num_hard_sample", reason)
    masked = draft.data_config.get("negative_sample_mask_prob", 0.0)
    of_items = [*draft.groups.chosen["item"], *draft.groups.chosen.get("item_augment", ())]
    if masked and not any(draft.features.outputs.get(x, {}).get("use_mask") for x in of_items):
        draft.data_config.note(Kind.RUNTIME, "negative_sample_mask_prob", "no item feature has use_mask")
        masked = 0
    block.note(Kind.MEASURE, "num_eval_sample", "all rows are ranked among one uniform sample")
    id_field, attributes = block.require("item_id_field", str), block.all("attr_fields", str)
    retrieval = {
        "item_id_field": id_field,
        **block.given({"user_id_field": str, "item_id_delim": str}),
        "items": table_of(block, "input_path" if kind == "negative" else "item_input_path", draft),
        "attr_fields": attributes or [id_field],
        **block.given({"attr_delimiter": str}),
        "sampler": sampler,
        "negative_sample_mask_prob": masked or None,
        "eval_negatives": block.get("num_eval_sample", 0) or count,
    }
    return present(retrieval)


def _edges(block: Block, key: str, draft: Draft) -> object:
    if block.get(key, "").startswith("odps://"):
        block.note(
            Kind.CHECK, key, "if its columns are not named as the rows' are, tell the sampler their names"
        )
    return table_of(block, key, draft)


def table_of(block: Block, key: str, draft: Draft) -> object:
    if not (uris := draft.locations.several(block, key)):
        uris = [f"{key.removesuffix('_path')}.tsv"]
        block.note(Kind.CHECK, key, f"it is empty, so replace {uris[0]} with your table")
    is_text = not uris[0].startswith("odps://") and not uris[0].endswith(".parquet")
    options = {"type": "tsv", "delimiter": block.find("field_delimiter", str) or None} if is_text else {}
    return source_of(uris, options)
