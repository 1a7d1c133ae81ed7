"""The blocks of layers that several models have."""

import ast
import re

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.notes import Kind

# By its class in torch.nn: an activation's name in rec, and the arguments that it keeps.
_ACTIVATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "": ("none", ()),
    "Identity": ("none", ()),
    "Dice": ("dice", ()),
    "PReLU": ("prelu", ("num_parameters", "init")),
    "LeakyReLU": ("leaky_relu", ("negative_slope",)),
    "ELU": ("elu", ("alpha",)),
    "CELU": ("celu", ("alpha",)),
    "GELU": ("gelu", ("approximate",)),
    "Softplus": ("softplus", ("beta", "threshold")),
    "Hardtanh": ("hardtanh", ("min_val", "max_val")),
} | {
    name: (name.lower(), ())
    for name in (
        "ReLU",
        "ReLU6",
        "SELU",
        "SiLU",
        "Mish",
        "Hardswish",
        "Softsign",
        "Tanh",
        "Sigmoid",
        "Hardsigmoid",
    )
}
# TorchEasyRec's defaults, where rec has others.
_DEFAULT_ARGUMENTS: dict[str, Options] = {"prelu": {"num_parameters": 1}, "dice": {"eps": 1e-5}}
_CALL = re.compile(r"(?:(?:torch\.)?nn\.)?(\w*)(?:\((.*)\))?")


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
    activation = _activation(block, f"{prefix}activation")
    return present({"hidden_units": units, **activation, "dropout": dropout or None})


def mask_net(block: Block) -> Options:
    mask = block.block("mask_block")
    if ratio := mask.get("reduction_ratio", 1.0):
        mask.leave(Kind.RUNTIME, "aggregation_dim", "reduction_ratio gives the mask's width unless it is 0")
    return present(
        {
            "structure": "parallel" if block.get("use_parallel", True) else "serial",
            "blocks": block.require("n_mask_blocks", int),
            "block_units": mask.require("hidden_dim", int),
            "block_bias": True,
            "mask_units": None if ratio else mask.require("aggregation_dim", int),
            "mask_ratio": ratio or None,
            **mlp(block.block("top_mlp")),
        }
    )


def _activation(block: Block, key: str) -> Options:
    """TorchEasyRec names a class, perhaps with arguments, as in `nn.LeakyReLU(negative_slope=0.2)`."""
    text = "".join(block.get(key, "nn.ReLU").split())
    call = _CALL.fullmatch(text)
    if not call or call[1] not in _ACTIVATIONS:
        block.note(Kind.MODEL, key, f"rec has no {text!r}, so relu stands in for it")
        return {}
    name, known = _ACTIVATIONS[call[1]]
    options = dict(_DEFAULT_ARGUMENTS.get(name, {}))
    for place, argument in enumerate(filter(None, (call[2] or "").split(","))):
        option, _, value = argument.rpartition("=")
        option = option or "".join(known[place : place + 1])
        if option in known and (literal := _literal(value)) is not None:
            options[option] = literal
        elif option != "inplace":
            block.note(Kind.MODEL, key, f"rec's {name} cannot take the argument {argument!r}")
    return present({"activation": unless(name, "relu"), "activation_options": options or None})


def _literal(text: str) -> float | str | None:
    """A number or a quoted word. TorchEasyRec runs the text as Python, which rec never does."""
    try:
        value = ast.literal_eval(text) if len(text) < 100 else None
    except (SyntaxError, TypeError, ValueError):
        return None
    return value if isinstance(value, int | float | str) else None
