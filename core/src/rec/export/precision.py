"""Tables in fewer bytes: what a table's file holds, and its rows in single precision again."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from rec.embedding.tables import Table
from rec.errors import RecError
from rec.job.schema import Precision

_ROWS_AT_A_TIME = 65536
_LARGEST_CODE = 127
_MOST_APART = 1 / 4
"""The share of a table's rows that may be kept apart from it, before the two are joined in a copy."""


def narrowed(table: Table, weight: Tensor, precision: Precision) -> dict[str, Tensor]:
    """The tensors of a table's file."""
    if precision == "fp32":
        return {"weight": weight}
    largest = float(torch.stack(weight.aminmax()).abs().max())
    if not largest <= torch.finfo(torch.float16 if precision == "fp16" else torch.float32).max:
        raise RecError(
            f"the table {table.name!r} has a value of size {largest:g}, which {precision} cannot hold",
            where="export.tables",
            remedy="Choose another precision, and run rec export. The checkpoint is kept.",
        )
    if precision == "fp16":
        return {"weight": weight.half()}
    # First-order weights are of another size than the vector. In one range, either could round to nothing.
    vectors, first_order = weight[:, : table.dim], weight[:, table.dim : table.dim + table.first_order]
    codes, scales = torch.empty(vectors.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for start in range(0, len(weight), _ROWS_AT_A_TIME):
        rows = slice(start, start + _ROWS_AT_A_TIME)
        scale = vectors[rows].abs().amax(1, keepdim=True) / _LARGEST_CODE
        scales[rows] = scale.clamp(min=torch.finfo().tiny)
        codes[rows] = (vectors[rows] / scales[rows]).round()
    return {"codes": codes, "scales": scales} | (
        {"first_order": first_order.contiguous()} if table.first_order else {}
    )


class StoredTable(nn.Module):
    """A table as its file holds it. Only the rows that are asked for are widened."""

    weight: Tensor | None
    codes: Tensor
    scales: Tensor
    first_order: Tensor | None

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("weight", "codes", "scales", "first_order"):
            self.register_buffer(name, tensors.get(name))

    @property
    def shape(self) -> tuple[int, int]:
        """As in training."""
        first = next(self.buffers())
        return len(first), self(torch.arange(0, device=first.device)).shape[1]

    def for_lookups(self) -> "Tensor | StoredTable":
        """The weight itself where it needs no widening, since look-ups in a tensor are faster."""
        return self.weight if self.weight is not None and self.weight.dtype == torch.float32 else self

    def with_rows(self, numbers: Tensor, rows: Mapping[str, Tensor]) -> "StoredTable":
        """A table in which some rows, given in order, are replaced. This one stays as it is."""
        tensors = dict(self.named_buffers())
        device = next(self.buffers()).device
        numbers, rows = numbers.to(device), {name: rows[name].to(device) for name in tensors}
        if self.shape[0] > _ROWS_AT_A_TIME and len(numbers) < _MOST_APART * self.shape[0]:
            return _ChangedTable(tensors, numbers, rows)
        return StoredTable({name: each.index_copy(0, numbers, rows[name]) for name, each in tensors.items()})

    def forward(self, ids: Tensor) -> Tensor:
        """[ids, width], laid out as in training."""
        if self.weight is not None:
            return embedding(ids, self.weight).float()
        rows = embedding(ids, self.codes).float() * embedding(ids, self.scales)
        if self.first_order is not None:
            rows = torch.cat([rows, embedding(ids, self.first_order)], dim=1)
        return pad(rows, (0, -rows.shape[1] % 4))


class _ChangedTable(StoredTable):
    """A table that earlier models may still be reading, with its changed rows kept apart from it."""

    numbers: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], numbers: Tensor, rows: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self.register_buffer("numbers", numbers)
        self.changed = StoredTable(rows)

    def for_lookups(self) -> StoredTable:
        return self

    def with_rows(self, numbers: Tensor, rows: Mapping[str, Tensor]) -> StoredTable:
        device, earlier = self.numbers.device, dict(self.changed.named_buffers())
        joined, places = torch.cat([self.numbers, numbers.to(device)]).unique(return_inverse=True)
        old_places, new_places = places.split([len(self.numbers), len(numbers)])
        merged = {name: each.new_empty(len(joined), each.shape[1]) for name, each in earlier.items()}
        for name, each in merged.items():
            each[old_places] = earlier[name]
            each[new_places] = rows[name].to(device)
        return StoredTable({name: self.get_buffer(name) for name in earlier}).with_rows(joined, merged)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.numbers[:-1], ids)
        is_changed = (self.numbers[places] == ids).unsqueeze(-1)
        return torch.where(is_changed, self.changed(places), super().forward(ids))
