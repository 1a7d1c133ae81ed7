"""Updates of sharded tables by the rules that FBGEMM lacks on a device.

TorchRec still shards the tables and FBGEMM looks their rows up. The gradient stops at each kernel's output,
on the rank that holds the rows, and is applied from there with torch.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.nn import functional

from rec.model.optimizer import FusedKernel
from rec.train.cpu_optimizer import has_cpu_rule, options_of


def needs_row_updates(kernel: FusedKernel | None, device_type: str) -> bool:
    """FBGEMM's plain Adagrad takes no decay. On CPUs it has no Adam, and may ignore the row-wise decay."""
    if kernel is None or not has_cpu_rule(kernel):  # Only FBGEMM knows what any other option means.
        return False
    if kernel.name == "exact_adagrad":
        return kernel.lookup_decay > 0
    if kernel.name == "exact_row_wise_adagrad":
        return kernel.lookup_decay > 0 and device_type == "cpu"
    return kernel.name == "adam" and device_type == "cpu"


def fbgemm_arguments(kernel: FusedKernel, device_type: str) -> dict[str, Any]:
    """What FBGEMM's modules are built with, so that the tables learn by this kernel's rule."""
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

    if kernel.name == "adam" and needs_row_updates(kernel, device_type):
        return {"optimizer": EmbOptimType.EXACT_SGD}  # It keeps no state, and never sees a gradient.
    arguments = {"optimizer": EmbOptimType(kernel.name), **kernel.options}
    if kernel.name == "exact_row_wise_adagrad" and kernel.lookup_decay:
        arguments.setdefault("weight_decay_mode", WeightDecayMode.L2)
    return arguments


class RowUpdates:
    """Takes over the backward pass of the FBGEMM modules behind TorchRec's fused optimizers."""

    def __init__(self, kernel: FusedKernel, fused_optimizers: list[Any]) -> None:
        self._kernel = kernel
        self._states: dict[int, dict[str, Tensor]] = {}
        """The states of each local shard, by the address of its weights."""
        self.batches_done = 0
        for combined in fused_optimizers:
            for _, optimizer in combined.optimizers:
                optimizer._emb_module.register_forward_hook(self._intercept, with_kwargs=True)

    def adopt(self, weights: Any, states: Mapping[str, Any]) -> dict[str, Any]:
        """Train a table that FBGEMM keeps these states for. Gives all its states, sharded as it is."""
        if not weights.local_shards():
            return {}
        lacking = [name for name in self._kernel.state_names if name not in states]
        states = {**states, **{name: _zeros_like(weights) for name in lacking}}
        for shard, *parts in zip(*map(_in_order, [weights, *states.values()]), strict=True):
            if len(shard):
                self._states[shard.data_ptr()] = dict(zip(states, parts, strict=True))
        return states

    def _intercept(self, module: nn.Module, _: Any, inputs: dict[str, Any], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        output = output.detach().requires_grad_()
        output.register_hook(partial(self._learn, module, inputs))
        # On one rank the model gets this very tensor, and its hook that unscales and clips must run first.
        return output.view_as(output)

    @torch.no_grad()
    def _learn(self, module: Any, inputs: dict[str, Any], gradient: Tensor) -> None:
        """A module's ids are ordered by table, then by feature, then by row of the batch."""
        offsets, id_weights = inputs["offsets"], inputs.get("per_sample_weights")
        batch_size = (len(offsets) - 1) // len(module.feature_table_map)
        feature_counts = Counter(module.feature_table_map)
        first_bag = first_column = 0
        for table, weights in enumerate(module.split_embedding_weights()):
            features, width = feature_counts[table], weights.shape[1]
            bounds = offsets[first_bag : first_bag + features * batch_size + 1]
            own = slice(int(bounds[0]), int(bounds[-1]))
            if len(ids := inputs["indices"][own]):
                if module.pooling_mode.name == "NONE":
                    vectors, sources = gradient[own], torch.arange(len(ids), device=ids.device)
                else:
                    columns = gradient[:, first_column : first_column + features * width]
                    vectors, sources = (
                        torch.cat(columns.split(width, 1)),
                        torch.repeat_interleave(bounds.diff()),
                    )
                rows, sums = _sum_by_row(
                    ids, vectors, sources, None if id_weights is None else id_weights[own]
                )
                self._update(weights, rows, sums, module.get_learning_rate())
            first_bag += features * batch_size
            first_column += features * width

    def _update(self, weights: Tensor, rows: Tensor, gradient: Tensor, rate: float) -> None:
        kernel, states = self._kernel, self._states[weights.data_ptr()]
        own = {name: state.index_select(0, rows) for name, state in states.items()}
        options = options_of(kernel)
        vectors, eps = weights.index_select(0, rows), options["eps"]
        if kernel.name == "adam":
            beta1, beta2, time = options["beta1"], options["beta2"], self.batches_done + 1
            mean = own["momentum1"].lerp_(gradient, 1 - beta1) / (1 - beta1**time)
            square = own["momentum2"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**time)
            step = mean.div_(square.sqrt_().add_(eps)).add_(vectors, alpha=kernel.lookup_decay)
        else:
            gradient.add_(vectors, alpha=kernel.lookup_decay)
            sums, squares = own["momentum1"].view(len(rows), -1), gradient.square()
            sums += squares if kernel.name == "exact_adagrad" else squares.mean(1, keepdim=True)
            step = gradient.div_(sums.sqrt().add_(eps))
        weights.index_copy_(0, rows, vectors.sub_(step, alpha=rate))
        for name, state in states.items():
            state.index_copy_(0, rows, own[name])


def _sum_by_row(
    ids: Tensor, vectors: Tensor, sources: Tensor, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The distinct ids, and the sum of each one's gradients. Id `i` has `vectors[sources[i]] * scales[i]`.

    Unlike `index_add_` on a GPU, this adds in a fixed order, so a resumed run gives the same bits.
    """
    ids, order = ids.long().sort(stable=True)
    rows, counts = ids.unique_consecutive(return_counts=True)
    sums = functional.embedding_bag(
        sources.long()[order],
        vectors.float(),
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=None if scales is None else scales[order],
    )
    return rows, sums


def _zeros_like(weights: Any) -> Any:
    shards = [Shard(torch.zeros_like(shard.tensor), shard.metadata) for shard in weights.local_shards()]
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, weights.metadata())


def _in_order(tensor: Any) -> list[Tensor]:
    return [shard.tensor for shard in sorted(tensor.local_shards(), key=lambda x: x.metadata.shard_offsets)]
