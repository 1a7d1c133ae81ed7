"""The config's feature groups, under the names that rec's model has for them."""

from statistics import mode

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.layers import mlp
from rec_tzrec.convert.notes import Kind

_ENCODERS = {
    "din_encoder": "din",
    "multi_window_din_encoder": "multi_window_din",
    "simple_attention": "simple_attention",
    "pooling_encoder": "pooling",
    "self_attention_encoder": "self_attention",
}
_WITHOUT_QUERY = ("pooling", "self_attention")


class Groups:
    """A model takes the groups that it needs, and the histories that are encoded in them come along."""

    def __init__(self, model_config: Block, features: Features) -> None:
        self.chosen: dict[str, list[str]] = {}
        """The job's `feature_groups`."""
        self.sequences: list[Options] = []
        """The job's `model.sequences`."""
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

    def members(self, name: str) -> list[str]:
        if name not in self._blocks:
            remedy = f"Add it, or rename one of these: {', '.join(map(repr, self._blocks))}."
            raise self._config.error("feature_groups", f"the model needs the group {name!r}", remedy)
        self._used.add(name)
        self._blocks[name].find("group_type", str)  # In rec, the model says what a group's form is.
        return self._names(self._blocks[name])

    def of_one_width(self, name: str) -> list[str]:
        """Those of a group's features that have its commonest `embedding_dim`."""
        widths = {x: self._features.outputs.get(x, {}).get("embedding_dim") for x in self.members(name)}
        usual = mode(widths.values()) if widths else None
        if others := [x for x, width in widths.items() if width != usual]:
            reason = f"only vectors of one width are crossed, here {usual}, so not {', '.join(others)}"
            self._blocks[name].note(Kind.MODEL, "group_name", reason)
        return [x for x in widths if x not in others]

    def take(self, name: str, target: str) -> None:
        """Make the config's group `name` the job's group `target`."""
        self.chosen[target] = self.members(name)
        block = self._blocks[name]
        histories = {each.get("group_name", name): each for each in block.blocks("sequence_groups")}
        unused = dict(histories)
        for holder in block.blocks("sequence_encoders"):
            if key := holder.which(_ENCODERS):
                encoder = holder.block(key)
                wanted = encoder.get("input", "") or (next(iter(histories)) if len(histories) == 1 else "")
                if wanted not in histories:
                    remedy = f"Name one of the group's sequence_groups: {', '.join(map(repr, histories))}."
                    raise encoder.error("input", "this names no sequence group", remedy)
                unused.pop(wanted, None)
                length = encoder.find("max_seq_length", int) or None
                options = present({"max_length": length, "group": target})
                self.encode(self._names(histories[wanted]), _encoder(_ENCODERS[key], encoder), options)
        for history in unused.values():
            history.abandon(Kind.MODEL, "no encoder that rec has takes it")

    def encode(self, names: list[str], encoder: Options, options: Options) -> None:
        """Of these features, the sequences are the history and the others its query."""
        history = [name for name in names if name in self._features.sequences]
        query = [name for name in names if name not in history and encoder["type"] not in _WITHOUT_QUERY]
        self.sequences.append(
            present({"history": history, "query": query or None, "encoder": encoder}) | options
        )

    def leave_unused(self) -> None:
        for name, block in self._blocks.items():
            if name not in self._used:
                block.abandon(Kind.MODEL, f"the model takes no group {name!r}")

    def _names(self, block: Block) -> list[str]:
        return [name for name in block.all("feature_names", str) if name not in self._features.left_out]


def _encoder(kind: str, block: Block) -> Options:
    encoder: Options = {"type": kind}
    if kind in ("din", "multi_window_din"):
        encoder |= mlp(block.block("attn_mlp"))
    if kind == "multi_window_din":
        encoder["windows"] = block.all("windows_len", int)
    if kind == "pooling":
        encoder["method"] = block.get("pooling_type", "mean")
    if kind == "self_attention":
        encoder["attention_dim"] = block.get("multihead_attn_dim", 512)
        encoder |= {"num_heads": block.get("num_heads", 8), **block.given({"dropout": float})}
    return encoder
