"""Which optimizer trains which of the layers' parameters."""

import re

from torch import nn

from rec.errors import RecError
from rec.job.training import TrainConfig, group_name


def group_parameters(train: TrainConfig, head: nn.Module) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters of each optimizer in `train.optimizers` that trains layers."""
    left = {name: value for name, value in head.named_parameters() if value.requires_grad}
    groups = {}
    for index, group in enumerate(train.parameter_groups):
        names = [name for name in left if re.search(group.pattern, name)]
        if not names:
            raise RecError(
                f"{group.pattern!r} matches no parameter{' that earlier groups leave' if index else ''}",
                where=f"train.parameter_groups.{index}.pattern",
                remedy=f"Match some of: {', '.join(left)}." if left else "Remove this group.",
            )
        groups[group_name(index)] = {name: left.pop(name) for name in names}
    return groups | {"dense": left}
