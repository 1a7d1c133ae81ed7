"""Hard parameter sharing (Caruana, 1997)."""

from collections.abc import Mapping

from pydantic import PositiveInt
from torch import Tensor

from rec import Embedded, Layout, MultiTaskRank
from rec.nn import MLP, MLPConfig
from rec_models.multi_task.towers import TowerTask, towers


class SharedBottom(MultiTaskRank):
    """A multi-task model with one shared MLP, followed by a tower for each task.

    Feature group: `deep`.
    """

    class Config(MLPConfig, MultiTaskRank.Config):
        """The options of the bottom."""

        hidden_units: list[PositiveInt] = [256, 128]
        """The width of each shared layer. With an empty list, the tasks share only the embedding tables."""
        tasks: list[TowerTask] = []  # type: ignore[assignment]
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        self.bottom = MLP(inputs.width("deep"), config)
        self.towers = towers(self.bottom.width, config.tasks, outputs)

    def predict(self, features: Embedded) -> list[Tensor]:
        shared = self.bottom(features["deep"])
        return [tower(shared) for tower in self.towers]
