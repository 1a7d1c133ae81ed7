"""The containers of a batch's tensors.

They have the methods of TorchRec's that rec needs. TorchRec takes seconds to import, and scoring needs
nothing else of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import pad

from rec.runtime.installation import require_torchrec


class Container(ABC):
    _values: Tensor

    def values(self) -> Tensor:
        return self._values

    def map(self, function: Callable[[Tensor], Any]) -> Self:
        """The same container, with `function` applied to each of its tensors."""
        other = object.__new__(type(self))
        for name, part in vars(self).items():
            setattr(other, name, function(part) if isinstance(part, Tensor) else part)
        return other

    @abstractmethod
    def to_torchrec(self) -> Any:
        """TorchRec's container of the same tensors."""


class Lists(Container):
    """A list for each row, end to end. It stands for TorchRec's `JaggedTensor`."""

    def __init__(self, values: Tensor, weights: Tensor | None = None, *, lengths: Tensor) -> None:
        self._values, self._weights, self._lengths = values, weights, lengths

    def lengths(self) -> Tensor:
        return self._lengths

    def offsets(self) -> Tensor:
        """Where each list starts, and then where the last one ends."""
        return pad(self._lengths.cumsum(0, dtype=self._lengths.dtype), (1, 0))

    def weights(self) -> Tensor:
        assert self._weights is not None
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def to_torchrec(self) -> Any:
        return _torchrec().JaggedTensor(self._values, self._weights, self._lengths)


class _Keyed(Container):
    _keys: list[str]
    _length_per_key: list[int]

    def keys(self) -> list[str]:
        return self._keys

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return list(accumulate(self._length_per_key, initial=0))

    def _span(self, key: str) -> tuple[int, slice]:
        """A feature's index, and its part of the values."""
        if key not in self._keys:
            raise KeyError(key)
        index = self._keys.index(key)
        start = sum(self._length_per_key[:index])
        return index, slice(start, start + self._length_per_key[index])


class KeyedLists(_Keyed, Lists):
    """The `Lists` of several features, one after another. It stands for TorchRec's `KeyedJaggedTensor`."""

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        *,
        lengths: Tensor,
        stride: int,
        length_per_key: Sequence[int],
    ) -> None:
        super().__init__(values, weights, lengths=lengths)
        self._keys, self._stride, self._length_per_key = list(keys), stride, list(length_per_key)

    def stride(self) -> int:
        """The number of rows."""
        return self._stride

    def with_values(self, values: Tensor) -> Self:
        return self.map(lambda part: values if part is self._values else part)

    def __getitem__(self, key: str) -> Lists:
        index, own = self._span(key)
        return Lists(
            self._values[own],
            None if self._weights is None else self._weights[own],
            lengths=self._lengths[index * self._stride : (index + 1) * self._stride],
        )

    def to_torchrec(self) -> Any:
        return _torchrec().KeyedJaggedTensor(
            self._keys,
            self._values,
            self._weights,
            self._lengths,
            stride=self._stride,
            length_per_key=self._length_per_key,
            offset_per_key=self.offset_per_key(),
        )


class KeyedVectors(_Keyed):
    """[rows, width]: several features' vectors side by side. It stands for TorchRec's `KeyedTensor`."""

    def __init__(self, keys: Sequence[str], length_per_key: Sequence[int], values: Tensor) -> None:
        self._keys, self._length_per_key, self._values = list(keys), list(length_per_key), values

    def __getitem__(self, key: str) -> Tensor:
        return self._values[:, self._span(key)[1]]

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._length_per_key, dim=1), strict=True))

    def to_torchrec(self) -> Any:
        return _torchrec().KeyedTensor(self._keys, self._length_per_key, self._values)


def _torchrec() -> Any:
    require_torchrec()
    import torchrec

    return torchrec
