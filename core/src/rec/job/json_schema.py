"""The JSON Schema of jobs, for editors. It knows keys and types, but not the checks across keys."""

import logging
import re
from typing import Any

from rec.config.base import AT_K, GROUP_KEYWORD, Config, config_class
from rec.config.blocks import block_class
from rec.io.source import DATASETS, READERS
from rec.io.writer import WRITERS
from rec.job.block_schemas import DEFAULT_TYPE, VARIABLE, BlockSchemas, Schema, requiring
from rec.job.schema import EncodeJob, Job
from rec.plugins.registry import BLOCKS, GROUPS, Plugins, kind_of

logger = logging.getLogger(__name__)


def job_schema(plugins: Plugins) -> Schema:
    """In draft 7, which editors support best. A component that does not load is left out, with a warning."""
    configs = {group: _configs(plugins, group) for group in GROUPS}
    configs[READERS] |= configs.pop(DATASETS)
    components = [config for named in configs.values() for config in named.values()]
    refs, definitions = BlockSchemas().of([Job, EncodeJob, *components])
    groups = {group: {name: refs[each] for name, each in named.items()} for group, named in configs.items()}
    blocks = {key: {"anyOf": [ref, {"type": "null"}]} for key, ref in groups.pop(BLOCKS).items()}
    job = definitions[refs[Job]["$ref"].rpartition("/")[2]]
    job |= {"properties": blocks | job["properties"], "additionalProperties": False}
    for group, options in groups.items():
        if group in (READERS, WRITERS):
            definitions[group] = _endpoint(options, is_source=group == READERS)
        else:
            definitions[group] = _component(options, definitions if group == "rec.metrics" else None)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A job of rec",
        "type": "object",
        "if": {"required": ["model"]},
        "then": refs[Job],
        "else": {"anyOf": [refs[Job], refs[EncodeJob]]},
        "$defs": _linked(definitions, groups),
    }


def _configs(plugins: Plugins, group: str) -> dict[str, type[Config]]:
    configs: dict[str, type[Config]] = {}
    for name in plugins.names(group):
        try:
            component = plugins.load(group, name)
            component = component.reader_cls if group == DATASETS else component
            config = block_class(name, plugins) if group == BLOCKS else config_class(component)
            config.model_rebuild()
        except Exception as error:  # Whatever it did, the others are still of use.
            logger.warning("The %s %r is left out: %s", kind_of(group), name, error)
        else:
            configs[name] = config
    return configs


def _component(options: dict[str, Schema], metrics: dict[str, Schema] | None) -> Schema:
    """`name`, or `{type: name, ...}`. Given the definitions of `metrics`, also `x@10`."""
    cases: list[tuple[Schema, Schema]] = [({"const": name}, ref) for name, ref in options.items()]
    names: list[Schema] = [{"enum": list(options)}, VARIABLE]
    for name, ref in options.items():
        if metrics and name.endswith(AT_K):
            short = {"type": "string", "pattern": f"^{re.escape(name.removesuffix(AT_K))}@0*[1-9][0-9]*$"}
            names.append(short)
            cases.append((short, _without_k(metrics[ref["$ref"].rpartition("/")[2]])))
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
    """With a reference in each field that takes a component. Pydantic refuses any but its own."""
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
