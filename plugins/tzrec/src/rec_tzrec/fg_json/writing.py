"""From a job's features to `fg.json`."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import rec
from rec_tzrec.fg_json import dialect
from rec_tzrec.fg_json.dialect import Json
from rec_tzrec.fg_json.entries import PlaceFile, entries_of, sequence_keys

_USE_PYFG = "Train with data.conventions: pyfg"


def fg_config(features: Sequence[rec.BaseFeature], fg_mode: str, place: PlaceFile) -> Json:
    """The content of `fg.json`. One error names every feature that FG cannot express."""
    sequences = {feature.config.name for feature in features if feature.spec.is_sequence}
    entries: list[Json] = []
    groups: dict[str, list[Json]] = {}
    refusals = []
    for feature in features:
        config = feature.config
        if config.group and config.group.name not in groups:
            name, key = config.group
            keys = {"sequence_name": name, **sequence_keys(config), "sequence_pk": key or f"user:{name}"}
            entries.append(keys | {"features": groups.setdefault(name, [])})
        try:
            if fg_mode == "normal" and any(source.side in ("feature", "const") for source in feature.inputs):
                raise rec.RecError("FG does not read feature: and const: as columns, as fg_mode: normal does")
            own = entries_of(feature, sequences, place)
            if difference := _difference_from_pyfg(feature):
                raise rec.RecError(f"{difference}. {_USE_PYFG}")
            (groups[config.group.name] if config.group else entries).extend(own)
        except rec.RecError as error:
            refusals.append(f"feature {config.name!r}: {error.what}")
    if refusals:
        remedy = "What is fitted comes from a run's export. The rest can be computed before FG, as columns."
        raise rec.RecError("\n".join(refusals), remedy=remedy)
    return {"features": entries}


def _difference_from_pyfg(feature: rec.BaseFeature) -> str | None:
    """What FG would generate otherwise than a feature under rec's own conventions does."""
    config, spec = feature.config, feature.spec
    if feature.conventions == "pyfg":
        return None
    if spec.marks_missing or (config.keeps_missing and config.default and spec.embedding):
        return "FG would give a missing value the default, which rec keeps apart"
    if spec.keeps_empty and config.keeps_missing:
        return "FG would give an empty sequence one item"
    if feature.default_scaling:
        return "FG would not scale large numbers"
    return None


def uses_farm_hash(features: Sequence[rec.BaseFeature]) -> bool:
    """FG has one hash for a whole process, and `fg.json` does not say which."""
    users = {
        config.hash: config.name
        for config in (feature.config for feature in features)
        if isinstance(config, rec.IdOptions) and (config.hash_bucket_size or config.zch)
    }
    if len(users) > 1:
        what = f"{users['farm']!r} has the hash farm and {users['std']!r} has std, but FG uses one for all"
        raise rec.RecError(what, where="features", remedy="Give every feature the same hash.")
    return "farm" in users


def cautions(features: Sequence[rec.BaseFeature]) -> list[str]:
    """Where these features in particular may come out differently in FG."""
    notes = []
    for feature in features:
        config: Any = feature.config
        is_dot_product = config.type == "kv_dot_product"
        found = {
            "FG draws other numbers for rnd()": config.type == "expr" and "rnd" in (config.expression or ""),
            "FG may ignore its normalizer": is_dot_product and config.normalizer,
            "FG may ignore its kv_delimiter": is_dot_product and config.kv_delimiter != ":",
            "FG gives its tokens as the values of one cell, not as items": feature.items_from_values,
            "FG may not refuse an id outside the table": config.out_of_range == "error",
        }
        notes += [f"feature {config.name!r}: {note}" for note, applies in found.items() if applies]
    return notes


def write_fg_json(
    features: Sequence[rec.BaseFeature], fg_mode: str, folder: Path, reserves: Sequence[str] = ()
) -> list[str]:
    """Write `fg.json` and the files that it names, and say what its user must know."""
    files: dict[str, bytes] = {}

    def place(location: str) -> str:
        with rec.DatasetScanner(location).scan()[0].open() as file:
            content = file.read()
        path = PurePosixPath(location.partition("?")[0])
        name = f"{path.stem}_{hashlib.md5(content, usedforsecurity=False).hexdigest()}{path.suffix}"
        files[name] = content
        return name

    document = fg_config(features, fg_mode, place) | ({"reserves": list(reserves)} if reserves else {})
    notes = [f"Run FG with {dialect.FARM_HASH_SWITCH}=true."] if uses_farm_hash(features) else []
    files["fg.json"] = json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).unlink(missing_ok=True)  # It may be a link to one of the job's own files.
            (folder / name).write_bytes(content)
    except OSError as error:
        raise rec.RecError(f"it cannot be written ({error.strerror})", where=str(folder)) from None
    return notes + cautions(features)
