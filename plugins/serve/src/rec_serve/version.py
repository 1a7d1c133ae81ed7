"""One export, loaded and ready for requests."""

import copy
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

import rec
from rec.task import read_items, suggest, update_model

logger = logging.getLogger("rec.serve")


@dataclass(frozen=True)
class Source:
    """What is served."""

    export: str | Path
    items: str | None = None
    item_id: str | None = None
    trust_plugins: bool = False


@dataclass(frozen=True)
class Version:
    """An export, with the table of items as it was at one time."""

    export: rec.ExportedModel
    """The model as it was loaded, from which the next table makes another."""
    model: rec.ExportedModel
    items: rec.EncodedItems | None

    @property
    def name(self) -> str:
        return f"step {self.model.step} (export {self.model.export_id})"

    @property
    def identity(self) -> dict[str, Any]:
        model = self.model
        return {"step": model.step, "export_id": model.export_id, "export_time": model.export_time}

    @cached_property
    def headers(self) -> dict[str, str]:
        named = {f"Rec-{key.title().replace('_', '-')}": value for key, value in self.identity.items()}
        return {name: str(value) for name, value in named.items() if value is not None}

    @cached_property
    def recommend_inputs(self) -> dict[str, rec.InputColumn]:
        return self.model.recommend_inputs

    @cached_property
    def recommend_options(self) -> dict[str, Any]:
        """The options that a request may give, with their annotations."""
        return _options_of(self.model.recommending)

    @cached_property
    def similar_options(self) -> dict[str, Any]:
        return _options_of(self.model.neighbouring)

    @cached_property
    def inputs_beside_items(self) -> dict[str, rec.InputColumn]:
        """The columns of a request with `user` and `items`."""
        if self.items is None:
            return self.model.inputs
        others = {
            name: column for name, column in self.model.inputs.items() if name not in self.items.columns
        }
        return {self.items.id_column: rec.InputColumn(self.items.id_column, "item", "values", ())} | others


def load_export(source: Source) -> rec.ExportedModel:
    return rec.load_model(source.export, trust_plugins=source.trust_plugins, copy=True)


def update_export(source: Source, served: rec.ExportedModel) -> rec.ExportedModel | None:
    """The newest export, if its increments lead to it from the one in service."""
    try:
        return update_model(served, source.export, trust_plugins=source.trust_plugins)
    except rec.RecError as error:
        logger.info("The export is loaded in full. %s: %s.", error.where, error.what)
        return None


def load_version(source: Source, export: rec.ExportedModel) -> Version:
    """The export with the present table of items. Its model is a copy, so its listeners may be replaced."""
    try:
        version = Version(export, *_with_items(copy.copy(export), source))
    except rec.RecError as error:
        raise error.within("--items") from None
    model = version.model
    warn, model.on_unknown = model.on_unknown, lambda counts: None  # The trial rows are made up.
    _warm(version)
    model.on_unknown = warn
    return version


def _options_of(query: Callable[..., rec.Query]) -> dict[str, Any]:
    # Building an index would hold up every other request.
    own = inspect.signature(query).parameters
    return {name: each.annotation for name, each in own.items() if name not in ("k", "index", "probes")}


def _with_items(
    model: rec.ExportedModel, source: Source
) -> tuple[rec.ExportedModel, rec.EncodedItems | None]:
    if source.items is None:
        return model, None
    table, items = rec.open_reader(source.items, columns=[], text_columns=list(model.inputs)), None
    id_column = source.item_id or model.item_id_field or table.schema.names[0]
    rows = read_items(model, table.config, id_column)
    if model.schema.names:
        items = model.encode_items(rows, id_column)
        supplied = ", ".join(dict.fromkeys([id_column, *items.columns]))
        logger.info("%s items, by %s, supply: %s.", f"{len(items):,}", id_column, supplied)
        if type(model).with_items is rec.ExportedModel.with_items:
            return model, items
        if not model.item_id_field:  # It can recommend only if this table describes its items in full.
            try:
                return model.with_items(rows), items
            except rec.RecError as error:
                logger.warning("Pairs are scored, but nothing can be recommended: %s", error)
                return model, items
    if model.item_id_field and id_column != model.item_id_field:
        if id_column not in rows.column_names:
            remedy = suggest(id_column, rows.column_names)
            raise rec.RecError(f"the items have no column {id_column!r}", remedy=remedy)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        rows = pa.table(columns | {model.item_id_field: rows[id_column]})
    return model.with_items(rows), items


def _warm(version: Version) -> None:
    """Compile and load whatever a first request would, for each form that a value may take."""
    model, items = version.model, version.items
    model.on_out_of_range = lambda counts: None
    if items is not None:
        items.on_unknown = lambda count: None
    of_user = [name for name, column in model.inputs.items() if column.side == "user"]
    for value in (None, 1, 1.0, "1", ["1"], "1:1"):
        column = pa.array([value] * 2)
        # No value suits every model, but other errors than this one show that the model is broken.
        with suppress(rec.RecError):
            rows = {name: column for name in model.inputs if name not in of_user} or {"": column}
            model.predict(rows, user=dict.fromkeys(of_user, value))
        with suppress(rec.RecError):
            if items is not None:
                model.predict(dict.fromkeys(version.inputs_beside_items, column), items=items)
        with suppress(rec.RecError):
            if model.item_id_field:
                model.recommend(dict.fromkeys(version.recommend_inputs, column) or {"": column})
    if model.item_id_field and "cap" in version.recommend_options:
        rows = dict.fromkeys(version.recommend_inputs or [""], pa.nulls(1, pa.string()))
        with suppress(rec.RecError):
            model.recommend(rows, cap={model.item_id_field: 1})
        with suppress(rec.RecError):
            model.similar(model.item_ids[:1])
