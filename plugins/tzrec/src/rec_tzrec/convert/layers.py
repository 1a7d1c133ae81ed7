"""The blocks of layers that several models have."""

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.notes import Kind

_ACTIVATIONS = {"": "none", "identity": "none", "leakyrelu": "leaky_relu"} | {
    name: name for name in ("relu", "prelu", "dice", "elu", "gelu", "silu", "mish", "tanh", "sigmoid")
}


def mlp(block: Block) -> Options:
    """An MLP that the config lacks has no layers."""
    options = stack(block, "")
    if not options["hidden_units"]:
        for key in ("use_bn", "use_ln", "bias"):
            block.leave(Kind.RUNTIME, key, "there is no layer")
        return options
    has_batch_norm, has_layer_norm = block.get("use_bn", False), block.get("use_ln", False)
    if has_batch_norm and has_layer_norm:
        block.note(Kind.MODEL, "use_ln", "a layer has one norm, and use_bn is set too")
    norm = "batch" if has_batch_norm else "layer" if has_layer_norm else None
    return options | present({"norm": norm, "bias": unless(block.get("bias", True), True)})


def optional_mlp(block: Block) -> Options | None:
    return mlp(block) if block else None


def stack(block: Block, prefix: str) -> Options:
    """The widths, activation and dropout of layers, from keys that start with `prefix`."""
    if not (units := block.all(f"{prefix}hidden_units", int)):
        for key in ("activation", "dropout_ratio"):
            block.leave(Kind.RUNTIME, f"{prefix}{key}", "there is no layer")
        return {"hidden_units": []}
    shares = block.all(f"{prefix}dropout_ratio", float)
    dropout = shares[0] if len(set(shares)) == 1 else shares
    activation = unless(_activation(block, f"{prefix}activation"), "relu")
    return present({"hidden_units": units, "activation": activation, "dropout": dropout or None})


def mask_net(block: Block) -> Options:
    mask = block.block("mask_block")
    units, ratio = mask.find("aggregation_dim", int) or None, mask.find("reduction_ratio", float) or None
    if units and ratio:
        mask.note(Kind.MODEL, "reduction_ratio", "aggregation_dim is set too, and gives the mask's width")
    return present(
        {
            "structure": "parallel" if block.get("use_parallel", True) else "serial",
            "blocks": block.require("n_mask_blocks", int),
            "block_units": mask.require("hidden_dim", int),
            "mask_units": units,
            "mask_ratio": None if units else ratio,
            **mlp(block.block("top_mlp")),
        }
    )


def _activation(block: Block, key: str) -> str:
    """TorchEasyRec names a class, perhaps with arguments, as in `nn.LeakyReLU(0.2)`."""
    path, _, arguments = block.get(key, "nn.ReLU").partition("(")
    if (name := _ACTIVATIONS.get(path.strip().rpartition(".")[2].lower())) is None:
        block.note(Kind.MODEL, key, f"rec has no {path!r}, so relu stands in for it")
    elif arguments.strip(" )"):
        block.note(Kind.MODEL, key, f"rec's {name} takes no arguments")
    return name or "relu"
