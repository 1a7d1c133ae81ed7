"""The OpenAPI document, with the columns of the model in service."""

from collections.abc import Iterable
from contextlib import suppress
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
_ID: Schema = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
_FLAG: Schema = {"type": "boolean", "nullable": True}
_OPTIONS: dict[str, Schema] = {
    "exclude_seen": _FLAG,
    "explain": _FLAG,
    "only": {"type": "array", "items": _ID, "description": "Give none but these items."},
    "exclude": {"type": "array", "items": _ID, "description": "Never give these items."},
    "where": {"type": "object", "description": "By column: a value, a list, or min, max, not and has."},
    "cap": {"type": "object", "description": "By column, the most items of a list with one value."},
    "events": {"type": "array", "items": {"anyOf": [_ID, _MAP]}, "description": "Events since the export."},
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
        paths["/v1/recommend"] = _recommend(version, limits)
        with suppress(rec.RecError):  # Some models have no neighbours.
            paths["/v1/similar"] = _similar(version, limits)
    for path, summary in [("/healthz", "The state of the server"), ("/metrics", "Prometheus metrics")]:
        paths[path] = {
            "get": {"summary": summary, "security": [], "responses": {"200": {"description": "OK"}}}
        }
    about = f"{model.job.model.type} at {version.name}"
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
        item = {"anyOf": [*_ID["anyOf"], item]}
    user = _record(column for column in beside if column.side == "user")
    tiled = _object({"user": user, "items": _array(item, maxItems=limits.rows)}, "items")
    rows = _object({"rows": _array(_record(version.model.inputs.values()), maxItems=limits.rows)}, "rows")
    scores = {field.name: _array(_score(field.type)) for field in version.model.schema}
    operation = _post("Score rows, or one user's items", {"anyOf": [tiled, rows]}, scores)
    operation["post"]["requestBody"]["content"][STREAM] = {"schema": {"type": "string", "format": "binary"}}
    return operation


def _recommend(version: Version, limits: Limits) -> Schema:
    model, user = version.model, _record(version.recommend_inputs.values())
    if model.user_id_field and version.recommend_inputs.keys() <= {model.user_id_field}:
        user = {"anyOf": [*_ID["anyOf"], user]}
    options = _options(version.recommend_options, limits)
    forms = [_object({"user": user} | options, "user"), _object({"rows": _array(user)} | options, "rows")]
    operation = _post("Find each user's best items", {"anyOf": forms}, _lists(model.recommending(1)))
    # An option may add columns to the answer.
    operation["post"]["responses"]["200"]["content"]["application/json"]["schema"]["additionalProperties"] = (
        True
    )
    return operation


def _similar(version: Version, limits: Limits) -> Schema:
    options = _options(version.similar_options, limits)
    forms = [_object({"item": _ID} | options, "item"), _object({"items": _array(_ID)} | options, "items")]
    return _post("Find each item's nearest others", {"anyOf": forms}, _lists(version.model.neighbouring(1)))


def _options(names: Iterable[str], limits: Limits) -> Schema:
    k = {"type": "integer", "minimum": 1, "maximum": limits.rows, "default": 10}
    return {"k": k} | {name: _OPTIONS.get(name, {}) for name in names}


def _lists(query: rec.Query) -> Schema:
    kinds = {"row": {"type": "integer"}, "rank": {"type": "integer"}, "score": _SCORE}
    return {name: _array(kinds.get(name, _VALUE)) for name in ["row", *query.schema.names]}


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


def _score(kind: pa.DataType) -> Schema:
    return _array(_score(kind.value_type)) if pa.types.is_list(kind) else _SCORE


def _array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}
