"""Deep Bayesian multi-target learning (Wang et al., 2019)."""

from collections.abc import Mapping
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from rec import Embedded, Layout, MultiTaskRank
from rec.nn import MLP, MLPConfig
from rec_models.layers.mask import MaskBlocks, MaskNetConfig
from rec_models.multi_task.experts import Mixture, MixtureConfig
from rec_models.multi_task.towers import TowerConfig, TowerTask


class RelatedTask(TowerTask):
    """A task that may build on earlier ones."""

    depends_on: list[str] | None = None
    """The earlier tasks whose last hidden layers this task takes as input. By default, the previous task."""
    relation: TowerConfig | None = None
    """The MLP over the task's own tower and the hidden layers of `depends_on`. By default, one layer of 64
    units if the task depends on any other."""


class DBMTL(MultiTaskRank):
    """A multi-task model with a shared bottom, in which a task also sees the tasks that it depends on.

    Feature group: `deep`.
    """

    class Config(MLPConfig, MultiTaskRank.Config):
        """The options of the bottom, and what comes before and after it."""

        hidden_units: list[PositiveInt] = [256, 128]
        """The width of each layer of the shared bottom MLP."""
        mask: MaskNetConfig | None = None
        """MaskNet blocks to apply before the shared bottom."""
        experts: MixtureConfig | None = None
        """A multi-gate mixture of experts to apply after the shared bottom."""
        tasks: list[RelatedTask] = []  # type: ignore[assignment]
        """The tasks that the model predicts, each listed after those that it depends on. By default, one for
        each of `data.label_fields`."""

        @model_validator(mode="after")
        def _check_order(self) -> Self:
            earlier: set[str] = set()
            for task in self.tasks:
                for name in task.depends_on or ():
                    if name not in earlier:
                        raise ValueError(f"{task.name!r} depends on {name!r}, which is not an earlier task")
                earlier.add(task.name)
            return self

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        width = inputs.width("deep")
        self.mask = MaskBlocks(width, config.mask) if config.mask else None
        self.bottom = MLP(width if self.mask is None else self.mask.width, config)
        self.mixture = (
            Mixture(self.bottom.width, len(config.tasks), config.experts) if config.experts else None
        )
        width = self.bottom.width if self.mixture is None else self.mixture.width

        branches: dict[str, Branch] = {}
        for task in config.tasks:
            causes = list(branches)[-1:] if task.depends_on is None else task.depends_on
            branches[task.name] = Branch(width, task, {name: branches[name].width for name in causes})
        self.names = list(branches)
        self.branches = nn.ModuleList(branches.values())
        self.outputs = nn.ModuleList(nn.Linear(each.width, outputs[name]) for name, each in branches.items())

    def predict(self, features: Embedded) -> list[Tensor]:
        shared = features["deep"]
        shared = self.bottom(shared if self.mask is None else self.mask(shared))
        by_task = [shared] * len(self.names) if self.mixture is None else self.mixture(shared)
        hidden: dict[str, Tensor] = {}
        for name, branch, own in zip(self.names, self.branches, by_task, strict=True):
            hidden[name] = branch(own, hidden)
        return [output(last) for output, last in zip(self.outputs, hidden.values(), strict=True)]


class Branch(nn.Module):
    """One task's tower, then its relation to its causes."""

    def __init__(self, width: int, task: RelatedTask, cause_widths: Mapping[str, int]) -> None:
        super().__init__()
        self.causes = list(cause_widths)
        self.tower = MLP(width, task.tower)
        relation = task.relation or (TowerConfig() if self.causes else TowerConfig(hidden_units=[]))
        self.relation = MLP(self.tower.width + sum(cause_widths.values()), relation)
        self.width = self.relation.width

    def forward(self, own: Tensor, earlier: Mapping[str, Tensor]) -> Tensor:
        """[rows, width] and the earlier tasks' results, to [rows, self.width]."""
        joined = torch.cat([self.tower(own), *(earlier[name] for name in self.causes)], dim=1)
        related: Tensor = self.relation(joined)
        return related
