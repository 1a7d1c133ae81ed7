"""Dynamic routing from a history's items to a few interests."""

from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from rec import Config
from rec.nn import Jagged

# Positions this far apart start from the same logits.
LOGIT_PERIOD = 64


class CapsuleConfig(Config):
    """How the history's items are grouped into interests by dynamic routing."""

    max_k: PositiveInt = 5
    """The most interests that a user has."""
    const_caps_num: bool = False
    """Give every user `max_k` interests. Otherwise their number is log2 of the history's length, and at least
    one."""
    max_seq_len: PositiveInt | None = None
    """How many of the newest items are routed. By default, all."""
    high_dim: PositiveInt = 64
    """The width of an interest's vector."""
    num_iters: PositiveInt = 3
    """The number of routing iterations."""
    routing_logits_scale: PositiveFloat = 20.0
    """Each iteration adds the cosine of an item and an interest, times this number, to their routing
    logit."""
    routing_init_method: Literal["normal", "zeros"] = "normal"
    """How the routing logits are initialized. With `zeros`, all of a user's interests come out alike."""
    routing_logits_stddev: PositiveFloat = 1.0
    """The standard deviation of the initial logits with `routing_init_method: normal`."""
    squash_pow: PositiveFloat = 1.0
    """The exponent of the squash function: an interest's vector of length n is scaled to the length (n² / (1
    + n²)) raised to this power."""

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        for option, has_effect, needs in [
            ("routing_logits_stddev", self.routing_init_method == "normal", "with logits of zero"),
            ("routing_logits_scale", self.num_iters > 1, "with one round"),
        ]:
            if not has_effect and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option} has no effect {needs}")
        return self


class Capsules(nn.Module):
    """A history to its interests: at least one for each row, which is zero if the row is empty."""

    first_logits: Tensor

    def __init__(self, width: int, config: CapsuleConfig) -> None:
        super().__init__()
        self.config = config
        self.bilinear = nn.Linear(width, config.high_dim, bias=False)
        # Drawn once, so that a history always gives the same interests, and alike on every rank.
        noise = torch.randn(LOGIT_PERIOD, config.max_k, generator=torch.Generator().manual_seed(0))
        spread = config.routing_logits_stddev if config.routing_init_method == "normal" else 0.0
        self.register_buffer("first_logits", noise * spread)

    def forward(self, history: Jagged) -> Jagged:
        config = self.config
        history = history.head(config.max_seq_len)
        items = self.bilinear(history.values)
        lengths, places = history.on_host().lengths, torch.arange(config.max_k)
        is_used_on_host = (
            (lengths.unsqueeze(1) >= 2.0 ** (places + 1)) | (places == 0) | config.const_caps_num
        )
        is_used = is_used_on_host.to(items.device, non_blocking=True)

        def gathered(logits: Tensor) -> Tensor:
            shares = logits.softmax(1).unsqueeze(2) * items.unsqueeze(1)
            sums = Jagged(shares.flatten(1), history.lengths).sum()
            return sums.view(len(sums), config.max_k, config.high_dim)

        logits = self.first_logits[history.positions % LOGIT_PERIOD]
        logits = logits.masked_fill(~history.spread(is_used), -torch.inf)
        with torch.no_grad():
            directions = functional.normalize(items, dim=1).unsqueeze(1)
            for _ in range(config.num_iters - 1):
                interests = history.spread(functional.normalize(gathered(logits), dim=2))
                logits = logits + config.routing_logits_scale * (interests * directions).sum(2)

        used = is_used_on_host.flatten().nonzero()[:, 0].to(items.device, non_blocking=True)
        interests = gathered(logits).flatten(0, 1).index_select(0, used)
        squares = interests.square().sum(1, keepdim=True) + 1e-12
        squashed = interests * squares.rsqrt() * (squares / (1 + squares)) ** config.squash_pow
        return Jagged(squashed, is_used.sum(1))
