"""HSTU's attention over rows of tokens. Only the attention itself pads, in blocks of similar rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rec.nn import Jagged
from rec_models.transducer.config import TransducerConfig
from rec_models.transducer.tokens import linear

_WEIGHTS_AT_A_TIME = 2**24


@dataclass(frozen=True)
class Rows:
    """Each row's tokens: its context, its history from the oldest item on, and its candidates."""

    tokens: Jagged
    past: Tensor
    """[rows], on the CPU: how many of them come before the candidates."""

    def truncated(self, first: int, last: int) -> "Rows":
        """Of the tokens before the candidates, only so many of the first and of the last."""
        host = self.tokens.on_host()
        is_kept = (host.positions < first) | (host.positions >= host.spread(self.past) - last)
        return Rows(self.tokens.keep(is_kept), self.past.clamp(max=first + last))


class _Block(NamedTuple):
    tokens: Tensor
    """[rows, longest]: the index of each token. Padding repeats the first of the batch."""
    past: Tensor
    """[rows, 1, 1]"""
    keys: int
    """The most tokens that one of these rows has before its candidates."""


class Attention:
    """Which token sees which. The layers that have the same tokens share one."""

    def __init__(self, rows: Rows, config: TransducerConfig, context_tokens: int) -> None:
        self._config, self._context = config, context_tokens
        host, device = rows.tokens.on_host(), rows.tokens.values.device
        lengths = host.lengths.long()
        starts, order = lengths.cumsum(0) - lengths, lengths.argsort(descending=True, stable=True)
        self._blocks: list[_Block] = []
        padded_starts, done, size = torch.empty_like(starts), 0, 0
        while done < len(order):
            longest, keys = int(lengths[order[done]]), int(rows.past[order[done:]].max())
            own = order[done : done + max(1, _WEIGHTS_AT_A_TIME // max(1, config.num_heads * longest * keys))]
            places = torch.arange(longest)
            tokens = (starts[own, None] + places) * (places < lengths[own, None])
            indices, past = (x.to(device, non_blocking=True) for x in (tokens, rows.past[own, None, None]))
            self._blocks.append(_Block(indices, past, int(rows.past[own].max())))
            padded_starts[own] = size + longest * torch.arange(len(own))
            done, size = done + len(own), size + tokens.numel()
        self._unpadded = (host.spread(padded_starts) + host.positions).to(device, non_blocking=True)
        self._is_candidate = (host.positions >= host.spread(rows.past)).to(device, non_blocking=True)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [tokens, heads, width], and so is the result."""
        config = self._config
        queries = queries * (config.attention_scale or config.attention_dim**-0.5)
        # With several blocks, backward computes the weights again, so that only one block's are in memory.
        is_large = len(self._blocks) > 1 and torch.is_grad_enabled()
        parts = [
            checkpoint(self._attend, block, queries, keys, values, use_reentrant=False)
            if is_large
            else self._attend(block, queries, keys, values)
            for block in self._blocks
        ]
        attended = torch.cat(parts).index_select(0, self._unpadded)
        if not config.sparse_attention:
            # Candidates are no keys for each other, so the work grows only in step with their number.
            own = functional.silu((queries * keys).sum(2, keepdim=True))
            attended = attended + own * self._is_candidate[:, None, None] * values
        return attended / config.attention_divisor

    def _attend(self, block: _Block, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        def padded(per_token: Tensor, tokens: Tensor) -> Tensor:
            rows = per_token.index_select(0, tokens.flatten())
            return torch.unflatten(rows, 0, tokens.shape).transpose(1, 2)

        seen = block.tokens[:, : block.keys]
        weights = functional.silu(padded(queries, block.tokens) @ padded(keys, seen).mT)
        attended: Tensor = (weights * self._sees(block).unsqueeze(1)) @ padded(values, seen)
        return attended.transpose(1, 2).flatten(0, 1)

    def _sees(self, block: _Block) -> Tensor:
        """[rows, longest, keys]"""
        config, context, device = self._config, self._context, block.past.device
        key = torch.arange(block.keys, device=device)
        # All candidates stand in the place after the history.
        query = torch.arange(block.tokens.shape[1], device=device)[:, None].minimum(block.past)
        sees = key <= query
        if sparse := config.sparse_attention:
            is_near = (query - key < sparse.recent) | (key < max(sparse.first, context))
            return sees & (is_near | (query == block.past)) & (key < block.past)
        if config.window:  # The whole context counts as one place.
            sees = sees & (query - key.clamp(min=context - 1) <= config.window)
        return (sees | (query < context)) & (key < block.past)


class Layer(nn.Module):
    """Attention without a softmax, whose result is gated and added to the tokens."""

    def __init__(self, config: TransducerConfig) -> None:
        super().__init__()
        self._heads, width = config.num_heads, config.num_heads * config.value_dim
        self._widths = [width, width, *[config.num_heads * config.attention_dim] * 2]
        self.input_norm = nn.LayerNorm(config.dim, eps=1e-6)
        self.projection = linear(config.dim, sum(self._widths))
        self.output_norm = _HeadNorm(self._heads) if config.norm_by_head else nn.LayerNorm(width, eps=1e-6)
        self.dropout = nn.Dropout(config.dropout)
        self.output = linear(3 * width, config.dim, bias=False)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        gate, *others = self.projection(self.input_norm(tokens)).split(self._widths, dim=1)
        values, queries, keys = (each.unflatten(1, (self._heads, -1)) for each in others)
        gate, attended = functional.silu(gate), attention(queries, keys, values).flatten(1)
        joined = torch.cat([gate, attended, gate * self.output_norm(attended)], dim=1)
        updated: Tensor = tokens + self.output(self.dropout(joined))
        return updated


class _HeadNorm(nn.Module):
    """Normalizes each head apart, with one weight and one bias for each."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(heads)), nn.Parameter(torch.zeros(heads))

    def forward(self, values: Tensor) -> Tensor:
        heads = values.unflatten(1, (len(self.weight), -1))
        normalized = functional.layer_norm(heads, heads.shape[2:], eps=1e-6)
        return (normalized * self.weight[:, None] + self.bias[:, None]).flatten(1)
