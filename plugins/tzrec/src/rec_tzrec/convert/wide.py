"""The models with a wide part beside an MLP."""

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.groups import Groups
from rec_tzrec.convert.initializers import init_of
from rec_tzrec.convert.layers import mlp, optional_mlp


def wide_and_deep(block: Block, groups: Groups) -> Options:
    return {"type": "tzrec_wide_and_deep", **_parts(block, groups, "deep", "wide")}


def deepfm(block: Block, groups: Groups) -> Options:
    if "fm" in groups:
        return {"type": "tzrec_deepfm", "fields": "fm", **_parts(block, groups, "deep", "fm", "wide")}
    return {"type": "tzrec_deepfm", "fields": "deep", **_parts(block, groups, "deep", "wide")}


def _parts(block: Block, groups: Groups, *names: str) -> Options:
    groups.wide_dim = block.get("wide_embedding_dim", 0) or groups.wide_dim
    groups.wide_init = init_of(block, "wide_init_fn")
    for name in names:
        groups.take(name, name)
    return mlp(block.block("deep")) | present({"final": optional_mlp(block.block("final"))})
