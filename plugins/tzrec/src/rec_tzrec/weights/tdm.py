"""The weights of the Tree-based Deep Model."""

from rec_tzrec.weights.map import WeightMap


def _tdm(weights: WeightMap) -> None:
    # A new tree would not fit these weights.
    weights.task.exports_catalogue = bool(weights.task.job.tree.edges)
    weights.mlp("deep", "deep_mlp")
    weights.module("output", "output_mlp")
    # The encoded history is the first of their inputs, and the last of ours.
    (encoder,) = weights.ours.sequence_encoders
    width = encoder.output_width
    first = (
        ("deep.0.0", "deep_mlp.mlp.0.perceptron.0") if len(weights.ours.deep) else ("output", "output_mlp")
    )
    weights.copy(f"{first[0]}.weight", f"{first[1]}.weight", lambda matrix: matrix.roll(-width, dims=1))


MAPS = {"tdm": _tdm}
