"""What a comparison of exports has found, with its verdicts, as a table and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import typer

import rec
from rec_tools.compare.table import number, print_table, printable

Verdict = Literal["better", "worse", "higher", "lower", "within noise", "no interval", "undefined"]


def gate_confidence(comparisons: int) -> float:
    """Bonferroni's level, at which all the gated intervals together hold 95% of the time."""
    return 1 - 0.05 / comparisons


@dataclass(frozen=True)
class Comparison:
    """One later export against the first, by one metric. A number that the rows do not define is None."""

    export: str
    metric: str
    slice: str | None
    baseline: float | None
    value: float | None
    difference: float | None
    low: float | None
    high: float | None
    higher_is_better: bool | None
    gated: bool
    fails_gate: bool
    """Whether it is worse even by the gate's interval, which is wider where several comparisons are gated."""
    note: str

    @property
    def verdict(self) -> Verdict:
        if self.difference is None:
            return "undefined"
        if self.low is None or self.high is None:
            return "no interval"
        if self.low <= 0 <= self.high:
            return "within noise"
        if self.higher_is_better is None:
            return "higher" if self.low > 0 else "lower"
        return "better" if (self.low > 0) == self.higher_is_better else "worse"


@dataclass(frozen=True)
class Result:
    exports: list[str]
    rows: int
    by: str | None
    comparisons: list[Comparison]
    notes: list[str]

    @property
    def gate(self) -> Literal["passed", "failed", "undecided"] | None:
        """A gate passes only if each of its comparisons has an interval."""
        if any(each.fails_gate for each in self.comparisons):
            return "failed"
        if self._gated("undefined", "no interval"):
            return "undecided"
        return "passed" if any(each.gated for each in self.comparisons) else None

    def why_undecided(self) -> rec.RecError:
        first = self._gated("undefined", "no interval")[0]
        return rec.RecError(
            printable(
                f"these rows cannot show whether {first.export} is worse in {first.metric}: {first.note}"
            ),
            where="--gate",
            remedy="Give other rows, name the users' column with --by, or choose the metrics with --metric.",
        )

    def as_json(self) -> dict[str, Any]:
        comparisons = [asdict(each) | {"verdict": each.verdict} for each in self.comparisons]
        return asdict(self) | {"comparisons": comparisons, "gate": self.gate}

    def print(self) -> None:
        drawn = f"by {self.by}" if self.by else "row by row"
        typer.echo(
            printable(f"Compared with {self.exports[0]} on {self.rows:,} rows, resampled {drawn}.") + "\n"
        )
        headers = ["export", "metric", "baseline", "value", "difference", "95% interval", "verdict"]
        print_table(headers, map(_cells, self.comparisons), right=range(2, 6))
        noted = [each for each in self.comparisons if each.note and each.low is not None and not each.slice]
        lines = [*dict.fromkeys(f"{each.metric}: {each.note}" for each in noted), *self.notes]
        count = sum(each.gated for each in self.comparisons)
        for each in sorted(self._gated("worse"), key=lambda each: each.fails_gate):
            if each.fails_gate:
                lines.append(f"The gate has failed: {each.export} is worse in {each.metric}.")
            else:
                lines.append(
                    f"{each.export} looks worse in {each.metric}, but that can be chance among {count} gated "
                    f"comparisons: its {gate_confidence(count):.2%} interval holds zero."
                )
        if self.gate == "passed":
            gated = ", ".join(dict.fromkeys(each.metric for each in self.comparisons if each.gated))
            lines.append(f"The gate has passed: no export is worse beyond noise in {gated}.")
        if lines:
            typer.echo("\n".join(["", *map(printable, lines)]))

    def _gated(self, *verdicts: Verdict) -> list[Comparison]:
        return [each for each in self.comparisons if each.gated and each.verdict in verdicts]


def _cells(each: Comparison) -> list[str]:
    return [
        each.export,
        f"{each.metric}/{each.slice}" if each.slice else each.metric,
        number(each.baseline),
        number(each.value),
        number(each.difference, "+"),
        "-" if each.low is None else f"{number(each.low, '+')} to {number(each.high, '+')}",
        _verdict_cell(each),
    ]


def _verdict_cell(each: Comparison) -> str:
    if each.gated and each.verdict == "worse":
        return "worse, fails the gate" if each.fails_gate else "worse, but within the gate's noise"
    return each.note if each.note and each.low is None else each.verdict
