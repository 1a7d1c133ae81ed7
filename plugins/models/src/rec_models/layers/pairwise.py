"""The second-order term of a factorization machine (Rendle, 2010)."""

from typing import Any

import torch
from torch import Tensor


def pairwise_products(fields: Tensor) -> Tensor:
    """[rows, fields, dim] to [rows, dim]: the sum, over pairs of fields, of their elementwise product."""
    is_traced = torch.compiler.is_compiling() or torch._C._get_tracing_state()
    if is_traced or torch._C._are_functorch_transforms_active():
        return _products(fields, fields.sum(dim=1))
    products: Tensor = _PairwiseProducts.apply(fields)  # type: ignore[no-untyped-call]
    return products


def _products(fields: Tensor, sums: Tensor) -> Tensor:
    return 0.5 * (sums.square() - fields.square().sum(dim=1))


class _PairwiseProducts(torch.autograd.Function):
    """A field's slope is the sum of the others. That takes one pass over the fields, and autograd four."""

    @staticmethod
    def forward(context: Any, fields: Tensor) -> Tensor:
        sums = fields.sum(dim=1)
        context.save_for_backward(fields, sums)
        return _products(fields, sums)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        fields, sums = context.saved_tensors
        if torch.is_grad_enabled():  # A second derivative must know how the sums follow from the fields.
            sums = fields.sum(dim=1)
        # The gradient of a sum has a stride of 0, for which torch has no vector code.
        return torch.addcmul((gradient * sums)[:, None], gradient.contiguous()[:, None], fields, value=-1)
