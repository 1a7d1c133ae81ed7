"""The weights of the encoders of histories."""

from collections.abc import Callable

from rec_tzrec.weights.map import WeightMap

_STEPS_IN_A_LAYER = 4
"""The linear step, the norm, the activation and dropout."""


def _din(weights: WeightMap) -> None:
    # Our attention holds its MLP's steps in one row, and then the layer that gives the score.
    *steps, last = ["first", *(f"rest.{index}" for index in range(len(weights.ours.attention.rest)))]
    for index, start in enumerate(range(0, len(steps), _STEPS_IN_A_LAYER)):
        layer = weights.under("attention", f"mlp.mlp.{index}.perceptron")
        layer.steps(steps[start : start + _STEPS_IN_A_LAYER])
    weights.module(f"attention.{last}", "linear")
    weights.drop("linear.bias")  # The softmax cancels it.


def _window_attention(weights: WeightMap) -> None:
    weights.mlp("mlp", "mlp")
    weights.module("linear", "linear")
    weights.module("activation", "active")
    saved, windows = weights.read("windows_len").tolist(), weights.ours.sizes.tolist()
    if saved != windows:
        raise weights.plan.saved.misfit([f"its windows_len is {saved}, and the config's is {windows}"])
    weights.drop("cumsum_windows_len")


def _self_attention(weights: WeightMap) -> None:
    for name in ("weight", "bias"):
        weights.copy(f"projections.first.{name}", [f"{role}.{name}" for role in ("_query", "_key", "_value")])
        weights.copy(f"projections.{name}", f"_multihead_attn.in_proj_{name}")
    weights.module("output", "_multihead_attn.out_proj")


ENCODERS: dict[str, Callable[[WeightMap], None]] = {
    "din": _din,
    "tzrec_din": _din,
    "window_attention": _window_attention,
    "tzrec_window_attention": _window_attention,
    "tzrec_self_attention": _self_attention,
}
"""By the encoder's type in the job. Each is given the map of one encoder. One without weights needs none."""
