"""A moving average of the layers' weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rec.checkpoint.checkpoint import Checkpoint

_TRAINING = "training."


class WeightAverage:
    """In a checkpoint the averages bear the layers' names, so that whatever reads it uses them.

    Without a `decay` it holds nothing. Buffers, such as batch norm's statistics, are averages already.
    """

    def __init__(self, head: nn.Module, decay: float | None) -> None:
        self._decay = decay or 0.0
        self._named = dict(head.named_parameters(remove_duplicate=False))
        trained = [weight for weight in head.parameters() if weight.requires_grad] if decay else []
        self._averages = {weight: weight.detach().clone() for weight in trained}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Corrected as Adam's moments are, so that the random initial weights have no share."""
        share = (1 - self._decay) / (1 - self._decay**step)
        for weight, average in self._averages.items():
            average.lerp_(weight, share)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for name, weight in self._named.items():
            if weight in self._averages:
                state |= {name: self._averages[weight], _TRAINING + name: weight.detach()}
        return state

    def restart(self) -> None:
        """Take the layers' present weights as the averages."""
        for weight, average in self._averages.items():
            average.copy_(weight.detach())

    def restore(self, checkpoint: Checkpoint) -> None:
        """Once the layers hold the checkpoint's weights. Averaging may have been turned on or off since."""
        self.restart()
        training = {_TRAINING + name: weight.detach() for name, weight in self._named.items()}
        if saved := {name: weight for name, weight in training.items() if name in checkpoint.entries}:
            checkpoint.load(saved)

    @torch.no_grad()
    def _swap(self) -> None:
        for weight, average in self._averages.items():
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
