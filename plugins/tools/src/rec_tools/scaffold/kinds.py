"""The kinds of plugin. Each has two files in `templates`: `KIND.txt` and `test_KIND.txt`."""

from typing import NamedTuple


class Kind(NamedTuple):
    group: str
    """The group of its entry point."""
    usage: str
    """Lines of a job that use it."""
    more_entry_points: str = ""
    """Lines of pyproject.toml that register what it comes with."""
    test_needs: tuple[str, ...] = ()
    """The packages that its test needs, besides pytest."""


KINDS = {
    "reader": Kind("rec.readers", "data:\n  train: train.$name"),
    "writer": Kind("rec.writers", "output: encoded.$name  # or: rec predict ... --output scores.$name"),
    "feature": Kind("rec.features", "features:\n  - {name: title_length, type: $name, expression: title}"),
    "model": Kind("rec.models", "model: {type: $name, hidden_units: [64, 32]}"),
    "encoder": Kind(
        "rec.encoders",
        "model:\n  type: deepfm\n  sequences: [{history: [history], encoder: {type: $name, decay: 0.8}}]",
    ),
    "loss": Kind("rec.losses", "loss: {type: $name, positive_weight: 2}"),
    "optimizer": Kind("rec.optimizers", "train:\n  dense_optimizer: {type: $name, lr: 0.002}"),
    "scheduler": Kind(
        "rec.schedulers", "train:\n  dense_optimizer:\n    schedule: {type: $name, half_time: 1000}"
    ),
    "metric": Kind("rec.metrics", "metrics: [auc, {type: $name, tolerance: 0.25}]"),
    "sampler": Kind(
        "rec.samplers", "retrieval:\n  item_id_field: item\n  sampler: {type: $name, num_sample: 64}"
    ),
    "task": Kind(
        "rec.tasks",
        "features: [{name: item, type: id, vocab: {}}]\nmodel: {type: $name, smoothing: 2}",
        '\n[project.entry-points."rec.models"]\n$name = "$module:${Class}Model"\n',
        ("rec-csv", "rec-models"),
    ),
    "hook": Kind("rec", "# Nothing: every run calls an installed hook."),
}
