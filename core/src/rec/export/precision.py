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
        return len(next(self.buffers())), self(torch.arange(0)).shape[1]

    def forward(self, ids: Tensor) -> Tensor:
        """[ids, width], laid out as in training."""
        if self.weight is not None:
            return embedding(ids, self.weight).float()
        rows = embedding(ids, self.codes).float() * embedding(ids, self.scales)
        if self.first_order is not None:
            rows = torch.cat([rows, embedding(ids, self.first_order)], dim=1)
        return pad(rows, (0, -rows.shape[1] % 4))
