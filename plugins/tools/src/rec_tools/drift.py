"""`rec drift`. Every command imports this, so it loads nothing heavy."""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

import rec

_MOVED = 3


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("drift")(drift)


def drift(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="An export's folder or URI.")],
    source: Annotated[str, typer.Option("--input", metavar="URI", help="The new rows. They need no labels.")],
    gate: Annotated[bool, typer.Option("--gate", help="Exit with status 3 if anything has drifted.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="A distance up to this does not count as drift.")
    ] = 0.15,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column of user ids, used to allow for correlated rows."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="FEATURE", help="A feature whose drift is expected. May be repeated."),
    ] = None,
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
    ] = False,
) -> None:
    """Compare new rows with an export's training rows, and name the features that have drifted."""
    from rec.task import suggest

    if not 0 <= threshold <= 1:  # The option's own range lets NaN through.
        raise rec.RecError("this must be a number from 0 to 1", where="--threshold")
    model = rec.load_model(export, trust_plugins=trust_plugins)
    model.on_unknown, model.on_out_of_range = lambda counts: None, lambda counts: None
    try:
        watch = rec.Drift(model)
    except rec.RecError as error:
        raise error.within(rec.without_credentials(export)) from None
    ignored = set(ignore or ())
    for name in sorted(ignored - {*watch.names}):
        raise rec.RecError(
            f"there is no feature {name!r}", where="--ignore", remedy=suggest(name, watch.names)
        )
    counts = watch.count_source(rec.open_reader(source, columns=[]).config, by)
    signals = [
        replace(each, moved=False, note="it is ignored") if each.feature in ignored and each.limit else each
        for each in watch.compare(counts, threshold)
    ]
    moved = list(dict.fromkeys(each.feature for each in signals if each.moved))
    independent = watch.independent_rows(counts)
    if as_json:
        sizes = {"rows": counts.rows, "independent_rows": round(independent)}
        typer.echo(json.dumps(sizes | {"moved": moved, "signals": list(map(asdict, signals))}, indent=1))
    else:
        _print_table(signals)
        typer.echo("\n".join(["", *_remarks(counts.rows, independent, signals)]))
        typer.echo(f"Moved: {', '.join(moved)}." if moved else "Nothing has moved.")
    if gate and moved:
        raise typer.Exit(_MOVED)


def _print_table(signals: "list[rec.DriftSignal]") -> None:
    from rich.console import Console
    from rich.table import Table

    table, headers = Table("feature", box=None, pad_edge=False), ("nulls", "unknown", "distance", "spelling")
    for header in headers:
        table.add_column(header, justify="right")
    table.add_column("moved")
    for name in dict.fromkeys(each.feature for each in signals):
        own = {each.signal: each for each in signals if each.feature == name}
        moved = ", ".join(signal for signal, each in own.items() if each.moved)
        table.add_row(name, *(_cell(own.get(header)) for header in headers), moved)
    # Names are the user's text, so they are neither read as markup nor cut to fit the terminal.
    Console(width=sys.maxsize, markup=False, emoji=False, highlight=False).print(table)


def _cell(signal: "rec.DriftSignal | None") -> str:
    if signal is None:
        return "-"
    if signal.share is None:
        return f"{signal.distance:.2f}"
    return f"{signal.usual_share:.1%} -> {signal.share:.1%}"


def _remarks(rows: int, independent: float, signals: "list[rec.DriftSignal]") -> list[str]:
    remarks = [f"Compared {rows:,} row(s)."]
    if independent < rows / 2:
        remarks.append(f"They come from few users, and so count as {independent:,.0f}.")
    if independent < 100:
        remarks.append("So few rows can show only a very large change.")
    for each in (each for each in signals if each.note):
        verdict = "cannot read its column" if each.moved else "is not judged in full"
        remarks.append(f"{each.feature} {verdict}: {each.note}.")
    return list(dict.fromkeys(remarks))
