"""Columns that a job declares, and the names of their types."""

import re
from typing import Any

import pyarrow as pa
from pydantic import field_validator, model_validator

from rec.plugins.config import Config

_ALIASES = {"int": "int32", "bigint": "int64", "text": "string", "str": "string"}


def parse_type(name: str) -> pa.DataType:
    """The Arrow type for `int64`, `list<int64>`, `map<string,float>`, `ARRAY_INT64`, `MAP_STRING_FLOAT`..."""
    text = name.lower().replace(" ", "")
    if nested := re.fullmatch(r"(?:list|array)(?:<(.+)>|_(.+))", text):
        return pa.list_(parse_type(nested[1] or nested[2]))
    if nested := re.fullmatch(r"map<(\w+),(.+)>", text) or re.fullmatch(r"map_([a-z\d]+)_(.+)", text):
        return pa.map_(parse_type(nested[1]), parse_type(nested[2]))
    try:
        return pa.type_for_alias(_ALIASES.get(text, text))
    except ValueError:
        raise ValueError(
            f"{name!r} is not a column type. Use one such as int32, int64, float32, float64, bool, string, "
            "list<int64> or map<string,float>."
        ) from None


class InputField(Config):
    """One column of a source."""

    name: str
    """The column's name."""
    type: str | None = None
    """Its type, such as `int64`, `string`, `list<int64>` or `map<string,float>`. Unset, it is inferred."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("type")
    @classmethod
    def _check_type(cls, name: str | None) -> str | None:
        if name is not None:
            parse_type(name)
        return name

    @property
    def arrow_type(self) -> pa.DataType | None:
        return None if self.type is None else parse_type(self.type)
