"""A linear layer that picks the faster of torch's two libraries for its products."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_PRODUCTS = 1 << 23
_ROWS_MULTIPLE = 64
"""oneDNN builds and keeps a kernel for each shape, so ever-changing counts of items are left out."""


class Linear(nn.Linear):
    """A drop-in replacement for `torch.nn.Linear` that is faster on AMD processors.

    torch computes float32 products with MKL, which runs there at half the speed of oneDNN. This layer sends
    large products to oneDNN.
    """

    def forward(self, input: Tensor) -> Tensor:
        return affine(input, self.weight, self.bias)


def affine(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias` with the same library that `Linear` would choose."""
    if _suits_onednn(inputs, weight):
        outputs: Tensor = OneDnnLinear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return outputs
    return nn.functional.linear(inputs, weight, bias)


def pad_rows(values: Tensor) -> Tensor:
    """Append rows of zeros to `values`, up to a number of rows that suits the faster matrix library."""
    # At most 16 sizes in each doubling, since oneDNN keeps half a megabyte for each shape.
    multiple = max(_ROWS_MULTIPLE, (1 << len(values).bit_length()) // 32)
    if not (lacking := -len(values) % multiple):
        return values
    return torch.cat([values, values.new_zeros(lacking, *values.shape[1:])])


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            _product(gradient, weight.T.contiguous()) if wanted[0] else None,
            _product(gradient.T, inputs.T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`. Strides other than those of a matrix or its transpose would be slow."""
    if torch.is_grad_enabled():  # A second derivative, which oneDNN's product lacks.
        return nn.functional.linear(left, right, bias)
    right = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def is_plain_cpu(*tensors: Tensor) -> bool:
    """Whether the tensors are float32 on a CPU, with no tracing or autocast, as a custom kernel needs."""
    return (
        not (
            torch.compiler.is_compiling() or torch._C._get_tracing_state() or torch.is_autocast_enabled("cpu")
        )
        and not torch._C._are_functorch_transforms_active()
        and all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
    )


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        is_plain_cpu(inputs, weight)
        and inputs.ndim == 2
        and len(inputs) * weight.numel() >= _LEAST_PRODUCTS
        and len(inputs) % _ROWS_MULTIPLE == 0
        and bool(torch.backends.mkldnn.enabled)
        and _is_amd()
    )


@cache
def _is_amd() -> bool:
    if platform.system() != "Linux" or not torch.backends.mkldnn.is_available():
        return False
    with Path("/proc/cpuinfo").open() as description:
        return "AuthenticAMD" in description.read(1024)
