"""From `fg.json` to the `features` of a job."""

import json
import os
from pathlib import Path
from typing import Any

import rec
from rec_tzrec.fg_json import dialect
from rec_tzrec.fg_json.dialect import Json
from rec_tzrec.fg_json.folding import fold_stubs

_REC_KEYS = {theirs: ours for ours, theirs in dialect.FG_KEYS.items()}
_IMPLIED = {"output_type": ("word_id",), "matchType": ("hit", "multihit"), "is_sequence": (True, False)}
"""Keys that add nothing with these values, as any switch does that is off."""


def features_from(path: str | os.PathLike[str]) -> tuple[list[Json], list[str]]:
    """Features as a job file has them, and a line for each thing that has no equivalent or needs a decision.

    Files are named by absolute paths. Sparse features have no `embedding_dim` unless their entries do.
    """
    file = Path(path).expanduser()
    try:
        return _Reader(file.resolve().parent).read(json.loads(file.read_bytes()))
    except OSError as error:
        raise rec.RecError(f"it cannot be read ({error.strerror})", where=str(file)) from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise rec.RecError(f"it is not JSON: {error}", where=str(file)) from None
    except rec.RecError as error:
        raise error.within(str(file)) from None


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._notes: list[str] = []

    def read(self, document: Any) -> tuple[list[Json], list[str]]:
        features = self._features_in(document, "")
        self._notes += [f"{key}: no equivalent" for key in document if key != "features" and document[key]]
        return features, self._notes

    def _features_in(self, block: Any, prefix: str) -> list[Json]:
        entries = block.get("features") if isinstance(block, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise rec.RecError("it has no list of features", remedy='An fg.json is {"features": [{...}]}.')
        found = []
        for index, entry in enumerate(entries):
            try:
                is_group = "sequence_name" in entry and "features" in entry
                found.append(self._group(entry) if is_group else self._feature(entry, prefix))
            except rec.RecError as error:
                raise error.within(f"features[{index}]") from None
            except (TypeError, ValueError) as error:
                what = f"an option has the wrong form: {error}"
                raise rec.RecError(what, where=f"features[{index}]") from None
        return fold_stubs([feature for feature in found if feature], prefix, self._notes)

    def _group(self, entry: Json) -> Json | None:
        name, known = entry["sequence_name"], (*dialect.SEQUENCE, "sequence_pk")
        for key in entry:
            if key not in (*known, "sequence_name", "features"):
                self._notes.append(f"feature {name!r}: {key} has no equivalent")
        group = {"name": name, "type": "sequence"} | {key: entry[key] for key in known if entry.get(key)}
        members = self._features_in(entry, f"{name}__")
        return group | {"features": members} if members else None

    def _feature(self, entry: Json, prefix: str) -> Json | None:
        entry = {key: value for key, value in entry.items() if value is not None}
        name, written = entry.pop("feature_name", None), entry.pop("feature_type", None)
        if not isinstance(name, str) or not isinstance(written, str):
            raise rec.RecError("it needs a feature_name and a feature_type")
        kind = written.removeprefix("sequence_").removesuffix("_feature")
        if written.startswith("sequence_") or entry.get("is_sequence"):
            entry.setdefault("sequence_delim", ";")
        known = [*dialect.COMMON, "sequence_fields", *(() if prefix else dialect.SEQUENCE)]
        if kind == "text_normalizer":
            known += ["expression", "parameter", "remove_space", "max_length", "stop_char_file"]
        elif kind in dialect.INPUTS:
            known += [*dialect.INPUTS[kind], *dialect.OPTIONS[kind], "embedding_dim"]
        else:
            what = f"{written} {entry.get('operator_name', '')}".strip()
            self._notes.append(f"feature {prefix + name!r}: left out, since {what} has no equivalent")
            return None

        feature, notes, value_type = {"name": name, "type": kind}, [], entry.pop("value_type", None)
        for key, value in entry.items():
            if (option := _REC_KEYS.get(key, key)) in known:
                if value is not False:
                    feature[option] = value
            elif value is not False and value not in _IMPLIED.get(key, ()):
                notes.append(f"{key} has no equivalent")
        for option in feature.keys() & {"vocab_file", "stop_char_file"}:
            if "://" not in feature[option]:
                feature[option] = str(self._folder / feature[option])
        is_sequence = bool(prefix) or any(key in feature for key in dialect.SEQUENCE)
        _respell(feature, is_sequence=is_sequence)
        notes += _read_vocabulary(feature, is_sequence=is_sequence) + _open_questions(feature, value_type)
        self._notes += [f"feature {prefix + name!r}: {note}" for note in notes]
        return feature


def _respell(feature: Json, *, is_sequence: bool) -> None:
    if feature.get("separator") == dialect.SEPARATOR:
        del feature["separator"]
    if isinstance(cuts := feature.get("boundaries"), str):
        feature["boundaries"] = [float(cut) for cut in cuts.split(",")]
    if feature["type"] == "overlap" and feature.get("default_value") in ("", "0", 0):
        del feature["default_value"]
    if feature["type"] == "combo" and is_sequence:
        feature.setdefault("value_dim", 0)  # Unset, FG keeps all of an item's combinations.


def _read_vocabulary(feature: Json, *, is_sequence: bool) -> list[str]:
    """FG reserves no rows, whereas rec does unless it is given the unknown value's."""
    if feature["type"] == "tokenize" or not feature.keys() & {"vocab_list", "vocab_dict", "vocab_file"}:
        return []
    notes = []
    if "default_bucketize_value" not in feature:
        feature["default_bucketize_value"] = 0
        notes.append("it has no default_bucketize_value, so unknown values were given row 0")
    words = [str(word) for word in feature.get("vocab_list", ())]
    default = "0" if is_sequence and not feature.get("default_value") else feature.get("default_value")
    is_reserved = words[:2] == [default, dialect.UNKNOWN_WORD] and len(words) > 2
    if is_reserved and feature["default_bucketize_value"] == dialect.UNKNOWN_ROW:
        feature["vocab_list"] = words[2:]
        del feature["default_bucketize_value"]
    elif len(set(words)) < len(words):
        feature["vocab_dict"] = {word: row for row, word in enumerate(words)}
        del feature["vocab_list"]
    return notes


def _open_questions(feature: Json, value_type: Any) -> list[str]:
    kind, notes = feature["type"], []
    if feature.get("hash_bucket_size") == dialect.ZCH_HASH_SIZE:
        notes.append("no table is as large as its hash_bucket_size: replace that with zch: {zch_size: ROWS}")
    if not feature.keys() & {"stub_type", *dialect.BUCKETIZERS}:
        gives_text = kind in ("lookup", "match") and value_type == "string"
        if gives_text or kind in ("id", "combo", "bool_mask"):
            notes.append("it gives text and has no bucketizer: add one, such as hash_bucket_size")
    is_measured = kind != "id" and not feature.keys() & {"num_buckets", *dialect.TEXT_BUCKETIZERS}
    if is_measured and value_type in ("int32", "int64"):
        notes.append(f"value_type {value_type} has no equivalent: its numbers keep their fractions")
    return notes
