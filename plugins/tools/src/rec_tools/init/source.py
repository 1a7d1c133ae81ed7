"""A source as the command line names it, and as a job does."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from pydantic import Secret, SecretBytes, SecretStr

import rec
from rec_tools.init.cells import as_text, matches
from rec_tools.init.names import is_unnamed
from rec_tools.init.notations import decimal_mark
from rec_tools.init.profile import Profile, profile

_BATCH = 32_768
_SECRETS = (Secret, SecretStr, SecretBytes)


class Source:
    def __init__(self, argument: str, columns: str | None) -> None:
        self.options = _options_in(argument)
        """The reader's options, with any credentials."""
        if columns is not None:
            self.options["input_fields"] = [name.strip() for name in columns.split(",")]
        reader = self._open()
        self._is_text = hasattr(reader.config, "decimal")
        if self._is_text and "decimal" not in self.options and (mark := self._decimal_mark(reader.schema)):
            self.options["decimal"] = mark
            reader = self._open()
        self._config = reader.config
        self.schema: pa.Schema = reader.schema

    @property
    def name(self) -> str:
        return Path(rec.without_credentials(self._config.uri[0])).name.partition(".")[0]

    def is_at(self, path: Path) -> bool:
        """Whether a file at `path` would replace one of the source's files, or be read with them."""
        return rec.overlaps(str(path), self._config.uri)

    def frame_index(self) -> list[str]:
        """The columns that pandas noted as the index of the frame that it stored."""
        reader = self._open()
        if self._is_text or not isinstance(reader, rec.FileReader):
            return []
        noted = reader.file_schema(reader.files[0]).pandas_metadata or {}
        return [name for name in noted.get("index_columns", ()) if isinstance(name, str)]

    def profile(self, columns: Sequence[str], labels: Collection[str]) -> Profile:
        """Columns are read as text, since their first rows may not show what they hold."""
        reader = self._open(columns=columns, text_columns=set(columns) - self.with_commas)
        found = profile(reader.to_batches(_BATCH), reader.selected_schema, labels)
        if not found.rows:
            where = rec.without_credentials(self._config.uri[0])
            raise rec.RecError("there are no rows", where=where, remedy="Point at the data.")
        if not self._is_text:  # In a format with types, `NA` is a word like any other.
            for column in found.columns.values():
                column.word = column.word or column.null_mark
        return found

    @cached_property
    def with_commas(self) -> set[str]:
        """The columns of numbers such as `1,5`, whose notation only the reader knows."""
        marks = "[,.]" if self.options.get("decimal") == "," else ","
        first = self._first_cells(self.schema, pa.types.is_floating)
        return {name for name, text in first.items() if matches(text, rf"{marks}|\d['\p{{Zs}}]\d").any()}

    @property
    def has_credentials(self) -> bool:
        return self._saved != self._config.model_dump(include=set(self.options))

    def for_job(self, folder: Path, numbers: Collection[str]) -> object:
        """The source as a job in `folder` names it, with the columns `numbers` declared as numbers."""
        options = self._saved
        uris = [_relative(uri, folder) for uri in options.pop("uri")]
        types = {each["name"]: each["type"] for each in options.pop("input_fields", None) or ()}
        if numbers and not types and is_unnamed(self.schema.names):
            types = dict.fromkeys(self.schema.names)
        types |= {name: types.get(name) or "float64" for name in numbers}
        if types:
            options["input_fields"] = [
                {"name": name, "type": kind} if kind else name for name, kind in types.items()
            ]
        uri = uris[0] if len(uris) == 1 else uris
        return {"uri": uri, **options} if options else uri

    @property
    def _saved(self) -> dict[str, Any]:
        options: dict[str, Any] = _without_secrets(
            self._config.model_dump(include=set(self.options), context={"saving": True})
        )
        return options

    def _decimal_mark(self, schema: pa.Schema) -> str | None:
        """The decimal mark that the cells show. A reader takes thousands separators only when given it."""
        first = self._first_cells(schema, pa.types.is_string)
        marks = {decimal_mark(text) for text in first.values()} - {None}
        return marks.pop() if len(marks) == 1 else None

    def _first_cells(
        self, schema: pa.Schema, is_wanted: Callable[[pa.DataType], bool]
    ) -> dict[str, pa.Array]:
        """The first batch as text, for the columns whose type `is_wanted`."""
        uses = Counter(schema.names)
        names = [each.name for each in schema if is_wanted(each.type) and uses[each.name] == 1]
        if not names:
            return {}
        with closing(self._open(columns=names, text_columns=names).to_batches(_BATCH)) as batches:
            rows = next(batches, None)
        return {name: as_text(rows[name]) for name in names} if rows else {}

    def _open(self, **selection: Any) -> rec.BaseReader:
        return rec.open_reader(yaml.safe_dump(self.options, default_flow_style=True), **selection)


def _options_in(argument: str) -> dict[str, Any]:
    if not argument.startswith(("{", "[")):
        return {"uri": argument}
    try:
        options = yaml.safe_load(argument)
    except yaml.YAMLError:
        remedy = 'Write options as {uri: a.csv, delimiter: ";"}.'
        raise rec.RecError("the source is neither a URI nor valid YAML", remedy=remedy) from None
    return options if isinstance(options, dict) else {"uri": options}


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if not isinstance(item, _SECRETS)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value if not isinstance(item, _SECRETS)]
    return rec.without_credentials(value) if isinstance(value, str) else value


def _relative(uri: str, folder: Path) -> str:
    if "://" in uri:
        return uri
    path = os.path.relpath(uri, folder)
    return f"./{path}" if path.startswith("~") else path
