"""One export, loaded and ready for requests."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

import rec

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
    model: rec.ExportedModel
    items: rec.EncodedItems | None

    @cached_property
    def inputs_beside_items(self) -> dict[str, rec.InputColumn]:
        """The columns of a request with `user` and `items`."""
        if self.items is None:
            return self.model.inputs
        others = {
            name: column for name, column in self.model.inputs.items() if name not in self.items.columns
        }
        return {self.items.id_column: rec.InputColumn(self.items.id_column, "item", "values", ())} | others


def load_version(source: Source) -> Version:
    model = rec.load_model(source.export, trust_plugins=source.trust_plugins, copy=True)
    try:
        items = None if source.items is None else _load_items(model, source.items, source.item_id)
    except rec.RecError as error:
        raise error.within("--items") from None
    version = Version(model, items)
    warn, model.on_unknown = model.on_unknown, lambda counts: None  # The trial rows are made up.
    _warm(version)
    model.on_unknown = warn
    return version


def _load_items(model: rec.ExportedModel, uri: str, id_column: str | None) -> rec.EncodedItems:
    of_items = [name for name, column in model.inputs.items() if column.side == "item"]
    whole = rec.open_reader(uri, text_columns=of_items)
    names = whole.schema.names
    id_column = id_column or model.item_id_field or names[0]
    columns = list(dict.fromkeys([id_column, *(name for name in of_items if name in names)]))
    numbers = [name for name in columns[1:] if model.inputs[name].kind == "number"]
    reader = type(whole)(
        whole.config,
        columns=columns,
        text_columns=columns,
        number_columns=dict.fromkeys(numbers, pa.float64()),
    )
    if reader.config.is_endless:
        raise rec.RecError("the source has no end", remedy="Give a table with a row for each item.")
    with closing(reader.to_batches(65536)) as batches:
        items = model.encode_items(pa.Table.from_batches(batches, reader.selected_schema), id_column)
    logger.info("%s items, by %s, supply: %s.", f"{len(items):,}", id_column, ", ".join(columns))
    return items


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
                model.recommend(dict.fromkeys(model.recommend_inputs, column))
