"""The options of a feature that concern its table."""

import re
from typing import NamedTuple

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.initializers import init_of
from rec_tzrec.convert.notes import Kind

_SHARDINGS = ("table_wise", "column_wise", "row_wise", "table_row_wise", "data_parallel")
_NUMBER_VECTORS = ("autodis", "mlp")
_FILTER = re.compile(
    r"lambda(\w+):(?:\w+\.)*(average|dynamic|probabilistic)_threshold_filter\(\1"
    r"(?:,(?:\w+=)?((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?))?\)"
)


class TheirTable(NamedTuple):
    """What tells one table from another in TorchEasyRec. A feature without a table has no `name`."""

    home: str
    """The key of its embedding group, of which a model has one, or one for each tower."""
    is_sequence: bool = False
    """Whether it serves groups of sequences, with their queries, or flat groups."""
    data_group: str = ""
    name: str = ""


def table_options(block: Block) -> Options:
    options = block.given({"embedding_dim": int, "embedding_name": str, "trainable": bool})
    options["pooling"] = block.get("pooling", "").lower()
    if options["pooling"] == "mean" and block.get("weighted", False):
        options["pooling"] = "weighted_mean"  # That is the mean of TorchRec's sharded tables.
    options |= present({"init": init_of(block, "init_fn")})
    for key in _NUMBER_VECTORS:
        block.leave(Kind.RUNTIME, key, "a feature with a bucketizer takes its vectors from its table")
    return {key: value for key, value in options.items() if value != ""}


def number_options(block: Block, *, takes_vector: bool) -> Options:
    """What a feature with no bucketizer has instead of a table."""
    for key in ("embedding_name", "trainable", "pooling", "default_bucketize_value", "init_fn"):
        block.leave(Kind.RUNTIME, key, "a feature with no bucketizer has no table")
    kind = block.which(_NUMBER_VECTORS)
    if not (kind and takes_vector):
        block.leave(Kind.RUNTIME, "embedding_dim", "a feature with no bucketizer has no table")
        block.leave(Kind.RUNTIME, kind or "", "TorchEasyRec too gives no vector to a sequence or a stub")
        return {}
    options = block.block(kind)
    vector: Options | str = "linear"
    if kind == "autodis":
        vector = {
            "type": "autodis",
            "buckets": options.require("num_channels", int),
            "temperature": options.get("temperature", 0.1),
            "residual": options.get("keep_prob", 0.8),
        }
    return {"embedding_dim": block.require("embedding_dim", int), "number_vector": vector}


def zch_of(feature: Block) -> Options | None:
    """A zero-collision table, which is also the nearest thing to a dynamic one."""
    if dynamic := feature.block("dynamicemb"):
        size = dynamic.require("max_capacity", int)
        dynamic.abandon(Kind.MODEL, "a zero-collision table of max_capacity rows stands in for it")
        return {"zch_size": size}
    if not (block := feature.block("zch")):
        return None
    zch: Options = {"zch_size": block.require("zch_size", int), **block.given({"eviction_interval": int})}
    if policy := block.which(("lfu", "lru", "distance_lfu")):
        zch |= {"policy": policy, **block.block(policy).given({"decay_exponent": float})}
    # The function is Python source, which is recognised and never run.
    source = "".join(block.get("threshold_filtering_func", "").split())
    if known := _FILTER.fullmatch(source):
        zch |= present({"admission": known[2], "admission_parameter": known[3] and float(known[3])})
    elif source:
        block.note(
            Kind.LEARNING, "threshold_filtering_func", "it is no filter of TorchRec, so all ids get in"
        )
    return zch


def shardings_of(constraints: Block) -> list[str]:
    kinds = constraints.all("sharding_types", str)
    for kind in (kind for kind in kinds if kind not in _SHARDINGS):
        constraints.note(Kind.RUNTIME, "sharding_types", f"rec has no {kind!r}")
    if any(kind.endswith("row_wise") for kind in kinds):
        advice = "only GPUs shard by rows; on a CPU, take that out of train.sharding"
        constraints.note(Kind.CHECK, "sharding_types", advice)
    return [kind for kind in kinds if kind in _SHARDINGS]
