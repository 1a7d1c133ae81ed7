"""A batch that stands in where a rank has no rows."""

import torch

from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser


def blank_batch(parser: DataParser) -> Batch:
    """One row with no ids, so that it touches no table."""
    tensors = {}
    for spec in parser.specs:
        if spec.embedding or spec.is_sequence:
            tensors[f"{spec.name}.lengths"] = torch.zeros(1, dtype=torch.int32)
        if spec.embedding is None:
            tensors[f"{spec.name}.values"] = torch.zeros(0 if spec.is_sequence else 1, spec.value_dim)
            continue
        tensors[f"{spec.name}.values"] = torch.zeros(0, dtype=torch.int64)
        if spec.is_weighted:
            tensors[f"{spec.name}.weights"] = torch.zeros(0)
        if spec.is_sequence and spec.value_dim != 1:
            tensors[f"{spec.name}.key_lengths"] = torch.zeros(0, dtype=torch.int32)
    return parser.to_batch(tensors)
