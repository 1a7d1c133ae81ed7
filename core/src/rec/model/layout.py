"""Which features each of a model's groups holds, and the tables that they need."""

from collections.abc import Mapping, Sequence
from enum import Enum

from rec.embedding.tables import Table, plan_tables
from rec.errors import RecError, suggest
from rec.features.engine.wiring import Side
from rec.features.spec import FeatureSpec
from rec.model.dropout import DropoutConfig
from rec.model.encoder import SequenceConfig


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
    ENCODED = "encoded"
    """[rows, width]: only the vectors of the model's `sequences`, perhaps none."""


class Layout:
    """The sizes of a model's inputs, known before any data is read."""

    def __init__(
        self,
        specs: Sequence[FeatureSpec],
        kinds: Mapping[str, GroupKind],
        chosen: Mapping[str, Sequence[str]],
        outputs: int,
        sequences: Sequence[SequenceConfig] = (),
        sides: Mapping[str, Side] | None = None,
        history: Sequence[str] = (),
        item_groups: Sequence[str] = ("item",),
        named: Sequence[str] = (),
        dropout: DropoutConfig | None = None,
    ) -> None:
        """`kinds` are the groups that the model takes, and `chosen` those whose features the job lists.

        A retrieval model's features have `sides`, and it may read those of a `history` by name. Its
        `item_groups` are the item's. Any model may read the `named` features.
        """
        self.sides, self.history, self._item_groups = sides or {}, list(history), item_groups
        self.specs = {spec.name: spec for spec in specs}
        self.kinds = dict(kinds)
        self._chosen, self._named = set(chosen), {*history, *named}
        for name in named:
            self._require_feature(name, "model")
        for group in chosen.keys() - kinds.keys():
            where = f"feature_groups.{group}"
            raise RecError("the model takes no such group", where=where, remedy=suggest(group, kinds))
        # An encoded history stands in its group like a feature, under a name of this form.
        self.sequences = {f"{'+'.join(each.history)} [{index}]": each for index, each in enumerate(sequences)}
        for index, sequence in enumerate(sequences):
            self._check_sequence(sequence, f"model.sequences.{index}")
        for name in history:
            self._require_feature(name, "model.history")
            if not self.specs[name].is_sequence:
                remedy = "Give it a sequence_length."
                raise RecError(f"{name!r} is not a sequence", where="model.history", remedy=remedy)
        self.groups = {group: self._members(group, chosen.get(group)) for group in kinds}

        used = {name for names in (*self.groups.values(), self._named) for name in names}
        used |= {name for sequence in sequences for name in (*sequence.query, *sequence.history)}
        self.unused = [name for name in self.specs if name not in used]
        first_order = {
            name: outputs
            for group, names in self.groups.items()
            for name in names
            if kinds[group] is GroupKind.FIRST_ORDER
        }
        self.tables: list[Table] = plan_tables([spec for spec in specs if spec.name in used], first_order)
        self._dims = {spec.name: table.dim for table in self.tables for spec in table.features}
        self.number_vectors = [spec for spec in specs if spec.number_vector and spec.name in used]
        self._dims |= {spec.name: spec.number_vector[1] for spec in specs if spec.number_vector}
        for name, sequence in self.sequences.items():
            self._dims[name] = sequence.encoder.component.width(
                sequence.encoder, *self.encoder_inputs(sequence)
            )
        for group, kind in kinds.items():
            if kind is GroupKind.FIELDS:
                self._require_one_width(group)
        self.dropout = dropout
        self.dropped_groups = self._dropped_groups(dropout) if dropout else []

    def dim(self, feature: str) -> int:
        """The width of one feature's vector, or of one item's in a sequence.

        A dense feature with no `default_value` has one number more than its `value_dim`: 1 if it is missing.
        """
        return self._dims.get(feature) or self.specs[feature].dense_width

    def width(self, group: str) -> int:
        """The width of a group's features side by side."""
        return sum(self.dim(name) for name in self.groups[group])

    def is_listed(self, group: str) -> bool:
        """Whether the job lists the group's features, instead of leaving it all that fit."""
        return group in self._chosen

    def fields(self, group: str) -> tuple[int, int]:
        """How many vectors a group of fields has, and their width."""
        return len(self.groups[group]), self.dim(self.groups[group][0])

    def encoder_inputs(self, sequence: SequenceConfig) -> tuple[int, int]:
        """The width of an encoder's query, and the width of one of its items."""
        return sum(map(self.dim, sequence.query)), sum(map(self.dim, sequence.history))

    def lead_of(self, history: Sequence[str]) -> str:
        """The sequence that says which items a history has: its first with ids, or else its first."""
        return next((name for name in history if self.specs[name].embedding), history[0])

    def _dropped_groups(self, dropout: DropoutConfig) -> list[str]:
        where = "model.variational_dropout"
        several = [group for group, names in self.groups.items() if len(names) > 1]
        for group in (group for group in dropout.groups or () if group not in several):
            what = f"the model has no group {group!r} of several features"
            raise RecError(what, where=f"{where}.groups", remedy=suggest(group, several))
        if not several:
            raise RecError("no group has several features to rank", where=where, remedy="Remove it.")
        return [group for group in several if group in (dropout.groups or several)]

    def _check_sequence(self, sequence: SequenceConfig, where: str) -> None:
        for key, names in (("history", sequence.history), ("query", sequence.query)):
            for name in names:
                self._require_feature(name, f"{where}.{key}")
                if self.specs[name].is_sequence != (key == "history"):
                    what = f"{name!r} is {'not ' * (key == 'history')}a sequence"
                    remedy = "A history's features have a sequence_length, and a query's have none."
                    raise RecError(what, where=f"{where}.{key}", remedy=remedy)
        if sequence.encoder.component.takes_query != bool(sequence.query):
            what = f"the encoder {sequence.encoder.type} {'takes no' if sequence.query else 'needs a'} query"
            remedy = "Remove it." if sequence.query else "List the candidate's features under query."
            raise RecError(what, where=where, remedy=remedy)
        if self._group_of(sequence) not in (takers := self._takers()):
            remedy = suggest(sequence.group or "", takers) or "Choose a model with a flat group."
            if self.sides and not sequence.group:
                remedy = "The model has no group for the user. If this is the item's, set group: item."
            raise RecError(
                "no such group of the model can take an encoded history", where=where, remedy=remedy
            )

    def _takers(self) -> list[str]:
        preferred = (GroupKind.ENCODED, GroupKind.FLAT, GroupKind.DENSE)
        return [group for kind in preferred for group in self.kinds if self.kinds[group] is kind]

    def _group_of(self, sequence: SequenceConfig) -> str | None:
        # In a retrieval model, the item's tower takes a history only when told to.
        takers = (x for x in self._takers() if not self.sides or x not in self._item_groups)
        return sequence.group or next(takers, None)

    def _require_feature(self, name: str, where: str) -> None:
        if name not in self.specs:
            raise RecError(f"there is no feature {name!r}", where=where, remedy=suggest(name, self.specs))

    def _members(self, group: str, listed: Sequence[str] | None) -> list[str]:
        kind, where = self.kinds[group], f"feature_groups.{group}"
        side = "item" if group in self._item_groups else "user"
        vectors = [name for name, each in self.sequences.items() if self._group_of(each) == group]
        # A group that lists a sequence which is encoded alone has the encoded vector in that place.
        vector_of = {each[0]: name for name in vectors if len(each := self.sequences[name].history) == 1}
        if listed is None:
            # Left to itself, a flat group takes a sequence that nothing encodes as the mean of its items.
            encoded = {name for sequence in self.sequences.values() for name in sequence.history}
            listed = [
                name
                for name, spec in self.specs.items()
                if (name not in encoded if kind is GroupKind.FLAT else _joins_by_default(spec, kind))
                and name not in self._named
                and self.sides.get(name, side) == side
            ]
        else:
            for name in listed:
                self._require_feature(name, where)
                if listed.count(name) > 1:
                    raise RecError(f"{name!r} is listed twice", where=where, remedy="Remove one.")
                if name not in vector_of and (reason := _misfit(self.specs[name], kind)):
                    raise RecError(f"{name!r} {reason}", where=where, remedy="Take it out of this group.")
        listed = list(dict.fromkeys([*(vector_of.get(name, name) for name in listed), *vectors]))
        if not listed and kind not in (GroupKind.DENSE, GroupKind.ENCODED):
            raise RecError(
                f"the model's group {group!r} has no features",
                where=where if group in self._chosen else "features",
                remedy=f"Give it a feature that reads {side}:<column>."
                if self.sides
                else "It needs at least one id feature, or a raw one with boundaries.",
            )
        return listed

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


def _joins_by_default(spec: FeatureSpec, kind: GroupKind) -> bool:
    """A number that has a vector is a field, so it is not among the plain numbers too."""
    return not _misfit(spec, kind) and not (kind is GroupKind.DENSE and spec.number_vector)


def _misfit(spec: FeatureSpec, kind: GroupKind) -> str | None:
    if kind is GroupKind.ENCODED:
        return "is a feature, and this group takes only what model.sequences encodes"
    if spec.is_sequence:
        return "is a sequence, which only model.sequences can turn into one vector"
    if kind is GroupKind.DENSE and spec.embedding:
        return "has ids, and this group takes only numbers"
    if kind is GroupKind.FIELDS and not (spec.embedding or spec.number_vector):
        return "is dense, and this group takes only features with ids or a number_vector"
    if kind is GroupKind.FIRST_ORDER and not spec.embedding:
        return "is dense, and this group takes only features with ids"
    return None
