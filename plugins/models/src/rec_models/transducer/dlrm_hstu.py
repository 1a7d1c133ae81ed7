"""DLRM-HSTU (Zhai et al., 2024), and Ultra-HSTU, which has several histories."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from rec import Embedded, GroupKind, Layout
from rec.nn import MLP, MLPConfig
from rec_models.multi_task.candidates import CandidateRank
from rec_models.transducer.config import ChannelConfig, RowConfig
from rec_models.transducer.tokens import gated_block, linear
from rec_models.transducer.transducer import Transducer, context_group, numbers_of


class _Ranker(CandidateRank):
    """Multiplies each candidate's states by a vector of its own features, and predicts the tasks."""

    class Config(RowConfig, CandidateRank.Config):
        request_time: str | None = None
        """A feature with the time of the request. It may also be a sequence with a time for each candidate,
        and then the newest one according to `order` is used. By default, it is the time of the history's
        newest item."""
        candidate_units: PositiveInt = 256
        """The width of the hidden layer over a candidate's own features."""
        tower: MLPConfig = MLPConfig(hidden_units=[128], activation="silu")
        """The MLP that all tasks share before their output."""

        @property
        def histories(self) -> Sequence[ChannelConfig]:
            raise NotImplementedError

        @model_validator(mode="after")
        def _check_request_time(self) -> Self:
            if self.request_time and not any(each.times for each in self.histories):
                raise ValueError("request_time has no effect without times")
            return self

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return context_group(config)

    @classmethod
    def reads(cls, config: Any) -> list[str]:
        items = [name for each in config.histories for name in each.history]
        return [*super().reads(config), *items, *cls.unscaled(config)]

    @classmethod
    def unscaled(cls, config: Any) -> list[str]:
        return numbers_of(config, config.histories)

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        self.channels = nn.ModuleList(
            Transducer(x, config, inputs, config.candidates) for x in config.histories
        )
        dim, self._outputs = sum(each.dim for each in config.histories), list(outputs.values())
        self.candidate = gated_block(sum(map(inputs.dim, config.candidates)), config.candidate_units, dim)
        self.tower = MLP(dim, config.tower)
        self.output = linear(self.tower.width, sum(self._outputs))

    def predict(self, features: Embedded) -> list[Tensor]:
        candidates = self.candidates(features)
        states = torch.cat([channel(features, candidates) for channel in self.channels], dim=1)
        outputs = self.output(self.tower(states * self.candidate(candidates.values)))
        return list(outputs.split(self._outputs, dim=1))


class DLRMHSTU(_Ranker):
    """Scores a row's candidates by HSTU attention over a history of items, actions and times.

    Feature group: `context`.
    """

    class Config(ChannelConfig, _Ranker.Config):
        """The options of the history and its layers, and of the tasks."""

        @property
        def histories(self) -> Sequence[ChannelConfig]:
            return [self]


class UltraHSTU(_Ranker):
    """Works like `dlrm_hstu`, but reads several histories, each with its own layers.

    Feature group: `context`.
    """

    class Config(_Ranker.Config):
        """The options of the histories, and of the tasks."""

        channels: list[ChannelConfig] = Field(min_length=1)
        """One block for each history. A candidate's outputs from all channels are concatenated."""

        @property
        def histories(self) -> Sequence[ChannelConfig]:
            return self.channels
