"""The layers that turn the context, items and actions into tokens."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rec import RecError
from rec.nn import MLP, Jagged
from rec_models.transducer.config import ActionConfig, ChannelConfig, ContentMLPs, ProjectionConfig


def linear(width: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """The bias starts at zero, since it would otherwise outweigh the tables' small vectors."""
    layer = nn.Linear(width, outputs, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def gated_block(width: int, units: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        linear(width, units), _NormGate(units), linear(units, outputs), nn.LayerNorm(outputs)
    )


class _NormGate(nn.LayerNorm):
    """Multiplies its input by the sigmoid of the input's layer norm."""

    def forward(self, input: Tensor) -> Tensor:
        return input * super().forward(input).sigmoid()


class ContextTokens(nn.Module):
    """[rows, count * width] to [rows * count, dim], with a linear map for each of a row's tokens."""

    def __init__(self, count: int, width: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width, dim) * (2 / (width + dim)) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(count, dim))

    def forward(self, context: Tensor) -> Tensor:
        pairs = zip(context.split(self.weight.shape[1], dim=1), self.weight, strict=True)
        return (torch.stack([part @ weight for part, weight in pairs], dim=1) + self.bias).flatten(0, 1)


class _SharedProjection(nn.Module):
    def __init__(self, config: ProjectionConfig, width: int, dim: int) -> None:
        super().__init__()
        self.block = gated_block(width, config.units, dim)

    def forward(self, parts: Sequence[Jagged], context: Tensor | None) -> list[Tensor]:
        return [self.block(part.values) for part in parts]


class _RowProjection(nn.Module):
    def __init__(self, config: ProjectionConfig, width: int, dim: int, context_width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.context_dropout)
        self.summary = linear(context_width, config.units)
        self.matrix = linear(config.units, width * dim)
        self.matrix_norm = nn.LayerNorm([width, dim])
        self.bias = gated_block(config.units, config.units, dim)[:3]

    def forward(self, parts: Sequence[Jagged], context: Tensor) -> list[Tensor]:
        summary = self.summary(self.dropout(context))
        matrices = self.matrix_norm(self.matrix(summary).unflatten(1, self.matrix_norm.normalized_shape))
        biases = self.bias(summary)
        return [(x.padded()[0] @ matrices)[x.owners, x.positions] + x.spread(biases) for x in parts]


def projection(config: ProjectionConfig, width: int, dim: int, context_width: int) -> nn.Module:
    """A module from some sequences, and the rows' context, to the tokens of each sequence."""
    if not config.from_context:
        return _SharedProjection(config, width, dim)
    if not context_width:
        raise RecError("from_context needs a context", remedy="Set context to joined or separate.")
    return _RowProjection(config, width, dim, context_width)


class ItemTokens(nn.Linear):
    """The tokens of a history's items, in a model without candidates."""

    def __init__(self, width: int, dim: int) -> None:
        super().__init__(width, dim)
        nn.init.zeros_(self.bias)

    def forward(self, parts: Sequence[Jagged], context: Tensor | None) -> list[Tensor]:  # type: ignore[override]
        return [super().forward(parts[0].values)]


class ContentTokens(nn.Module):
    """The tokens of a history's items and of the candidates, which share one projection."""

    def __init__(self, config: ChannelConfig, items: int, candidates: int, context_width: int) -> None:
        """`items` and `candidates` are the widths of their features."""
        super().__init__()
        self.history_mlp = self.candidate_mlp = self.padding = None
        if isinstance(config.content, ContentMLPs):
            self.history_mlp = MLP(items, config.content.history)
            self.candidate_mlp = MLP(candidates, config.content.candidates)
            items, candidates = self.history_mlp.width, self.candidate_mlp.width
        fits = candidates >= items if config.content == "cut" else candidates == items
        if config.content == "pad" and (fits := candidates > items):
            self.padding = nn.Parameter(0.1 * torch.randn(candidates - items))
        if not fits:
            raise RecError(
                f"an item of the history has {items} numbers, and a candidate has {candidates}",
                where="content",
                remedy="cut needs candidates that are at least as wide, pad needs wider ones, and MLPs must "
                "end in one width.",
            )
        self._width = items if config.content == "cut" else candidates
        self.projection = projection(config.projection, self._width, config.dim, context_width)

    def forward(self, parts: Sequence[Jagged], context: Tensor | None) -> list[Tensor]:
        items, candidates = (part.values for part in parts)
        if self.history_mlp is not None and self.candidate_mlp is not None:
            items, candidates = self.history_mlp(items), self.candidate_mlp(candidates)
        if self.padding is not None:
            items = torch.cat([items, self.padding.expand(len(items), -1)], dim=1)
        alike = [parts[0].with_values(items), parts[1].with_values(candidates[:, : self._width])]
        tokens: list[Tensor] = self.projection(alike, context)
        return tokens


class ActionTokens(nn.Module):
    """A token for the actions on each item. That of a candidate, whose actions are unknown, is learned."""

    def __init__(self, config: ActionConfig, dim: int, context_width: int, *, for_candidates: bool) -> None:
        super().__init__()
        self._config = config
        masks = [*config.masks, *(config.watch_time.masks if config.watch_time else ())]
        self.masks = nn.Buffer(torch.tensor(masks), persistent=False)
        self.vectors = nn.Parameter(config.init_std * torch.randn(len(masks), config.dim))
        width = self.vectors.numel()
        self.unknown = nn.Parameter(config.init_std * torch.randn(width)) if for_candidates else None
        self.projection = projection(config.projection, width, dim, context_width)

    def forward(
        self, parts: Sequence[Jagged], numbers: Mapping[str, Tensor], context: Tensor | None
    ) -> list[Tensor]:
        bits = numbers[self._config.feature].long()
        if watch := self._config.watch_time:
            for threshold, mask in zip(watch.thresholds, watch.masks, strict=True):
                bits = bits | (numbers[watch.feature] >= threshold) * mask
        is_set = bits[:, None] & self.masks > 0
        actions = [parts[0].with_values((is_set[:, :, None] * self.vectors).flatten(1))]
        if self.unknown is not None:
            actions.append(parts[1].with_values(self.unknown.expand(len(parts[1].values), -1)))
        tokens: list[Tensor] = self.projection(actions, context)
        return tokens
