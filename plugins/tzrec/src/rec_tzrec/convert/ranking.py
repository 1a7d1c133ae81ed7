"""Models with one task."""

from collections.abc import Callable

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.groups import Groups
from rec_tzrec.convert.initializers import init_of
from rec_tzrec.convert.layers import mask_net, mlp, optional_mlp
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.wide import deepfm, wide_and_deep


def _xdeepfm(block: Block, groups: Groups) -> Options:
    groups.wide_dim = block.get("wide_embedding_dim", 16)
    groups.wide_init = init_of(block, "wide_init_fn")
    groups.take("deep", "deep")
    groups.take("wide", "cin")
    layers = block.block("cin").all("cin_layer_size", int)
    return {"type": "tzrec_xdeepfm", "cin_layers": layers, **_deep_and_final(block)}


def _dcn(block: Block, groups: Groups) -> Options:
    groups.take(groups.first_of(), "deep")
    model = {"type": "dcn", "cross_layers": block.block("cross").get("cross_num", 3), "output_bias": False}
    return model | _deep_and_final(block)


def _dcn_v2(block: Block, groups: Groups) -> Options:
    groups.take(groups.first_of(), "deep")
    cross = block.block("cross")
    model = {
        "type": "dcn_v2",
        "structure": "parallel" if "deep" in block else "stacked",
        "backbone": optional_mlp(block.block("backbone")),
        "cross_layers": cross.get("cross_num", 3),
        "low_rank": cross.get("low_rank", 32),
        "output_bias": False,
    }
    return present(model) | (_deep_and_final(block) if "deep" in block else mlp(block.block("final")))


def _dlrm(block: Block, groups: Groups) -> Options:
    model = {**_fields("dlrm", block, groups), "keep_fields": block.get("arch_with_sparse", True)}
    return model | mlp(block.block("final"))


def _wukong(block: Block, groups: Groups) -> Options:
    layers = [
        {
            "fm_fields": layer.require("fmb_feature_num", int),
            "linear_fields": layer.require("lcb_feature_num", int),
            "rank": layer.get("compressed_feature_num", 16),
            **mlp(layer.block("feature_num_mlp")),
        }
        for layer in block.blocks("wukong_layers")
    ]
    model = _fields("wukong", block, groups)
    order = {"dense_first": True} if "dense_mlp" in model else {}
    return {**model, **order, "layers": layers, **mlp(block.block("final"))}


def _mask_net(block: Block, groups: Groups) -> Options:
    groups.take(groups.first_of(), "deep")
    return {"type": "masknet", **mask_net(block.block("mask_net_module")), "output_bias": False}


def _multi_tower(block: Block, groups: Groups) -> Options:
    towers: Options = {}
    for tower in block.blocks("towers"):
        if (name := tower.require("input", str)) in towers:
            tower.abandon(Kind.MODEL, f"the group {name!r} already has a tower")
        else:
            groups.take(name, name)
            towers[name] = mlp(tower.block("mlp"))
    for index, tower in enumerate(block.blocks("din_towers")):
        encoder = {"type": "din", **mlp(tower.block("attn_mlp"))}
        groups.encode(groups.members(tower.require("input", str)), encoder, {}, f"din_towers.{index}")
    if not towers:
        groups.chosen["deep"] = []
        return {"type": "din", **mlp(block.block("final"))}
    return {"type": "multi_tower", "towers": towers, **mlp(block.block("final"))}


def _rocket_launching(block: Block, groups: Groups) -> Options:
    groups.take(groups.first_of(), "deep")
    light, booster = mlp(block.block("light_mlp")), mlp(block.block("booster_mlp"))
    is_cosine = block.get("feature_distillation_function", "COSINE") in ("COSINE", "0")
    is_paired = block.get("feature_based_distillation", False) and (
        {*light["hidden_units"]} & {*booster["hidden_units"]}
    )
    model = {
        "type": "rocket_launching",
        **light,
        "booster": booster,
        "shared": optional_mlp(block.block("share_mlp")),
        "layer_distillation": ("cosine" if is_cosine else "euclidean") if is_paired else None,
    }
    return present(model)


def _deep_and_final(block: Block) -> Options:
    return mlp(block.block("deep")) | present({"final": optional_mlp(block.block("final"))})


def _fields(kind: str, block: Block, groups: Groups) -> Options:
    """The type of a model that turns its dense group into one more field, and the MLP that does so."""
    groups.take(sparse := groups.first_of("sparse"), "sparse")
    if "dense" in groups and sparse != "dense":
        groups.take("dense", "dense")
        has_ids = any(groups.tables[name].name for name in groups.chosen["dense"] if name in groups.tables)
        return {"type": f"tzrec_{kind}" if has_ids else kind, "dense_mlp": mlp(block.block("dense_mlp"))}
    groups.chosen["dense"] = []  # Unlisted, it would hold every number.
    block.leave(Kind.RUNTIME, "dense_mlp", "there is no group 'dense'")
    return {"type": kind}


MODELS: dict[str, Callable[[Block, Groups], Options]] = {
    "wide_and_deep": wide_and_deep,
    "deepfm": deepfm,
    "xdeepfm": _xdeepfm,
    "dcn_v1": _dcn,
    "dcn_v2": _dcn_v2,
    "dlrm": _dlrm,
    "wukong": _wukong,
    "mask_net": _mask_net,
    "multi_tower": _multi_tower,
    "multi_tower_din": _multi_tower,
    "rocket_launching": _rocket_launching,
}
