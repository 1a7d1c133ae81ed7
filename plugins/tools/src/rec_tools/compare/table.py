"""Printing tables whose cells hold users' text."""

import sys
from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> None:
    """`right` has the indices of the columns that are aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(printable(header), justify="right" if index in right else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    # The text is neither read as markup nor cut to fit the terminal.
    Console(width=sys.maxsize, markup=False, emoji=False, highlight=False).print(table)


def printable(text: str) -> str:
    """The text with its control characters escaped, so that it cannot move the cursor or forge a line."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def number(value: float | None, sign: str = "") -> str:
    """Four decimals. A value too small for them has an exponent, so that it does not pass for zero."""
    if value is None:
        return "undefined"
    return f"{value:{sign}.1e}" if 0 < abs(value) < 0.0001 else f"{value:{sign}.4f}"
