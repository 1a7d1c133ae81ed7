"""`variational_dropout`."""

from rec_tzrec.convert import matching, sid
from rec_tzrec.convert.block import Options
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.notes import Kind

_KEY = "variational_dropout"


def dropout_of(key: str, draft: Draft) -> Options | None:
    """The `variational_dropout` of the model with this key, once it has taken its groups."""
    config, groups, is_retrieval = draft.model_config, draft.groups, key in matching.MODELS
    if key in ("tdm", *sid.MODELS):
        config.leave(Kind.RUNTIME, _KEY, f"TorchEasyRec too drops nothing in {key}")
        return None
    if not (block := config.block(_KEY)):
        return None
    block.leave(Kind.RUNTIME, "embedding_wise_variational_dropout", "TorchEasyRec too drops whole features")
    weight = block.get("regularization_lambda", 0.01)
    for name in groups.joined():
        config.note(Kind.MODEL, _KEY, f"rec joins the group {name!r} with others, and drops nothing in it")
    encoded = [sequence.get("group") for sequence in groups.sequences]
    dropped = [
        target
        for target in groups.sources
        if len(groups.chosen[target]) + encoded.count(target) > 1
        and not (is_retrieval and target.endswith("_augment"))
    ]
    if not dropped:
        config.note(Kind.RUNTIME, _KEY, "the model takes no group of several features")
        return None
    if is_retrieval:
        reason = (
            "rec divides its penalty by batch_size in both towers, where TorchEasyRec also counts sampled "
            "items, and in mind has no penalty"
        )
        config.note(Kind.LEARNING, _KEY, reason)
    return {"penalty": weight / draft.data.get("batch_size", 1024), "groups": dropped, "initial_std": 1}
