"""The weights of the models with a wide part."""

from rec_tzrec.weights.map import WeightMap


def _deep_and_final(weights: WeightMap) -> None:
    weights.mlp("deep", "deep_mlp")
    weights.mlp("final", "final_mlp")
    weights.module("output", "output_mlp")


MAPS = {"wide_and_deep": _deep_and_final, "deepfm": _deep_and_final}
