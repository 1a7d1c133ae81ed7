"""Joins the two entries that FG needs for normalized text, and for a vector in a map, into one feature."""

import rec
from rec_tzrec.fg_json import dialect
from rec_tzrec.fg_json.dialect import Json

_OF_THE_INPUT = ("expression", "separator", "sequence_fields")


def fold_stubs(features: list[Json], prefix: str, notes: list[str]) -> list[Json]:
    """`prefix` starts the outputs of a group's members."""
    by_input = {f"feature:{prefix}{feature['name']}": feature for feature in features}
    folded, used = [], set()
    for feature in features:
        source = by_input.get(str(feature.get("expression")), {})
        if source.get("type") == "text_normalizer" and feature["type"] == "tokenize":
            feature = _with_normalizer(feature, source, notes)
            if source.get("stub_type"):
                used.add(source["name"])
        elif _is_vector_stub(source, feature):
            feature = _as_lookup(feature, source)
            used.add(source["name"])
        folded.append(feature)
    for feature in folded:
        if feature["type"] == "text_normalizer" and feature["name"] not in used:
            name = prefix + feature["name"]
            notes.append(f"feature {name!r}: left out, since text is normalized only within tokenize")
    return [each for each in folded if each["name"] not in used and each["type"] != "text_normalizer"]


def _is_vector_stub(source: Json, reader: Json) -> bool:
    is_its_stub = source.get("name") == f"{reader['name']}{dialect.VECTOR_STUB}" and "stub_type" in source
    is_vector = reader["type"] in ("raw", "id") and reader.get("value_dim", 1) not in (0, 1)
    return is_its_stub and is_vector and source["type"] == "lookup" and not source.get("default_value")


def _as_lookup(reader: Json, stub: Json) -> Json:
    of_the_map = ("map", "key", "need_key", "separator", "sequence_fields", *dialect.SEQUENCE)
    feature = {key: value for key, value in reader.items() if key not in _OF_THE_INPUT}
    feature |= {"type": "lookup", "value_separator": reader.get("separator", dialect.SEPARATOR)}
    return feature | {key: stub[key] for key in of_the_map if key in stub}


def _with_normalizer(reader: Json, stub: Json, notes: list[str]) -> Json:
    flags = stub.get("parameter", dialect.USUAL_TEXT_FLAGS)
    if not isinstance(flags, int):
        raise rec.RecError("its parameter is not a whole number", where=f"feature {stub['name']!r}")
    if others := flags & ~sum(dialect.TEXT_FLAGS.values()):
        notes.append(f"feature {stub['name']!r}: the flags {others} of its parameter have no equivalent")
    steps = [step for step, flag in dialect.TEXT_FLAGS.items() if flags & flag]
    steps += ["TEXT_REMOVE_SPACE"] if stub.get("remove_space") else []
    feature = {key: value for key, value in reader.items() if key not in _OF_THE_INPUT}
    feature |= {key: stub[key] for key in _OF_THE_INPUT if key in stub}
    if steps:
        limits = {key: stub[key] for key in ("max_length", "stop_char_file") if stub.get(key)}
        feature["text_normalizer"] = {"norm_options": steps, **limits}
    return feature
