"""Progressive layered extraction (Tang et al., 2020)."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from rec import Embedded, Layout, MultiTaskRank
from rec_models.multi_task.experts import ExpertConfig, Experts, Gate, GateConfig
from rec_models.multi_task.towers import TowerTask, towers


class LevelConfig(ExpertConfig):
    """One extraction network. Its MLP options are those of an expert."""

    experts_per_task: PositiveInt = 1
    """How many experts each task has to itself."""
    shared_experts: NonNegativeInt = 2
    """How many experts all tasks use."""
    shared: ExpertConfig | None = None
    """The MLP of a shared expert. By default, it has the options of a task's own expert."""

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.shared and (shared := self.shared.hidden_units[-1]) != (own := self.hidden_units[-1]):
            raise ValueError(f"experts must end in one width, but a task's has {own} and a shared {shared}")
        return self


class PLE(MultiTaskRank):
    """Progressive layered extraction: levels of shared and task-specific experts, then a tower for each task.

    Feature group: `deep`.
    """

    class Config(MultiTaskRank.Config):
        """The levels and the tasks."""

        levels: list[LevelConfig] = Field(
            [LevelConfig(hidden_units=[256]), LevelConfig(hidden_units=[128])], min_length=1
        )
        """The levels of experts (the paper's extraction networks), starting at the input. A single level
        gives the paper's CGC model."""
        tasks: list[TowerTask] = []  # type: ignore[assignment]
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        width = inputs.width("deep")
        self.levels = nn.ModuleList()
        for number, level in enumerate(config.levels, start=1):
            self.levels.append(Level(width, len(config.tasks), level, is_last=number == len(config.levels)))
            width = level.hidden_units[-1]
        self.towers = towers(width, config.tasks, outputs)

    def predict(self, features: Embedded) -> list[Tensor]:
        shared = features["deep"]
        by_task = [shared] * len(self.towers)
        for level in self.levels:
            by_task, shared = level(by_task, shared)
        return [tower(own) for tower, own in zip(self.towers, by_task, strict=True)]


class Level(nn.Module):
    """A task mixes its own experts with the shared ones. The shared path, while it goes on, mixes all."""

    def __init__(self, width: int, num_tasks: int, config: LevelConfig, *, is_last: bool) -> None:
        super().__init__()
        own, shared = config.experts_per_task, config.shared_experts
        self.task_experts = nn.ModuleList(Experts(width, own, config) for _ in range(num_tasks))
        self.shared_experts = Experts(width, shared, config.shared or config)
        self.task_gates = nn.ModuleList(Gate(width, own + shared, GateConfig()) for _ in range(num_tasks))
        self.shared_gate = None if is_last else Gate(width, num_tasks * own + shared, GateConfig())

    def forward(self, by_task: list[Tensor], shared: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each is [rows, width] before, and [rows, an expert's width] after."""
        common = self.shared_experts(shared)
        mixed, specific = [], []
        for values, experts, gate in zip(by_task, self.task_experts, self.task_gates, strict=True):
            own = experts(values)
            mixed.append(gate(values, own + common))
            specific += own
        return mixed, self.shared_gate(shared, specific + common) if self.shared_gate else None
