"""Pareto-efficient weights for several losses (Lin et al., 2019)."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rec.runtime.world import World


def gradients_of(losses: Sequence[Tensor], layers: Sequence[nn.Parameter]) -> Tensor:
    """[losses, the layers' numbers]. No table's backward runs, so a fused optimizer updates nothing."""
    sizes = [each.numel() for each in layers]
    gradients = losses[0].new_zeros(len(losses), sum(sizes))
    for loss, row in zip(losses, gradients, strict=True):
        if layers and loss.requires_grad:
            found = torch.autograd.grad(loss, layers, retain_graph=True, materialize_grads=True)
            torch.cat([each.flatten().to(row.dtype) for each in found], out=row)
    return gradients


def pareto_weights(gradients: Tensor, floors: Sequence[float], world: World) -> list[float]:
    """Weights that sum to 1, are each at least their floor, and make the weighted gradient short.

    Every rank calls this with the gradients of its own rows, and gets the weights for all ranks' rows.
    """
    if world.size > 1:
        dist.all_reduce(gradients)
    products = (gradients.double() @ gradients.double().T).cpu()
    weights = torch.tensor(floors, dtype=torch.float64)
    spare = 1 - float(weights.sum())
    # A loss without a gradient would take all the weight, and then no task would learn from the batch.
    is_active = products.diagonal() > 0
    if not (is_active.any() and products.isfinite().all()):
        return (weights + spare / len(weights)).tolist()
    shortest = _shortest_mix(products[is_active][:, is_active], 1 - float(weights[~is_active].sum()))
    weights[is_active] += _onto_simplex(shortest - weights[is_active], spare)
    return weights.tolist()


def _shortest_mix(products: Tensor, total: float) -> Tensor:
    """The w of this sum that minimizes w'Pw, by a Lagrange multiplier. Equal gradients share evenly."""
    system = nn.functional.pad(products / products.trace(), (0, 1, 0, 1), value=1.0)
    system[-1, -1] = 0
    mix: Tensor = torch.linalg.pinv(system, hermitian=True)[:-1, -1]
    return mix * total


def _onto_simplex(point: Tensor, total: float) -> Tensor:
    """The nearest point that has this sum and no negative number."""
    shifts = (point.sort(descending=True).values.cumsum(0) - total) / torch.arange(1, len(point) + 1)
    return (point - shifts.max()).clamp(min=0)
