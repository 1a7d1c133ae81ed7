"""The JSON Schema of jobs, for editors. It knows keys and types, but not the checks across keys."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import rec
from rec_tools.schema.blocks import DEFAULT_TYPE, GROUP_KEYWORD, VARIABLE, BlockSchemas, Schema, requiring

logger = logging.getLogger("rec.schema")

_BLOCKS = "rec.blocks"
_DATASETS = "rec.datasets"
_MODELS = "rec.models"
_READERS = "rec.readers"
_WRITERS = "rec.writers"
_AT_K = "_at_k"
"""Ends the name of a metric that a job may write as `x@10`."""


def job_schema(plugins: rec.Plugins) -> Schema:
    """The schema in draft 7, which editors support best. A component that does not load is left out."""
    names = {_BLOCKS, _DATASETS, _MODELS, _READERS, _WRITERS, *(offer.group for offer in plugins.offers())}
    configs = {group: _configs(plugins, group) for group in sorted(names)}
    configs[_READERS] |= configs.pop(_DATASETS)
    components = [config for named in configs.values() for config in named.values()]
    refs, definitions = BlockSchemas().of([rec.Job, rec.EncodeJob, *components])
    groups = {group: {name: refs[each] for name, each in named.items()} for group, named in configs.items()}

    blocks = {key: {"anyOf": [ref, {"type": "null"}]} for key, ref in groups.pop(_BLOCKS).items()}
    job = _defined(refs[rec.Job], definitions)
    job["properties"] = blocks | job["properties"]
    job["additionalProperties"] = False
    job["allOf"] = _needs_of_models(groups[_MODELS], plugins)
    for group, options in groups.items():
        if group in (_READERS, _WRITERS):
            definitions[group] = _endpoint(options, is_source=group == _READERS)
        else:
            definitions[group] = _component(options, definitions if group == "rec.metrics" else None)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A job of rec",
        "type": "object",
        "if": {"required": ["model"]},
        "then": refs[rec.Job],
        "else": {"anyOf": [refs[rec.Job], refs[rec.EncodeJob]]},
        "$defs": _linked(definitions, groups),
    }


def _configs(plugins: rec.Plugins, group: str) -> dict[str, type[rec.Config]]:
    """The class of options for each name in a group. A dataset takes the options of its reader."""
    configs = {}
    for name in plugins.names(group):
        try:
            component = plugins.load(group, name)
            owner = component.reader_cls if group == _DATASETS else component
            config = component if group == _BLOCKS else getattr(owner, "Config", rec.ComponentConfig)
            config.model_rebuild()
        except Exception as error:  # The other components are still of use, whatever went wrong.
            logger.warning("%r of %s is left out: %s", name, group, error)
        else:
            configs[name] = config
    return configs


def _defined(ref: Schema, definitions: dict[str, Schema]) -> Schema:
    return definitions[ref["$ref"].rpartition("/")[2]]


def _needs_of_models(models: Iterable[str], plugins: rec.Plugins) -> list[Schema]:
    """Rules that demand the keys which a model's task needs, such as `features`."""
    needing = defaultdict(list)
    for model in models:
        for key in rec.Job.required_keys({"model": model}, plugins):
            needing[key].append(model)
    rules = []
    for key, names in needing.items():
        rule: Schema = {"not": {"enum": [None, []]}}
        for step in reversed(key.split(".")):
            rule = {"properties": {step: rule}} | requiring([step])
        named = {"enum": names}
        is_named = {"anyOf": [named, {"type": "object", "properties": {"type": named}, "required": ["type"]}]}
        rules.append({"if": {"properties": {"model": is_named}}, "then": rule})
    return rules or [{}]


def _component(options: dict[str, Schema], metrics: dict[str, Schema] | None) -> Schema:
    """`name`, or `{type: name, ...}`. Given the definitions of `metrics`, also `x@10`."""
    cases: list[tuple[Schema, Schema]] = [({"const": name}, ref) for name, ref in options.items()]
    names: list[Schema] = [{"enum": list(options)}, VARIABLE]
    for name, ref in options.items():
        if metrics and name.endswith(_AT_K):
            short = {"type": "string", "pattern": f"^{re.escape(name.removesuffix(_AT_K))}@0*[1-9][0-9]*$"}
            names.append(short)
            cases.append((short, _without_k(_defined(ref, metrics))))
    block = {"type": "object", "properties": {"type": {"anyOf": names}}, "allOf": _by_type(cases)}
    return {"if": {"type": "string"}, "then": {"anyOf": names}, "else": block | requiring(["type"])}


def _without_k(block: Schema) -> Schema:
    required = [key for key in block.get("else", {}).get("required", []) if key != "k"]
    properties = {key: each for key, each in block["properties"].items() if key != "k"}
    return block | {"properties": properties} | requiring(required)


def _endpoint(options: dict[str, Schema], *, is_source: bool) -> Schema:
    """Without a `type` the format follows from the files, so the options of any one format will do."""
    formats = list({ref["$ref"]: ref for ref in options.values()}.values())
    untyped = {"if": {"required": ["type"]}, "else": {"anyOf": formats or [{}]}}
    block = {
        "properties": {"type": {"anyOf": [{"enum": list(options)}, VARIABLE]}},
        "allOf": [*_by_type([({"const": name}, ref) for name, ref in options.items()]), untyped],
    }
    uris = {"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1}
    return {"if": {"type": "object"}, "then": block, "else": uris if is_source else {"type": "string"}}


def _by_type(cases: list[tuple[Schema, Schema]]) -> list[Schema]:
    """Unlike a choice among all types, this lets an editor say which option of the named type is wrong."""
    return [
        {"if": {"properties": {"type": name}, "required": ["type"]}, "then": options}
        for name, options in cases
    ] or [{}]


def _linked(schema: Any, groups: dict[str, dict[str, Schema]]) -> Any:
    """Point each field that takes a component to its group. Pydantic refuses references but its own."""
    if isinstance(schema, list):
        return [_linked(each, groups) for each in schema]
    if not isinstance(schema, dict):
        return schema
    linked = {key: _linked(each, groups) for key, each in schema.items()}
    if (group := linked.pop(GROUP_KEYWORD, None)) in groups:
        takes: Schema = {"$ref": f"#/$defs/{group}"}
        if default := groups[group].get(linked.pop(DEFAULT_TYPE, "")):
            takes = {"if": {"type": "object", "not": {"required": ["type"]}}, "then": default, "else": takes}
        linked["allOf"] = [takes]
    return linked
