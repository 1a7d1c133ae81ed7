"""Joins the tensors of many features into TorchRec's containers.

numpy does the joining: torch would wake its thread pool, which the trainer is using.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torchrec import KeyedJaggedTensor, KeyedTensor

from rec.features.ragged import Ragged
from rec.features.values import Numbers


def keyed_ids(features: Mapping[str, Ragged[Numbers]], rows: int) -> KeyedJaggedTensor:
    length_per_key = [len(cells.values) for cells in features.values()]
    return KeyedJaggedTensor(
        keys=list(features),
        values=_joined([cells.values for cells in features.values()]),
        lengths=_joined([cells.lengths for cells in features.values()]),
        stride=rows,
        length_per_key=length_per_key,
        offset_per_key=list(accumulate(length_per_key, initial=0)),
    )


def keyed_vectors(features: Mapping[str, Numbers]) -> KeyedTensor:
    return KeyedTensor(
        keys=list(features),
        length_per_key=[vectors.shape[1] for vectors in features.values()],
        values=_joined(list(features.values()), axis=1),
    )


def _joined(arrays: Sequence[Numbers], axis: int = 0) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays, axis))
