"""Multi-gate mixture of experts (Ma et al., 2018)."""

from collections.abc import Mapping

from torch import Tensor

from rec import Embedded, Layout, MultiTaskRank
from rec_models.multi_task.experts import Mixture, MixtureConfig
from rec_models.multi_task.towers import TowerTask, towers


class MMoE(MultiTaskRank):
    """A multi-gate mixture of experts: each task's tower takes its own mixture of shared expert MLPs.

    Feature group: `deep`.
    """

    class Config(MixtureConfig, MultiTaskRank.Config):
        """The options of the experts and their gates."""

        tasks: list[TowerTask] = []  # type: ignore[assignment]
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        self.mixture = Mixture(inputs.width("deep"), len(config.tasks), config)
        self.towers = towers(self.mixture.width, config.tasks, outputs)

    def predict(self, features: Embedded) -> list[Tensor]:
        mixed = self.mixture(features["deep"])
        return [tower(own) for tower, own in zip(self.towers, mixed, strict=True)]
