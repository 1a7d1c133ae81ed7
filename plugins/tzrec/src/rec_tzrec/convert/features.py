"""The `features` of a job."""

import math
import os
import re
from collections.abc import Collection
from copy import deepcopy
from itertools import count

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.bucketizers import BUCKETIZERS, settle_bucketizer
from rec_tzrec.convert.locations import Locations
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.tables import number_options, shardings_of, table_options, zch_of
from rec_tzrec.fg_json.dialect import FARM_HASH_SWITCH

_HASHED = {"hash_bucket_size", "zch"}
_NUMBERS: Options = {"normalizer": str, "boundaries": [float]}
_TEXT: Options = {"hash_bucket_size": int, "vocab_list": [str], "vocab_dict": {str: int}}
_IDS: Options = _TEXT | {"num_buckets": int}
_HITS: Options = {"need_discrete": bool} | _IDS | _NUMBERS
# The options that keep their names. Each is of a type, a [repeated] type or a {map}.
_TYPES: dict[str, Options] = {
    "id": {"expression": str, "weighted": bool} | _IDS,
    "raw": {"expression": str} | _NUMBERS,
    "combo": {"expression": [str]} | _TEXT,
    "lookup": {"map": str, "key": str, "combiner": str, "need_key": bool, "value_separator": str} | _HITS,
    "match": {"nested_map": str, "pkey": str, "skey": str, "show_pkey": bool, "show_skey": bool} | _HITS,
    "expr": {"variables": [str], "expression": str, "fill_missing": float} | _NUMBERS,
    "overlap": {"query": str, "title": str, "method": str} | _NUMBERS,
    "kv_dot_product": {"query": str, "document": str, "kv_delimiter": str} | _NUMBERS,
    "bool_mask": {"expression": [str]} | _IDS,
    "combine": {"expression": str, "value_map": {str: float}, "combiner": str, "num_buckets": int} | _NUMBERS,
    "tokenize": {"expression": str, "tokenizer_type": str, "tokens_as_sequence": bool},
    "custom": _IDS | _NUMBERS,
}
_OF_ALL: Options = {
    "default_value": str,
    "separator": str,
    "value_dim": int,
    "sequence_fields": [str],
    "stub_type": bool,
    "use_mask": bool,
    "fg_encoded_default_value": str,
}
_KEYS = {
    f"{prefix}{name}{'' if name == 'kv_dot_product' else '_feature'}": name
    for name in _TYPES
    for prefix in ("", "sequence_")
}
INPUT_KEYS = (
    "expression",
    "variables",
    "map",
    "key",
    "nested_map",
    "pkey",
    "skey",
    "query",
    "title",
    "document",
)
_SEQUENCE_KEYS = ("sequence_length", "sequence_delim")
_CUSTOM_KEYS = ("expression", "operator_name", "operator_lib_file", "operator_params", "is_op_thread_safe")


class Features:
    """A job's features, and what the rest of a conversion asks about them."""

    def __init__(self, config: Block, fg_mode: str, locations: Locations) -> None:
        self.is_encoded = fg_mode in ("none", "bucketize")
        self.outputs: dict[str, Options] = {}
        """By the names that groups use."""
        self.sequences: set[str] = set()
        self.left_out: set[str] = set()
        self._fg_mode, self._locations = fg_mode, locations
        self._shardings: dict[str, list[str]] = {}
        self.entries = [entry for block in config.blocks("feature_configs") if (entry := self._entry(block))]
        self._as_written = deepcopy(self.outputs)
        self._originals: dict[str, str] = {}

    def column(self, name: str) -> str | None:
        """The input column that a feature takes as it stands. Any other name is that of a column."""
        feature = self.outputs.get(name)
        if feature is None or self.is_encoded:
            return self.original(name)
        side, _, column = str(feature.get("expression", name)).rpartition(":")
        return column if feature["type"] in ("id", "raw") and side not in ("feature", "const") else None

    def columns(self, name: str) -> set[str]:
        """The input columns that a feature of the config reads."""
        if self.is_encoded:
            return {name}
        given = [self._as_written[name].get(key, []) for key in INPUT_KEYS]
        inputs = [each for value in given for each in ([value] if isinstance(value, str) else value)]
        prefix = name.removesuffix(self._as_written[name]["name"])
        return {prefix + re.sub(r"^\w+:", "", each) for each in inputs}

    def original(self, name: str) -> str:
        """The config's name for one of the job's features."""
        return self._originals.get(name, name)

    def their_table(self, name: str) -> str | None:
        """The name of a feature's table in TorchEasyRec, before any suffix, if it has a table."""
        feature = self._as_written.get(name, {})
        return feature.get("embedding_name", f"{name}_emb") if feature.keys() & BUCKETIZERS else None

    def add_copy(self, name: str, suffix: str) -> str:
        """Add a feature that gives the same values as this one, and so can have another table."""
        endings = (f"_{suffix}{number if number > 1 else ''}" for number in count(1))
        ending = next(each for each in endings if name + each not in self.outputs)
        copy, siblings = deepcopy(self._as_written[name]), self._siblings(name)
        copy |= {"name": copy["name"] + ending, "encoded_column": name}
        if copy["type"] in ("id", "raw", "combine", "tokenize"):  # Unset, the input follows the name.
            copy.setdefault("expression", self._as_written[name]["name"])
        siblings.append(copy)
        self.outputs[name + ending], self._originals[name + ending] = copy, name
        if name in self.sequences:
            self.sequences.add(name + ending)
        if name in self._shardings:
            self._shardings[name + ending] = self._shardings[name]
        return name + ending

    def remove_copies(self, *, keep: Collection[str]) -> None:
        for name in [name for name in self._originals if name not in keep]:
            self._remove(name)

    def remove_unread(self, *, keep: Collection[str]) -> list[str]:
        """Remove the features that are neither among these nor the input of another, and give their names."""
        inputs = " ".join(str(feature.get(key)) for feature in self.outputs.values() for key in INPUT_KEYS)
        needed = {*re.findall(r"\bfeature:(\w+)", inputs)}
        unread = [
            name
            for name, feature in self.outputs.items()
            # The layers that give a number its vector must be found in a checkpoint, even if they are unused.
            if name not in keep
            and needed.isdisjoint([name, feature["name"]])
            and "number_vector" not in feature
        ]
        for name in unread:
            self._remove(name)
        self.entries[:] = [entry for entry in self.entries if entry.get("features") != []]
        return unread

    def sharding(self) -> dict[str, list[str]]:
        return {
            self.outputs[name].get("embedding_name", name): kinds for name, kinds in self._shardings.items()
        }

    def note_hash(self, config: Block) -> None:
        """No config says which hash found the rows of trained tables, and the wrong one finds other rows."""
        hashed = [feature for feature in self.outputs.values() if feature.keys() & _HASHED]
        if hashed and "hash" not in hashed[0] and self._fg_mode != "none":
            advice = (
                f"if you trained with {FARM_HASH_SWITCH}=true, set it for rec convert too, and convert again"
            )
            config.note(Kind.CHECK, "hash_bucket_size", advice)

    def has_mask(self) -> bool:
        return any(feature.get("use_mask") for feature in self.outputs.values())

    def _remove(self, name: str) -> None:
        self._siblings(name).remove(self.outputs[name])
        for by_name in (self.outputs, self._originals, self._shardings):
            by_name.pop(name, None)

    def _siblings(self, name: str) -> list[Options]:
        """The list that holds a feature: the job's own, or that of a grouped sequence."""
        lists = (self.entries, *(entry["features"] for entry in self.entries if "features" in entry))
        return next(each for each in lists if any(feature is self.outputs[name] for feature in each))

    def _entry(self, holder: Block) -> Options | None:
        if "sequence_feature" not in holder:
            return self._feature(holder, "")
        block = holder.block("sequence_feature")
        name = block.require("sequence_name", str)
        options = _read(block, {"sequence_length": int, "sequence_delim": str, "sequence_pk": str})
        members = [
            member for each in block.blocks("features") if (member := self._feature(each, f"{name}__"))
        ]
        return {"name": name, "type": "sequence", **options, "features": members} if members else None

    def _feature(self, holder: Block, prefix: str) -> Options | None:
        if not (key := holder.which(_KEYS)):
            for field in (field for field in holder.fields if isinstance(field.value, list)):
                self._leave_out(holder.block(field.key), prefix, "rec has no such type")
            return None
        block, kind = holder.block(key), _KEYS[key]
        if kind == "custom" and not self.is_encoded:
            self._leave_out(block, prefix, "rec runs no native operator")
            return None
        feature: Options = {"name": block.require("feature_name", str), "type": kind}
        feature |= _read(block, _TYPES[kind]) | self._bucketizers(block, kind) | _read(block, _OF_ALL)
        settle_bucketizer(feature, block)
        if feature.keys() & _HASHED and os.environ.get(FARM_HASH_SWITCH, "").lower() in ("true", "1"):
            feature["hash"] = "farm"
        if "combiner" in feature:
            feature["combiner"] = feature["combiner"].lower()
        name = f"{prefix}{feature['name']}"
        if prefix:
            for option in _SEQUENCE_KEYS:
                block.leave(Kind.RUNTIME, option, "the sequence's own counts")
        elif not key.startswith("sequence_") and "tokens_as_sequence" not in feature:
            for option in _SEQUENCE_KEYS:
                block.leave(Kind.RUNTIME, option, f"only a sequence_{key} is a sequence")
        else:
            feature |= _read(block, {"sequence_length": int, "sequence_delim": str})
            if key.startswith("sequence_") and feature.keys().isdisjoint(_SEQUENCE_KEYS):
                feature["sequence_delim"] = ";"
        if prefix or feature.keys() & {*_SEQUENCE_KEYS, "tokens_as_sequence"}:
            self.sequences.add(name)
            if kind in ("combo", "bool_mask"):
                feature.setdefault("value_dim", 0)  # Unset, rec would keep only an item's first value.
        if feature.keys() & BUCKETIZERS:
            feature |= block.given({"default_bucketize_value": int}) | table_options(block)
            if kinds := shardings_of(block.block("embedding_constraints")):
                self._shardings[name] = kinds
        else:
            takes_vector = name not in self.sequences and not feature.get("stub_type")
            feature |= number_options(block, takes_vector=takes_vector)
        if kind == "custom":
            feature["type"] = "id" if (feature.keys() & BUCKETIZERS) - {"boundaries"} else "raw"
            feature.pop("normalizer", None)
            for option in (*_CUSTOM_KEYS, "normalizer"):
                block.leave(Kind.RUNTIME, option, "the column already holds the operator's result")
        self.outputs[name] = feature
        return feature

    def _bucketizers(self, block: Block, kind: str) -> Options:
        """Those that are more than a value."""
        options: Options = {}
        if "vocab_list" in _TYPES[kind] or kind == "tokenize":
            assets = block.get("asset_dir", "")
            options["vocab_file"] = self._locations.one(block, "vocab_file", assets)
            if kind != "tokenize":
                options["zch"] = zch_of(block)
            elif normalizer := block.block("text_normalizer"):
                stops = present({"stop_char_file": self._locations.one(normalizer, "stop_char_file", assets)})
                options["text_normalizer"] = (
                    _read(normalizer, {"norm_options": [str], "max_length": int}) | stops
                )
        return present(options)

    def _leave_out(self, block: Block, prefix: str, reason: str) -> None:
        name = prefix + block.get("feature_name", "")
        self.left_out.add(name)
        block.abandon(Kind.MODEL, f"{reason}, so the feature {name!r} is left out")


def _read(block: Block, kinds: Options) -> Options:
    options: Options = {}
    for key, kind in kinds.items():
        if isinstance(kind, dict):
            pairs = block.blocks(key)
            options[key] = {pair.get("key", ""): pair.find("value", kind[str]) or 0 for pair in pairs}
        else:
            options[key] = block.all(key, kind[0]) if isinstance(kind, list) else block.find(key, kind)
    return {key: value for key, value in options.items() if _says_something(key, value)}


def _says_something(key: str, value: object) -> bool:
    """An empty or zero value mostly stands for an option that is not set."""
    if isinstance(value, float) and math.isnan(value):
        return False
    return (
        value is not None
        if key in ("value_dim", "default_value", "combiner", "fill_missing")
        else bool(value)
    )
