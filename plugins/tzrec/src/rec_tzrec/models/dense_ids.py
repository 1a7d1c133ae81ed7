"""Models whose `dense` group has ids too, which TorchEasyRec allows."""

from typing import Any

from rec import GroupKind
from rec_models.rank import dlrm, wukong


class DLRM(dlrm.DLRM):
    """`dlrm` whose `dense` group may hold any features. Groups: `sparse` and `dense`."""

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return super().groups(config) | {"dense": GroupKind.FLAT}


class Wukong(wukong.Wukong):
    """`wukong` whose `dense` group may hold any features. Groups: `sparse` and `dense`."""

    @classmethod
    def groups(cls, config: Any) -> dict[str, GroupKind]:
        return super().groups(config) | {"dense": GroupKind.FLAT}
