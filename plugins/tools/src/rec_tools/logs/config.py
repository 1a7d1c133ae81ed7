"""The options that describe a log and its counters."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

import rec

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1}


def _in_seconds(span: Any) -> Any:
    if isinstance(span, str) and (found := re.fullmatch(r"([\d.]+) ?([a-zA-Z]+)", span)):
        if found[2] not in _SECONDS:
            raise rec.RecError(f"{span!r} has an unknown unit", remedy="Use s, m, h, d or w, as in 28d.")
        return float(found[1]) * _SECONDS[found[2]]
    return span


def _listed(value: Any) -> Any:
    """YAML reads an unquoted date as one, but a cell is compared with its text."""
    values = value if isinstance(value, list) else [value]
    return [str(each) if hasattr(each, "isoformat") else each for each in values]


Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_in_seconds)]
"""A span such as `28d` or `12h`, in seconds. A bare number is in the unit of a log that has no dates."""

_Values = Annotated[list[bool | str], Field(min_length=1), BeforeValidator(_listed)]
_Number = Annotated[float, Field(allow_inf_nan=False)]


class Condition(rec.Config):
    """What a cell must hold. A bare value or a list stands for `in`. An empty cell meets no condition."""

    model_config = ConfigDict(serialize_by_alias=True)

    among: _Values | None = Field(None, alias="in")
    """The column's value is one of these."""
    except_: _Values | None = Field(None, alias="not")
    """The column's value is none of these."""
    min: _Number | None = None
    """The column's value is at least this."""
    max: _Number | None = None
    """The column's value is at most this."""
    above: _Number | None = None
    """The column's value is more than this."""
    below: _Number | None = None
    """The column's value is less than this."""

    @property
    def compares_numbers(self) -> bool:
        return any(bound is not None for bound in (self.min, self.max, self.above, self.below))

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.among or self.except_ or self.compares_numbers):
            raise rec.RecError("the condition is empty", remedy="Give a value, a list, or {min: 1}.")
        return self


def _spelt_out(condition: Any) -> Any:
    return condition if isinstance(condition, dict | Condition) else {"in": condition}


Conditions = dict[str, Annotated[Condition, BeforeValidator(_spelt_out)]]
Weight = str | dict[str, dict[str, Annotated[_Number, Field(ge=0)]]]


class LogConfig(rec.Config):
    """A log of events, and the tables that describe its users and items."""

    events: rec.Source
    """The log, with a row for each event."""
    user: str = "user"
    """The column that holds the user's id. Rows with no user are left out and counted."""
    item: str = "item"
    """The column that holds the item's id."""
    time: str = "timestamp"
    """The column that holds the event's time, as a number or as a date and time."""
    time_format: str | None = None
    """A `strptime` pattern such as `%d/%m/%Y`, for times whose spelling is ambiguous or unusual."""
    positive: Conditions = Field(default_factory=dict)
    """The conditions that make an event positive, such as `{Quantity: {min: 1}, type: [cart, buy]}`. By
    default, all events are positive."""
    weight: Weight | None = None
    """The weight of each event: the name of a column, or a weight for each type of event, as in
    `{type: {view: 1, buy: 5}}`. By default, every event weighs 1."""
    users: rec.Source | None = None
    """A table with a row for each user."""
    items: rec.Source | None = None
    """A table with a row for each item."""
    user_key: str | None = None
    """The column of ids in `users`, if its name differs from that in the log."""
    item_key: str | None = None
    """The column of ids in `items`, if its name differs from that in the log."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len({self.user, self.item, self.time}) < 3:
            raise rec.RecError("the user, the item and the time must be three different columns")
        if isinstance(self.weight, dict) and len(self.weight) != 1:
            raise rec.RecError("weight must name one column", remedy="Write {type: {view: 1, buy: 5}}.")
        for side, key, table in (("user", self.user_key, self.users), ("item", self.item_key, self.items)):
            if key and not table:
                raise rec.RecError(f"{side}_key is set, but there is no table of {side}s")
        return self


class Counter(rec.Config):
    """A number about the events before a moment."""

    by: Annotated[list[str], BeforeValidator(_listed)]
    """What those events share with the row: any of `user`, `item` and columns of the item table."""
    type: Literal["count", "first", "last", "rate", "repeat_rate"] = "count"
    """`first` and `last` are ages. `rate` is the share of positive events, `repeat_rate` that of repeats."""
    window: Duration | None = None
    """Only events of at most this age count."""
    half_life: Duration | None = None
    """An event of this age counts half."""
    distinct: Literal["user", "item", "time"] | None = None
    """Only the latest event of each user, item or time counts."""
    events: Literal["positive", "all"] = "positive"
    """Which events count."""
    weighted: bool = False
    """Whether an event counts by its weight."""
    smoothing: float = Field(10, gt=0)
    """A rate starts from this many imagined events at the rate of the whole log so far."""
    name: str | None = None
    """The name of its column. By default, the other options spell it."""

    @property
    def column(self) -> str:
        words = [
            *self.by,
            *(["all"] if self.events == "all" else []),
            *(["weighted"] if self.weighted else []),
            f"{self.distinct}s" if self.distinct else self.type,
            *([_shown(self.window)] if self.window else []),
            *([f"half_life_{_shown(self.half_life)}"] if self.half_life else []),
        ]
        return self.name or "_".join(words)

    @model_validator(mode="after")
    def _has_no_idle_option(self) -> Self:
        idle = {
            "count": ["smoothing"],
            "rate": ["distinct", "events"],
            "repeat_rate": ["distinct", "weighted"],
        }.get(self.type, ["window", "half_life", "distinct", "weighted", "smoothing"])
        for option in idle:
            if getattr(self, option) != Counter.model_fields[option].default:
                raise rec.RecError(f"a counter of type {self.type} takes no {option}", remedy="Remove it.")
        if self.type == "repeat_rate" and ("user" in self.by) == ("item" in self.by):
            raise rec.RecError("a repeat_rate is by user or by item", remedy="Put one of them in by.")
        return self


def _shown(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds % _SECONDS[unit] == 0), "")
    return f"{seconds / _SECONDS.get(unit, 1):.10g}{unit}".replace(".", "_")


def default_counters(
    period: float, attributes: Sequence[str] = (), *, has_negatives: bool = False, weighted: bool = False
) -> list[Counter]:
    """Counters that suit a ranker which looks `period` ahead, with three for each of the `attributes`."""
    user, item, pair = ["user"], ["item"], ["user", "item"]
    short, long = period / 4, 3 * period
    options: list[dict[str, Any]] = [
        *({"by": by, "type": kind} for by in (pair, item, user) for kind in ("count", "first", "last")),
        *({"by": pair, "half_life": span} for span in (short, period, long)),
        *({"by": item, "distinct": "user", "window": span} for span in (short, period, long, None)),
        {"by": item, "distinct": "user", "half_life": short / 2},
        {"by": item, "type": "repeat_rate"},
        {"by": user, "type": "repeat_rate"},
        {"by": user, "window": period},
        {"by": user, "distinct": "item"},
        {"by": user, "distinct": "time"},
    ]
    for name in attributes:
        options += [
            {"by": ["user", name], "half_life": long},
            {"by": ["user", name], "type": "last"},
            {"by": [name], "window": period},
        ]
    if has_negatives:
        options += [{"by": by, "type": "rate"} for by in (item, user)]
        options += [{"by": pair, "events": "all", "type": kind} for kind in ("count", "last")]
        options += [{"by": by, "events": "all", "half_life": short} for by in (pair, item)]
    if weighted:
        options += [{"by": by, "weighted": True, "half_life": period} for by in (pair, item)]
    return [Counter(**each) for each in options]
