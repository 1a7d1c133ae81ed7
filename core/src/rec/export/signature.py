"""The tensors that a portable network takes, and made-up rows of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rec.features.spec import FeatureSpec
from rec.model.layout import Layout


def parts_of(spec: FeatureSpec) -> list[str]:
    """The suffixes under which `DataParser.parse` gives a feature."""
    has_ids = spec.embedding is not None
    present = {
        "values": True,
        "lengths": has_ids or spec.is_sequence,
        "weights": has_ids and spec.is_weighted,
        "key_lengths": has_ids and spec.is_sequence and spec.value_dim != 1,
    }
    return [part for part, is_present in present.items() if is_present]


def used_specs(layout: Layout) -> list[FeatureSpec]:
    return [spec for spec in layout.specs.values() if spec.name not in layout.unused]


def input_names(layout: Layout) -> list[str]:
    return [f"{spec.name}.{part}" for spec in used_specs(layout) for part in parts_of(spec)]


def made_up_rows(layout: Layout, counts: Sequence[int], id_limit: int | None) -> dict[str, Tensor]:
    """A row for each of `counts`, with that many items in a history, and about as many ids elsewhere."""
    generator = torch.Generator().manual_seed(len(counts))
    in_history = {name for sequence in layout.sequences.values() for name in sequence.history}
    tensors: dict[str, Tensor] = {}
    for spec in layout.specs.values():
        lengths = torch.tensor(counts, dtype=torch.int32)
        if spec.name not in in_history and any(counts):
            lengths = lengths[torch.randperm(len(counts), generator=generator)]
            lengths += torch.randint(3, lengths.shape, generator=generator, dtype=torch.int32)
        parts = {"lengths": lengths}
        size = int(lengths.sum()) if "lengths" in parts_of(spec) else len(counts)
        if "key_lengths" in parts_of(spec):
            parts["key_lengths"] = torch.randint(4, [size], generator=generator, dtype=torch.int32)
            size = int(parts["key_lengths"].sum())
        if spec.embedding:
            rows = min(spec.embedding.rows, id_limit or spec.embedding.rows)
            parts["values"] = torch.randint(rows, [size], generator=generator)
            parts["weights"] = torch.rand(size, generator=generator)
        else:
            parts["values"] = torch.rand(size, spec.value_dim, generator=generator)
            if spec.marks_missing:
                parts["values"][1::3] = torch.nan
        tensors |= {f"{spec.name}.{part}": parts[part] for part in parts_of(spec)}
    return tensors
