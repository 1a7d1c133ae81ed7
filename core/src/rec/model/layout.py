"""Which features each of a model's groups holds, and the tables that they need."""

from collections.abc import Mapping, Sequence
from enum import Enum

from rec.errors import RecError, suggest
from rec.features.spec import FeatureSpec
from rec.model.tables import Table, plan_tables


class GroupKind(Enum):
    """The form in which a model takes a group of features."""

    FLAT = "flat"
    """[rows, width]: vectors and numbers side by side."""
    FIELDS = "fields"
    """[rows, fields, dim]: vectors of one width."""
    FIRST_ORDER = "first_order"
    """[rows, fields, outputs]: each id's own contribution to each output."""
    DENSE = "dense"
    """[rows, width]: numbers only, perhaps none."""


class Layout:
    """The sizes of a model's inputs, known before any data is read."""

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        kinds: Mapping[str, GroupKind],
        chosen: Mapping[str, Sequence[str]],
        outputs: int,
    ) -> None:
        """`kinds` are the groups that the model takes, and `chosen` those whose features the job lists."""
        self.specs = {spec.name: spec for spec in specs}
        self.kinds = dict(kinds)
        self._chosen = set(chosen)
        for group in chosen.keys() - kinds.keys():
            where = f"feature_groups.{group}"
            raise RecError("the model takes no such group", where=where, remedy=suggest(group, kinds))
        self.groups = {group: self._members(group, chosen.get(group)) for group in kinds}

        used = {name for names in self.groups.values() for name in names}
        self.unused = [name for name in self.specs if name not in used]
        first_order = {
            name: outputs
            for group, names in self.groups.items()
            for name in names
            if kinds[group] is GroupKind.FIRST_ORDER
        }
        self.tables: list[Table] = plan_tables([spec for spec in specs if spec.name in used], first_order)
        self._dims = {spec.name: table.dim for table in self.tables for spec in table.features}
        for group, kind in kinds.items():
            if kind is GroupKind.FIELDS:
                self._require_one_width(group)

    def dim(self, feature: str) -> int:
        """The width of one feature's vector, or of one item's in a sequence."""
        return self._dims.get(feature, self.specs[feature].value_dim)

    def width(self, group: str) -> int:
        """The width of a group's features side by side."""
        return sum(self.dim(name) for name in self.groups[group])

    def fields(self, group: str) -> tuple[int, int]:
        """How many vectors a group of fields has, and their width."""
        return len(self.groups[group]), self.dim(self.groups[group][0])

    def _members(self, group: str, listed: Sequence[str] | None) -> list[str]:
        kind, where = self.kinds[group], f"feature_groups.{group}"
        if listed is None:
            # Left to itself, a flat group takes a sequence as the mean of its items.
            listed = [
                spec.name for spec in self.specs.values() if kind is GroupKind.FLAT or not _misfit(spec, kind)
            ]
        else:
            for name in listed:
                if name not in self.specs:
                    raise RecError(
                        f"there is no feature {name!r}", where=where, remedy=suggest(name, self.specs)
                    )
                if listed.count(name) > 1:
                    raise RecError(f"{name!r} is listed twice", where=where, remedy="Remove one.")
                if reason := _misfit(self.specs[name], kind):
                    raise RecError(f"{name!r} {reason}", where=where, remedy="Take it out of this group.")
        if not listed and kind is not GroupKind.DENSE:
            raise RecError(
                f"the model's group {group!r} has no features",
                where=where if group in self._chosen else "features",
                remedy="It needs at least one id feature, or a raw one with boundaries.",
            )
        return list(listed)

    def _require_one_width(self, group: str) -> None:
        first, *others = self.groups[group]
        for name in others:
            if self.dim(name) != self.dim(first):
                raise RecError(
                    f"the model needs vectors of one width here, but {first!r} has embedding_dim "
                    f"{self.dim(first)} and {name!r} has {self.dim(name)}",
                    where=f"feature_groups.{group}",
                    remedy="Give them the same embedding_dim, or list the group's features.",
                )


def _misfit(spec: FeatureSpec, kind: GroupKind) -> str | None:
    if spec.is_sequence:
        return "is a sequence, and this group takes one vector per feature"
    if kind is GroupKind.DENSE and spec.embedding:
        return "has ids, and this group takes only numbers"
    if kind in (GroupKind.FIELDS, GroupKind.FIRST_ORDER) and not spec.embedding:
        return "is dense, and this group takes only features with ids"
    return None
