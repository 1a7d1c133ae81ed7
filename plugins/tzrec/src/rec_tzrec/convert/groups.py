"""The config's feature groups, under the names that rec's model has for them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import count

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.encoders import ENCODERS, WITHOUT_QUERY, encoder_of, with_padding
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.tables import TheirTable

_ENCODERS = "_group_name_to_seq_encoders"
_BASE = "__BASE__"
_WIDE, _SEQUENCES = "WIDE", ("SEQUENCE", "JAGGED_SEQUENCE")


class Groups:
    """A model takes the groups that it needs, and the histories that are encoded in them come along.

    A feature of rec has one table. Where TorchEasyRec gives it several, as in a wide and a deep group, the
    first group that is taken has the feature itself, and each other has a copy under a new name.
    """

    def __init__(self, model_config: Block, features: Features, sampled: Collection[str] = ()) -> None:
        """`sampled` are the columns that a sampler of negatives gives."""
        self.chosen: dict[str, list[str]] = {}
        """The job's `feature_groups`."""
        self.sequences: list[Options] = []
        """The job's `model.sequences`."""
        self.wide_dim = 4
        """The width of a wide group's vectors."""
        self.wide_init: Options | None = None
        """How they start, if not as the feature's other vectors do."""
        self.sources: dict[str, str] = {}
        """The config's name for each of the job's groups that was taken whole."""
        self.tables: dict[str, TheirTable] = {}
        """By the job's names for the features that the model has taken."""
        self.all_tables: set[TheirTable] = set()
        """These also include the tables that a checkpoint has, and that no score depends on."""
        self.encoder_sources: list[str] = []
        """For each of `sequences`, the key of its encoder in a checkpoint."""
        self.unused_encoders: list[str] = []
        self._sampled = set(sampled)
        self._users: dict[tuple[str, TheirTable], str] = {}
        self._config, self._features = model_config, features
        self._blocks: dict[str, Block] = {}
        for block in model_config.blocks("feature_groups"):
            if self._blocks.setdefault(block.require("group_name", str), block) is not block:
                raise block.error("group_name", "an earlier group has this name", "Rename one.")
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._blocks

    def first_of(self, *names: str) -> str:
        """The first of these that there is, or else the config's first group."""
        if not self._blocks:
            raise self._config.error("feature_groups", "the model has no group of features", "Add one.")
        return next(name for name in (*names, *self._blocks) if name in self._blocks)

    def members(self, name: str, owner: str = "") -> list[str]:
        """The job's names for a group's features. `owner` is the key of a tower with tables of its own."""
        if name not in self._blocks:
            remedy = f"Add it, or rename one of these: {', '.join(map(repr, self._blocks))}."
            raise self._config.error("feature_groups", f"the model needs the group {name!r}", remedy)
        self._used.add(name)
        return self._with_tables(self._blocks[name], self._blocks[name], owner)

    def take(self, name: str, target: str, owner: str = "") -> None:
        """Make the config's group `name` the job's group `target`."""
        self.chosen[target], self.sources[target] = self.members(name, owner), name
        block = self._blocks[name]
        if _last(block, "group_type") not in _SEQUENCES:
            for feature in self.chosen[target]:
                self._pool(feature, target, block)
        histories = {each.get("group_name", name): each for each in block.blocks("sequence_groups")}
        unused = dict(histories)
        for index, holder in enumerate(block.blocks("sequence_encoders")):
            if key := holder.which(ENCODERS):
                encoder = holder.block(key)
                wanted = encoder.get("input", "") or (next(iter(histories)) if len(histories) == 1 else "")
                if wanted not in histories:
                    remedy = f"Name one of the group's sequence_groups: {', '.join(map(repr, histories))}."
                    raise encoder.error("input", "this names no sequence group", remedy)
                unused.pop(wanted, None)
                length = encoder.find("max_seq_length", int) or None
                options = present({"max_length": length, "group": target})
                names = self._with_tables(histories[wanted], block, owner)
                source = f"{_home(owner)}.{_ENCODERS}.{name}.{index}"
                self.encode(names, encoder_of(ENCODERS[key], encoder), options, source)
        for history in unused.values():
            history.abandon(Kind.MODEL, "no encoder that rec has takes it")

    def encode(self, names: list[str], encoder: Options, options: Options, source: str) -> None:
        """Of these features, the sequences are the history and the others its query.

        `source` is the key of the encoder in a checkpoint.
        """
        self.encoder_sources.append(source)
        history = [name for name in names if name in self._features.sequences]
        query = [name for name in names if name not in history and encoder["type"] not in WITHOUT_QUERY]
        outputs = self._features.outputs
        for name in (name for name in query if outputs.get(name, {}).get("weighted")):
            what = f"TorchEasyRec ignores the weights of {self.original(name)!r} in a query, and rec does not"
            self._config.note(Kind.MODEL, "feature_groups", what)
        encoder = with_padding(encoder, [outputs.get(x, {}) for x in query], [outputs[x] for x in history])
        self.sequences.append(
            present({"history": history, "query": query or None, "encoder": encoder}) | options
        )

    def finish(self, parts: Options) -> None:
        """List the groups that these parts of the job have not taken, and name the features' tables."""
        for name, block in self._blocks.items():
            if name not in self._used:
                for each in (block, *block.blocks("sequence_groups")):
                    self.all_tables |= {self._table(x, each, block, "") for x in self._names(each)}
                self.unused_encoders.append(f"{_home('')}.{_ENCODERS}.{name}")
                block.abandon(Kind.LEARNING, f"the model takes no group {name!r}")
        self._features.remove_copies(keep={*_words([self.chosen, self.sequences, parts])})
        read = {*_words([self.chosen, self.sequences, parts["model"]])}
        # Every feature of a retrieval job belongs to a tower, which would then ask for its columns.
        if "retrieval" in parts and (unread := self._features.remove_unread(keep=read)):
            reason = f"no tower reads these features, so they are left out: {', '.join(unread)}"
            self._config.note(Kind.RUNTIME, "feature_groups", reason)
        self._name_tables()

    def original(self, name: str) -> str:
        """The config's name for one of the job's features."""
        return self._features.original(name)

    def unused(self) -> list[str]:
        """The config's groups that the model does not read."""
        return [name for name in self._blocks if name not in self._used]

    def joined(self) -> list[str]:
        """The config's flat groups of several features that the model reads, but not as a group."""
        return [
            name
            for name, block in self._blocks.items()
            if name in self._used - {*self.sources.values()}
            and _last(block, "group_type") not in _SEQUENCES
            and len(self._names(block)) > 1
        ]

    def _names(self, block: Block) -> list[str]:
        return [name for name in block.all("feature_names", str) if name not in self._features.left_out]

    def _pool(self, name: str, target: str, block: Block) -> None:
        """In a flat group, TorchEasyRec pools all the ids of a sequence as one bag."""
        if name not in self._features.sequences or not self.tables[name].name:
            return
        feature = self._features.outputs[name]
        method = feature.get("pooling", "sum")
        if method == "mean" and feature.get("value_dim", 1) != 1:
            what = f"rec averages the items of {self.original(name)!r}, and TorchEasyRec all their ids"
            block.note(Kind.MODEL, "feature_names", what)
        self.encode([name], {"type": "pooling", "method": method}, {"group": target}, source="")

    def _with_tables(self, block: Block, parent: Block, owner: str) -> list[str]:
        """The job's names for the features of a group, which is `parent` or one of its sequence groups."""
        names = []
        for name in self._names(block):
            table = self._table(name, block, parent, owner)
            if name in self._features.outputs and (name, table) not in self._users:
                self._add_user(name, table, is_wide=_last(block, "group_type") == _WIDE)
            names.append(self._users.get((name, table), name))
        return names

    def _add_user(self, feature: str, table: TheirTable, *, is_wide: bool) -> None:
        """Give the table to the feature, or to a copy if the feature already has one."""
        is_query = table.is_sequence and feature not in self._features.sequences
        suffix = "wide" if is_wide else "query" if is_query else "copy"
        user = self._features.add_copy(feature, suffix) if feature in self.tables else feature
        self._users[feature, table], self.tables[user] = user, table
        self.all_tables.add(table)
        if is_wide and table.name:
            self._features.outputs[user] |= present({"embedding_dim": self.wide_dim, "init": self.wide_init})

    def _table(self, feature: str, block: Block, parent: Block, owner: str) -> TheirTable:
        kind = _last(block, "group_type")
        suffix = _last(block, "embedding_name_suffix") or _last(parent, "embedding_name_suffix")
        if not (name := self._features.their_table(feature)):
            return TheirTable(_home(owner))
        return TheirTable(
            _home(owner),
            is_sequence=block is not parent or kind in _SEQUENCES,
            data_group="__NEG__" if self._sampled & self._features.columns(feature) else _BASE,
            name="_".join(filter(None, [name, "wide" * (kind == _WIDE), suffix])),
        )

    def _name_tables(self) -> None:
        """Features share a table in the job exactly where they do in TorchEasyRec."""
        features = self._features
        sharing: dict[TheirTable, list[Options]] = defaultdict(list)
        for name, feature in features.outputs.items():
            if table := features.their_table(features.original(name)):
                unused = TheirTable(_home(""), name in features.sequences, _BASE, table)
                sharing[self.tables.get(name, unused)].append(feature)
        taken = set(features.outputs)
        for theirs, users in sharing.items():
            if len(users) > 1 or "embedding_name" in users[0]:
                names = (theirs.name + (f"_{number}" if number > 1 else "") for number in count(1))
                taken.add(name := next(each for each in names if each not in taken))
                for feature in users:
                    feature["embedding_name"] = name


def _home(owner: str) -> str:
    return f"{owner}.embedding_group".lstrip(".")


def _last(block: Block, key: str) -> str:
    return "".join(block.all(key, str)[-1:])


def _words(options: object) -> Iterator[str]:
    """All the text among the values of a part of a job."""
    if isinstance(options, str):
        yield options
    elif isinstance(options, dict | list):
        for value in options.values() if isinstance(options, dict) else options:
            yield from _words(value)
