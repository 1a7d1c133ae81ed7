"""Two changes to how pydantic validates every `Config`, made in its core schema."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticKnownError, core_schema

from rec.errors import RecError

_INNER = ("schema", "items_schema", "keys_schema", "values_schema", "choices", "steps")


def guard(schema: Any) -> None:
    """Gather validators' `RecError`s with other mistakes, and refuse `true` where a number belongs."""
    if isinstance(schema, list | tuple):
        for member in schema:
            guard(member)
    if not isinstance(schema, dict):
        return
    if isinstance(validator := schema.get("function"), dict):
        if validator["function"] in _NUMBERS.values():
            return
        if not isinstance(validator["function"], _Gathered):
            validator["function"] = _Gathered(validator["function"])
    if schema.get("type") in _NUMBERS:
        number: Any = dict(schema)
        schema.clear()
        schema.update(core_schema.no_info_before_validator_function(_NUMBERS[number["type"]], number))
        if "ref" in number:
            schema["ref"] = number.pop("ref")
        return
    guard([schema.get(key) for key in _INNER])
    fields = schema.get("fields", [])
    guard(list(fields.values()) if isinstance(fields, dict) else fields)


@dataclass(frozen=True)
class _Gathered:
    validator: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.validator(*arguments)
        except RecError as error:
            raise ValueError(str(error)) from error

    def __repr__(self) -> str:
        return getattr(self.validator, "__name__", "validator")


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticKnownError("float_type")
    return value


_NUMBERS = {"int": _whole_number, "float": _number}
