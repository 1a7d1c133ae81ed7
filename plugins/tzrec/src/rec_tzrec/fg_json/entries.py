"""One of rec's features as entries of `fg.json`."""

from collections.abc import Callable, Collection
from typing import Any

import rec
from rec_tzrec.fg_json import dialect
from rec_tzrec.fg_json.dialect import Json

PlaceFile = Callable[[str], str]
"""Given where a file is, says what the entry should call it."""

_ONE_INPUT = ("id", "raw", "combine", "tokenize")


def entries_of(feature: rec.BaseFeature, sequences: Collection[str], place: PlaceFile) -> list[Json]:
    """Its entry, after a stub if it needs one. `sequences` names the job's features that are sequences."""
    config: Any = feature.config
    kind = config.type
    if kind not in dialect.INPUTS:
        raise rec.RecError(f"FG has no type {kind!r}")
    if "[]" in (config.separator, config.sequence_delim):
        raise rec.RecError("FG does not read lists in brackets")
    options = _options_of(feature) | _inputs_of(feature) | _vocabulary_of(config) | feature.fitted_options()
    if fields := _sequence_fields(feature, sequences):
        options["sequence_fields"] = fields
    if "vocab_file" in options:
        options["vocab_file"] = place(options["vocab_file"])
    if kind == "expr" and "normalizer" in options:
        options["expression"] = _scaled(options["expression"], options.pop("normalizer"))
    if kind == "lookup" and feature.value_dim > 1:
        return _vector_lookup(feature, options)
    options = _with_fixed_keys(feature, options)
    if kind == "tokenize" and config.text_normalizer:
        return _normalized_text(feature, options, place)
    return [_entry(feature, kind, options)]


def _options_of(feature: rec.BaseFeature) -> Json:
    config, kind = feature.config, feature.config.type
    given = {option: getattr(config, option) for option in (*dialect.COMMON, *dialect.OPTIONS[kind])}
    options = {option: value for option, value in given.items() if value is not None and value is not False}
    if options.get("normalizer") == "none":
        del options["normalizer"]
    if kind in ("id", "raw", "combo", "bool_mask"):
        options["value_dim"] = feature.value_dim
    is_vector = feature.value_dim > 1 and (feature.gives_numbers or kind == "lookup")
    options["default_value"] = _in_full(feature) if is_vector else config.default
    if feature.items_from_values:  # Its tokens are the same ids, whether they are items or values.
        options["value_dim"] = config.sequence_length or 0
    if getattr(config, "zch", None):
        options["hash_bucket_size"] = dialect.ZCH_HASH_SIZE
    return options


def _in_full(feature: rec.BaseFeature) -> str:
    """The default of a vector: only rec is known to repeat a single number."""
    config = feature.config
    separator = getattr(config, "value_separator", config.separator)
    parts = [part for part in config.default.replace(config.separator, separator).split(separator) if part]
    return separator.join(parts * feature.value_dim if len(parts) == 1 else parts)


def _inputs_of(feature: rec.BaseFeature) -> Json:
    """FG wants a side on every input."""
    kind, written = feature.config.type, [":".join(source) for source in feature.inputs]
    options = dialect.INPUTS[kind]
    if not written:
        return {}
    if len(options) == 1:
        return {options[0]: written[0] if kind in _ONE_INPUT else written}
    rest = iter(written)
    is_wildcard = {option: kind == "match" and getattr(feature.config, option) == "ALL" for option in options}
    return {option: "ALL" if is_wildcard[option] else next(rest) for option in options}


def _vocabulary_of(config: Any) -> Json:
    """The rows that rec reserves are ordinary entries to FG."""
    words, ids = getattr(config, "vocab_list", None), getattr(config, "vocab_dict", None)
    if not (words or ids) or config.default_bucketize_value is not None:
        return {}
    unknown = {"default_bucketize_value": dialect.UNKNOWN_ROW}
    if ids:
        return {"vocab_dict": ids | ({config.default: 0} if config.default else {}), **unknown}
    return {"vocab_list": [config.default, dialect.UNKNOWN_WORD, *(words or ())], **unknown}


def _sequence_fields(feature: rec.BaseFeature, sequences: Collection[str]) -> list[str] | None:
    """The inputs that hold items, where FG would take others."""
    config, inputs = feature.config, feature.inputs
    if config.sequence_fields or not config.is_sequence or feature.items_from_values:
        return config.sequence_fields
    chained = [source for source in inputs if source.side == "feature" and source.column in sequences]
    ours = (
        [*feature.sequence_inputs, *chained]
        or [source for source in inputs if source.side not in ("feature", "const")]
        or [source for source in inputs if source.side == "feature"]
        or list(inputs)
    )
    if config.type in _ONE_INPUT:
        theirs = [source for source in inputs if source.side != "feature"]
    else:
        theirs = [source for source in inputs if source.side == "item"]
    return None if ours == theirs else [source.column for source in ours]


def _scaled(formula: str, normalizer: str) -> str:
    """FG's expr has no normalizer, so it joins the formula."""
    parts = (part.partition("=") for part in normalizer.split(","))
    given = {key.strip(): value.strip() for key, _, value in parts}
    if given.get("method") == "zscore":
        origin, unit = float(given["mean"]), float(given["standard_deviation"])
    elif given.get("method") == "minmax":
        origin, unit = float(given["min"]), float(given["max"]) - float(given["min"])
    else:
        raise rec.RecError("FG's expr has no normalizer, so write that into the formula")
    return f"(({formula}) - ({origin!r})) / {unit!r}"


def _with_fixed_keys(feature: rec.BaseFeature, options: Json) -> Json:
    kind, options = feature.config.type, dict(options)
    if kind in ("id", "combo", "combine"):
        options["need_prefix"] = False
    if kind in ("lookup", "match"):
        options["need_discrete"] = options.get("need_discrete", False) or not feature.gives_numbers
    if kind == "lookup":
        del options["value_separator"]
        options.setdefault("need_key", False)
        options["combiner"] = "" if options["need_discrete"] else options["combiner"]
    if kind == "match":
        options["matchType"] = "multihit" if "ALL" in (options["pkey"], options["skey"]) else "hit"
        options = {"show_pkey": False, "show_skey": False} | options
    if kind == "overlap":
        del options["default_value"]
    if options.get("kv_delimiter") == ":":
        del options["kv_delimiter"]
    if kind == "tokenize":
        options["output_type"] = "word_id"
    elif kind == "combine" and "num_buckets" in options:
        options["value_type"] = "int64"
    elif kind not in ("kv_dot_product", "bool_mask"):
        options["value_type"] = "float" if feature.gives_numbers else "string"
    return options


def _vector_lookup(feature: rec.BaseFeature, options: Json) -> list[Json]:
    of_the_map = _taken(options, "map", "key", "separator", "sequence_fields")
    stub = of_the_map | {"need_discrete": True, "need_key": False, "combiner": "", "value_type": "string"}
    _taken(options, "combiner", "need_discrete")
    options["separator"] = options.pop("value_separator")
    kind, options["value_type"] = ("raw", "float") if feature.gives_numbers else ("id", "string")
    return _chained(feature, dialect.VECTOR_STUB, ("lookup", stub), (kind, options))


def _normalized_text(feature: rec.BaseFeature, options: Json, place: PlaceFile) -> list[Json]:
    config: Any = feature.config
    cleaning = config.text_normalizer
    stub = _taken(options, "expression", "sequence_fields") | {"separator": config.separator}
    stub["parameter"] = sum(
        flag for step, flag in dialect.TEXT_FLAGS.items() if step in cleaning.norm_options
    )
    stub["remove_space"] = "TEXT_REMOVE_SPACE" in cleaning.norm_options
    if cleaning.max_length:
        stub["max_length"] = cleaning.max_length
    if cleaning.stop_char_file:
        stub["stop_char_file"] = place(cleaning.stop_char_file)
    return _chained(feature, dialect.TEXT_STUB, ("text_normalizer", stub), ("tokenize", options))


def _chained(
    feature: rec.BaseFeature, suffix: str, stub: tuple[str, Json], reader: tuple[str, Json]
) -> list[Json]:
    name = feature.config.name + suffix
    link: Json = {"expression": f"feature:{name}"}
    if feature.config.is_sequence and not feature.items_from_values:
        link["sequence_fields"] = [name]
    return [
        _entry(feature, stub[0], stub[1] | {"default_value": "", "stub_type": True}, suffix),
        _entry(feature, reader[0], reader[1] | link),
    ]


def _taken(options: Json, *keys: str) -> Json:
    return {key: options.pop(key) for key in keys if key in options}


def _entry(feature: rec.BaseFeature, kind: str, options: Json, suffix: str = "") -> Json:
    config = feature.config
    written = kind if kind in ("kv_dot_product", "text_normalizer") else f"{kind}_feature"
    entry = {dialect.FG_KEYS.get(option, option): value for option, value in options.items()}
    if entry.get("separator") == dialect.SEPARATOR and kind != "overlap":
        del entry["separator"]
    if config.is_sequence and not config.group and not feature.items_from_values:
        written = written if kind == "bool_mask" else f"sequence_{written}"
        entry |= sequence_keys(config)
    return {"feature_type": written, "feature_name": config.short_name + suffix, **entry}


def sequence_keys(config: rec.FeatureConfig) -> Json:
    length = {"sequence_length": config.sequence_length} if config.sequence_length else {}
    return length | {"sequence_delim": config.sequence_delim or ";"}
