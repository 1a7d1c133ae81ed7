"""Pydantic's JSON Schemas of blocks of options, widened to all the ways in which a job may write them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_origin

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

import rec

Schema = dict[str, Any]

GROUP_KEYWORD = "x-rec-group"
"""Names the entry-point group whose components a field takes. `rec.Component` writes it."""
DEFAULT_TYPE = "x-rec-default-type"
"""Names the component that a field's options are for when they have no `type`."""

_HAS_VARIABLE = r"\$\{\w+\}"
VARIABLE: Schema = {"type": "string", "pattern": _HAS_VARIABLE}

_MERGE = "<<"
_WHOLE_NUMBER = r"[-+]?[0-9][0-9_]*"
_NUMBER = r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_TRUTH = "|".join(
    spell(word)
    for word in ("yes", "no", "on", "off", "true", "false")
    for spell in (str, str.title, str.upper)
)


def requiring(keys: list[str]) -> Schema:
    """A merge that the editor has left unresolved may bring any key."""
    return {"if": {"required": [_MERGE]}, "else": {"required": keys}}


class BlockSchemas(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def of(self, blocks: Iterable[type[BaseModel]]) -> tuple[dict[Any, Schema], dict[str, Schema]]:
        """A reference for each block, and the definitions behind them."""
        inputs: list[Any] = []
        for block in dict.fromkeys(blocks):
            block.model_rebuild()
            inputs.append((block, "validation", block.__pydantic_core_schema__))
        refs, definitions = self.generate_definitions(inputs)
        return {block: ref for (block, _), ref in refs.items()}, {str(k): v for k, v in definitions.items()}

    def generate_inner(self, schema: Any) -> Schema:
        """Any value may be a variable. This sees every rule, also those that a field adds to its type."""
        inner = super().generate_inner(schema)
        if not _restricts_text(inner):
            return inner
        notes = {key: inner.pop(key) for key in ("default", "description") if key in inner}
        return {"anyOf": [inner, VARIABLE]} | notes

    def int_schema(self, schema: Any) -> Schema:
        return _or_as_text(super().int_schema(schema), _WHOLE_NUMBER)

    def float_schema(self, schema: Any) -> Schema:
        return _or_as_text(super().float_schema(schema), _NUMBER)

    def bool_schema(self, schema: Any) -> Schema:
        return _or_as_text(super().bool_schema(schema), _TRUTH)

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def enum_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().enum_schema(schema), VARIABLE]}

    def dict_schema(self, schema: Any) -> Schema:
        return super().dict_schema(schema) | {"properties": {_MERGE: {}}}

    def function_before_schema(self, schema: Any) -> Schema:
        """A list with a validator before it is taken to accept one item alone."""
        inner = super().function_before_schema(schema)
        return {"anyOf": [inner, inner["items"]]} if "items" in inner else inner

    def model_schema(self, schema: Any) -> Schema:
        block, options = schema["cls"], super().model_schema(schema)
        if "properties" not in options:
            return options
        properties, required = options["properties"], options.pop("required", [])
        properties[_MERGE] = {}
        described = block.field_descriptions() if issubclass(block, rec.Config) else {}
        for name, field in block.model_fields.items():
            if described.get(name) and (key := field.alias or name) in properties:
                properties[key]["description"] = described[name]
            default = field.default.get("type") if isinstance(field.default, Mapping) else field.default
            if GROUP_KEYWORD in properties.get(name, ()) and isinstance(default, str):
                properties[name][DEFAULT_TYPE] = default
        if issubclass(block, rec.ReaderConfig):
            properties["uri"]["type"] = ["array", "string"]
        validators = block.__pydantic_decorators__.model_validators.values()
        kind = block.model_fields.get("type")
        has_shorthand = required == ["name"] or (kind and get_origin(kind.annotation) is Literal)
        if has_shorthand and any(validator.info.mode == "before" for validator in validators):
            # A block such as a task or a number_vector may be written as its name or its type alone.
            options |= {"type": ["object", "string"]}
        return options | requiring(required) if required else options

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        """A plugin's own type takes anything, as far as an editor knows."""
        return {}


def _or_as_text(schema: Schema, pattern: str) -> Schema:
    return schema | {"type": [schema["type"], "string"], "pattern": f"^({pattern})$|{_HAS_VARIABLE}"}


def _restricts_text(schema: Schema) -> bool:
    """Whether the schema of a single value might refuse `${NAME}`."""
    types = schema.get("type", [])
    has_own_rules = "string" in types and bool(schema.keys() & {"allOf", "anyOf", "oneOf", "not"})
    has_pattern = _HAS_VARIABLE not in schema.get("pattern", _HAS_VARIABLE)
    has_length = "maxLength" in schema or schema.get("minLength", 0) > 1
    return has_own_rules or has_pattern or has_length or bool(schema.keys() & {"const", "enum"})
