"""Models whose `dense` group has ids too, which TorchEasyRec allows."""

from typing import Any

from rec import GroupKind
from rec_models.rank import dlrm, wukong


class DLRM(dlrm.DLRM):
    """Works like `dlrm`, but its `dense` group may hold any features.

    Feature groups: `sparse` and `dense`.
    """

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return super().groups(config) | {"dense": GroupKind.FLAT}


class Wukong(wukong.Wukong):
    """Works like `wukong`, but its `dense` group may hold any features.

    Feature groups: `sparse` and `dense`.
    """

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return super().groups(config) | {"dense": GroupKind.FLAT}
