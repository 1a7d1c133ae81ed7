"""The models of semantic ids."""

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.samplers import SAMPLERS

KMEANS = "sid_rqkmeans"
MODELS = ("sid_rqvae", KMEANS)

_ERRORS = {"l2": "l2", "l1": "l1", "cos": "cosine"}
_KMEANS_OPTIONS = {"niter": "iterations", "nredo": "restarts", "max_points_per_centroid": "rows_per_entry"}


def sid_job(key: str, draft: Draft) -> Options:
    """The job's `model`, and for k-means its `seed`."""
    block, data = draft.model_config.block(key), draft.data
    for option in ("label_fields", "sample_weight_fields", *SAMPLERS):
        draft.data_config.leave(Kind.RUNTIME, option, "semantic ids are learned from the vectors alone")
    data["label_fields"] = []
    data.pop("sample_weight_fields", None)
    draft.groups.take(draft.groups.first_of(), "item")
    if not (codebook := block.all("codebook", int)):
        raise block.error("codebook", "this key is missing", "List the size of each level.")
    levels = {
        "codebook": codebook,
        "normalize_residuals": block.get("normalize_residuals", False) or None,
        "candidates": _candidates(block.block("candidate_output_config")),
    }
    if key == KMEANS:
        return _kmeans(block, draft, levels)
    return {
        "model": present({"type": "rq_vae", **levels, **_vae(block)})
        | _losses(block, draft)
        | _sinkhorn(block)
    }


def leave_training(config: Block) -> None:
    """k-means takes nothing from `train_config`."""
    if (train := config.block("train_config")).get("num_steps", 0):
        train.note(Kind.LEARNING, "num_steps", "rec draws its sample from all the rows")
    config.leave(Kind.RUNTIME, "train_config", "k-means takes no gradient steps")


def _candidates(block: Block) -> int | None:
    block.choice("strategy", {"last_layer_knn": None}, "last_layer_knn")
    count = block.get("topk", 1)
    return count if block.get("enabled", False) else None


def _kmeans(block: Block, draft: Draft, levels: Options) -> Options:
    faiss, coded = block.block("faiss_kmeans_kwargs"), draft.groups.chosen["item"]
    for key in ("verbose", "min_points_per_centroid"):
        faiss.leave(Kind.RUNTIME, key, "it only decides what faiss prints")
    for key in ("shuffle", "drop_remainder"):
        if draft.data.pop(key, False):
            draft.data_config.note(Kind.RUNTIME, key, "rec draws its sample from all the rows")
    for name in (name for name in coded if draft.features.their_table(draft.features.original(name))):
        what = f"{name!r} has ids, whose vectors k-means would leave at their random start"
        raise draft.model_config.error("feature_groups", what, "Take it out of the first group.")
    model = {
        "type": "rq_kmeans",
        **levels,
        "sample_size": block.get("train_sample_size", 0) or None,
        **{ours: faiss.find(theirs, int) for theirs, ours in _KMEANS_OPTIONS.items()},
        **faiss.given({"spherical": bool}),
    }
    return {**faiss.given({"seed": int}), "model": present(model)}


def _vae(block: Block) -> Options:
    gradient = block.choice("forward_mode", {"ste": None, "gumbel_softmax": "gumbel"}, "ste")
    rotation = "rotation" if block.get("rotation_trick", False) else None
    return {
        "hidden_units": block.all("hidden_dims", int) or None,
        "embedding_dim": block.find("embed_dim", int),
        "distance": block.choice("distance_type", {"l2": None, "cosine": "cosine"}, "l2"),
        "gradient": gradient or rotation,
        "kmeans_init": block.get("kmeans_init", False) or None,
    }


def _sinkhorn(model: Block) -> Options:
    if model.all("forward_mode", str)[-1:] == ["gumbel_softmax"]:
        for key in ("sinkhorn_config", "rotation_trick"):
            model.leave(Kind.RUNTIME, key, "gumbel_softmax does not use it")
        return {}
    block = model.block("sinkhorn_config")
    options = present({"iterations": block.find("iters", int), "sharpness": block.find("epsilon", float)})
    return present({"sinkhorn": options or None}) if block.get("enabled", True) else {"sinkhorn": None}


def _losses(model: Block, draft: Draft) -> Options:
    """A loss that the config does not list is switched off."""
    listed = {
        key: holder.block(key)
        for holder in draft.model_config.blocks("losses")
        if (key := holder.which(("recon_loss", "commitment_loss", "contrastive_loss")))
    }
    options: Options = {"reconstruction": None, "commitment": {"encoder_weight": 0, "codebook_weight": 0}}
    if block := listed.get("recon_loss"):
        options["reconstruction"] = block.choice("recon_type", _ERRORS, "l2")
    if block := listed.get("commitment_loss"):
        if len(weights := block.all("latent_weight", float) or [1.0, 0.5]) != 2:
            raise block.error("latent_weight", "this should be two numbers")
        error = unless(block.choice("commitment_type", _ERRORS, "l2"), "l2")
        options["commitment"] = present(
            {"error": error, "encoder_weight": weights[0], "codebook_weight": weights[1]}
        )
    pairs = model.block("contrastive_config")
    if bool(pairs) != ("contrastive_loss" in listed):
        raise model.error("contrastive_config", "this and a contrastive_loss go together", "Set both.")
    if pairs:
        flags = draft.groups.members(pairs.require("pair_flag_feature_group", str))
        if len(flags) != 1:
            raise pairs.error("pair_flag_feature_group", "this group should have one feature")
        partner = draft.groups.members(pairs.require("pair_feature_group", str))
        options["contrastive"] = {"partner": partner, "flag": flags[0]}
        reason = "on several ranks, rec contrasts a pair only with those of its own rank"
        model.note(Kind.LEARNING, "contrastive_config", reason)
    return options
