"""The flags that `rec recommend` and `rec similar` share: filters, and a fresh table of items."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rec.errors import RecError

if TYPE_CHECKING:
    import pyarrow as pa

    from rec.export.load import ExportedModel
    from rec.io.reader import ReaderConfig
    from rec.io.writer import WriterConfig

Only = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B|FILE", help="Return only these items, given as ids or a table."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B|FILE", help="Never return these items, given as ids or a table."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE",
        help="Filter items by one condition, or by several: '{color: red, price: {max: 20}}'.",
    ),
]
Cap = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=N", help="Allow at most N items in a list to share a value of COLUMN."),
]
Items = Annotated[
    str | None, typer.Option(metavar="URI", help="A fresh table of items, in place of the export's.")
]


class Narrowing:
    """Reads those flags for one model. The output may replace none of the tables that they name."""

    def __init__(self, model: "ExportedModel", sink: "WriterConfig | None") -> None:
        self._model, self._sink = model, sink

    def fresh_model(self, items: str | None) -> "ExportedModel":
        if items is None:
            return self._model
        from rec.export.load import read_items

        try:
            return self._model.with_items(read_items(self._model, self._source(items, "--items")))
        except RecError as error:
            raise error.within("--items") from None

    def options(
        self,
        only: list[str] | None,
        exclude: list[str] | None,
        where: list[str] | None,
        cap: list[str] | None,
    ) -> dict[str, Any]:
        return {
            "only": self.ids(only, "--only"),
            "exclude": self.ids(exclude, "--exclude"),
            "where": _by_column(where, "--where"),
            "cap": _by_column(cap, "--cap"),
        }

    def table(self, uri: str, flag: str) -> "pa.Table":
        """Every column of a source, which may have no rows."""
        from rec.io.whole_tables import read_table

        expected = [name for name in (self._model.user_id_field, self._model.item_id_field) if name]
        return read_table(self._source(uri, flag), expected)

    def ids(self, texts: list[str] | None, flag: str) -> list[Any] | None:
        return None if texts is None else [each for text in texts for each in self._ids(text, flag)]

    def _ids(self, text: str, flag: str) -> list[Any]:
        from rec.errors import suggest
        from rec.features.item_index import id_keys

        if text.startswith("["):
            return list(_parsed(text, flag))
        # A mistyped file must not pass for an id, which would exclude nothing.
        if not (text.startswith("{") or "://" in text or text.lower().endswith(_TABLE_ENDINGS)):
            return [each.strip() for each in text.split(",") if each.strip()]
        table, name = self.table(text, flag), str(self._model.item_id_field)
        if name not in table.column_names:
            remedy = suggest(name, table.column_names)
            raise RecError(f"the table has no column {name!r}", where=flag, remedy=remedy)
        return [
            each.decode(errors="replace") for each in id_keys(table[name]).cast("large_binary").to_pylist()
        ]

    def _source(self, uri: str, flag: str) -> "ReaderConfig":
        from rec.io.endpoints import uri_or_options
        from rec.io.overlap import require_apart
        from rec.io.source import resolve_source

        source = resolve_source(uri_or_options(uri, flag), self._model.job.registry)
        if self._sink:
            require_apart(source, self._sink)
        return source


_TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".gz", ".zst", ".bz2", ".zip")


def _by_column(texts: list[str] | None, flag: str) -> dict[str, Any] | None:
    """Each text is `COLUMN=VALUE` or a mapping. Values are read as those of a job are."""
    if texts is None:
        return None
    found: dict[str, Any] = {}
    for text in texts:
        column, equals, value = text.partition("=")
        if not (equals or text.startswith("{")):
            remedy = "Write COLUMN=VALUE, or a mapping such as '{category: 2}'."
            raise RecError(f"{text[:80]!r} cannot be read", where=flag, remedy=remedy)
        given = (
            _parsed(text, flag) if text.startswith("{") else {column.strip(): _parsed(value.strip(), flag)}
        )
        for name in sorted(given.keys() & found.keys()):
            raise RecError(
                f"{name!r} is given twice", where=flag, remedy=f"List its values: '{name}=[a, b]'."
            )
        found |= given
    return found


def _parsed(text: str, flag: str) -> Any:
    from rec.config.document import Parser, scalar

    parser, is_yaml = Parser(flag, Path.cwd(), numbered=False), text.startswith(("[", "{", '"', "'"))
    node = parser.parse(text) if is_yaml else scalar(text, flag, Path.cwd())
    for mistake in (*parser.repeats, *node.unread()):
        raise RecError(mistake.what, where=flag, remedy=mistake.remedy)
    return node.plain()
