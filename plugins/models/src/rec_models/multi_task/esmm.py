"""The entire-space multi-task model (Ma et al., 2018)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rec import Embedded, Layout, MultiTaskRank, RecError, TaskConfig
from rec.nn import MLPConfig
from rec_models.multi_task.towers import tower


class ESMMTask(TaskConfig):
    """The click, or the conversion."""

    tower: MLPConfig = MLPConfig()
    """The task's MLP, from the features to its output."""


class ESMM(MultiTaskRank):
    """Predicts clicks and conversions, and learns the conversion rate from all rows, not only from clicks.

    The first task's score is pCTR and the second's is pCTR x pCVR, so their ratio is pCVR, the probability of
    a conversion after a click.

    Feature group: `deep`.
    """

    class Config(MultiTaskRank.Config):
        """The two tasks, which share only the tables."""

        tasks: list[ESMMTask] = []  # type: ignore[assignment]
        """The click task, followed by the conversion task. By default, one for each of
        `data.label_fields`."""

    kinds = ("probability",)

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        _check_tasks(config.tasks, outputs)
        self.click, self.conversion = (tower(inputs.width("deep"), task.tower, 1) for task in config.tasks)

    def predict(self, features: Embedded) -> list[Tensor]:
        shared = features["deep"]
        click = self.click(shared)
        return [click, logit_of_product(click, self.conversion(shared))]


def logit_of_product(a: Tensor, b: Tensor) -> Tensor:
    """The logit of sigmoid(a) * sigmoid(b). The odds against are e^-a + e^-b + e^-(a+b)."""
    a, b = a.float(), b.float()
    return -torch.stack([-a, -b, -a - b]).logsumexp(dim=0)


def _check_tasks(tasks: list[ESMMTask], outputs: Mapping[str, int]) -> None:
    if len(tasks) != 2:
        remedy = "List the click, then the conversion."
        raise RecError(f"esmm takes two tasks, not {len(tasks)}", where="tasks", remedy=remedy)
    for index, task in enumerate(tasks):
        if outputs[task.name] != 1:
            what = f"esmm multiplies probabilities, and the loss of {task.name!r} does not take one logit"
            raise RecError(what, where=f"tasks.{index}", remedy="Use binary_cross_entropy or focal.")
    if tasks[1].space == (tasks[0].label or tasks[0].name):
        what = "esmm learns conversion from all rows, clicked or not"
        raise RecError(what, where="tasks.1.space", remedy="Remove it, or choose another model.")
