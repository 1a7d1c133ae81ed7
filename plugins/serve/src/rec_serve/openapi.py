"""The OpenAPI document, with the columns of the model in service."""

from collections.abc import Iterable
from importlib.metadata import version as installed_version
from typing import Any

import pyarrow as pa

import rec
from rec_serve.arrow_body import STREAM
from rec_serve.limits import Limits
from rec_serve.version import Version

Schema = dict[str, Any]

_VALUE: Schema = {"anyOf": [{"type": "string", "nullable": True}, {"type": "number"}, {"type": "boolean"}]}
_LIST: Schema = {"type": "array", "items": _VALUE}
_MAP: Schema = {"type": "object", "additionalProperties": _VALUE}
_SCORE: Schema = {"type": "number", "nullable": True}
_KINDS: dict[str, tuple[str, list[Schema], Any]] = {
    "number": ("A number.", [], 1),
    "values": ("A value, or a list of them.", [_LIST], "1"),
    "sequence": ("A list of items.", [{"type": "array", "items": {"anyOf": [_VALUE, _LIST, _MAP]}}], ["1"]),
    "map": ("An object, or key:value text.", [_MAP, _LIST], {"1": 1}),
}
_REFUSALS = {
    401: "The token is missing or wrong.",
    408: "The body came too slowly.",
    413: "The request is over a limit.",
    422: "The request is malformed, or has a value that a feature cannot read.",
    503: "The queue is full.",
}


def document(version: Version, limits: Limits, has_token: bool) -> Schema:
    model = version.model
    paths = {"/v1/predict": _predict(version, limits)} if model.schema.names else {}
    if model.item_id_field:
        paths["/v1/recommend"] = _recommend(model.recommend_inputs.values(), model.item_id_field, limits)
    for path, summary in [("/healthz", "The state of the server"), ("/metrics", "Prometheus metrics")]:
        paths[path] = {
            "get": {"summary": summary, "security": [], "responses": {"200": {"description": "OK"}}}
        }
    about = f"{model.job.model.type} at step {model.step}"
    found: Schema = {
        "openapi": "3.0.3",
        "info": {"title": "rec serve", "description": about, "version": installed_version("rec-serve")},
        "paths": paths,
    }
    if has_token:
        found["components"] = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        found["security"] = [{"token": []}]
    return found


def _predict(version: Version, limits: Limits) -> Schema:
    beside = version.inputs_beside_items.values()
    item = _record(column for column in beside if column.side == "item")
    if version.items is not None:
        item = {"anyOf": [{"type": "string"}, {"type": "integer"}, item]}
    user = _record(column for column in beside if column.side == "user")
    tiled = _object({"user": user, "items": _array(item, maxItems=limits.rows)}, "items")
    rows = _object({"rows": _array(_record(version.model.inputs.values()), maxItems=limits.rows)}, "rows")
    scores = {
        field.name: _array(_array(_SCORE) if pa.types.is_list(field.type) else _SCORE)
        for field in version.model.schema
    }
    operation = _post("Score rows, or one user's items", {"anyOf": [tiled, rows]}, scores)
    operation["post"]["requestBody"]["content"][STREAM] = {"schema": {"type": "string", "format": "binary"}}
    return operation


def _recommend(inputs: Iterable[rec.InputColumn], id_column: str, limits: Limits) -> Schema:
    user, whole = _record(inputs), _array({"type": "integer"})
    options = {
        "k": {"type": "integer", "minimum": 1, "maximum": limits.rows, "default": 10},
        "exclude_seen": {"type": "boolean", "nullable": True},
    }
    forms = [_object({"user": user} | options, "user"), _object({"rows": _array(user)} | options, "rows")]
    found = {"row": whole, "rank": whole, id_column: _array(_VALUE), "score": _array(_SCORE)}
    return _post("Find each user's best items", {"anyOf": forms}, found)


def _post(summary: str, request: Schema, answer: Schema) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    refusal = content(_object({"detail": {"type": "string"}}, "detail"))
    responses = {"200": {"description": "OK"} | content(_object(answer, *answer))}
    responses |= {str(status): {"description": cause} | refusal for status, cause in _REFUSALS.items()}
    body = {"required": True} | content(request)
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def _record(columns: Iterable[rec.InputColumn]) -> Schema:
    properties = {}
    for column in columns:
        meaning, forms, example = _KINDS[column.kind]
        if column.separators and column.kind != "number":
            meaning += f" Text is cut at {column.separators[0]!r}."
        properties[column.name] = {"description": meaning, "anyOf": [_VALUE, *forms], "example": example}
    return {"type": "object", "properties": properties}


def _object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}
