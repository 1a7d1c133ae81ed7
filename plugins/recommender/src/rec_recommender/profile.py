"""What a log says about the settings that suit it. `rec init` and a job's unset keys both follow this."""

from dataclasses import dataclass
from math import ceil, floor, log10
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rec import RecError

if TYPE_CHECKING:
    from rec_tools.logs import Events, Log

DAY = 86_400.0

_MONTH, _USERS_FOR_A_MONTH = 28 * DAY, 1000
_PERIOD_SHARES = (0.1, 0.15, 0.05, 0.2, 0.3, 0.02)
"""The shares of the events that the last period may take, from the most preferred."""
_LEAST_SHARES = np.array([0.3, 0.03, 0.03])
"""The shares of the events that the sources, the ranker and the measurement should each have."""
_RARE = 0.02
_COMMON = 0.2
_EVENTS_PROFILED = 2_000_000
_CELLS_PROFILED = 10_000


@dataclass(frozen=True)
class Profile:
    """How a log's users behave."""

    period: float
    """A length for each of the two last periods: in seconds, or in the log's own unit if it has no dates."""
    repeat_share: float
    """The share of positive events whose user had a positive event with the same item at an earlier time."""
    lead_share: float
    """The share of positive events that follow only other events with the item, as a purchase does a view."""

    @property
    def exclude_seen(self) -> bool:
        return self.repeat_share < _RARE

    @property
    def has_leads(self) -> bool:
        """Whether an item is still worth showing after an event that was not positive."""
        return self.lead_share >= _RARE

    @property
    def leads_show_interest(self) -> bool:
        """Whether the sources should learn from the events that are not positive too."""
        return self.lead_share >= _COMMON

    @property
    def sources(self) -> list[str]:
        return ["repeat"] * (self.has_leads or not self.exclude_seen) + ["popular", "item_knn", "ease"]


def profile(log: "Log", period: float | None = None) -> Profile:
    """Profile a log, and refuse one that is too short for this `period` or, if that is unset, for any."""
    events = log.events
    if not events.positive.any():
        raise RecError("no event meets this condition", where="log.positive", remedy="Loosen or remove it.")
    times = np.sort(events.time[events.positive])
    length = period or _suitable_period(events, times, log.clock.dated)
    if not (counts := _counts_by_period(times, length)).all():
        what = ("before the last two periods", "in the last period but one", "in the last period")
        shown = f"{length / DAY:g} days" if log.clock.dated else f"{length:g}"
        raise RecError(
            f"the log is too short for two periods of {shown}: its positive events run from "
            f"{log.clock.show(times[0])} to {log.clock.show(times[-1])}, and none is {what[counts.argmin()]}",
            where="model.period" if period else "log.time",
            remedy="Choose another period, or leave it unset."
            if period
            else "Give a log that spans more times, and check its first and last ones.",
        )
    return Profile(length, *_shares_of_returns(events, len(log.item_ids)))


def period_starts(last_positive: float, period: float) -> tuple[float, float]:
    """When the ranker's period and the measured one begin. The latter ends with the last positive event."""
    first, second = np.nextafter([last_positive - 2 * period, last_positive - period], np.inf)
    return float(first), float(second)


def describing_columns(items: pa.Table) -> tuple[list[str], list[str]]:
    """The columns after the id that hold free text, such as titles, and those that hold attributes."""
    texts, attributes = [], []
    for name in items.column_names[1:]:
        column = items[name]
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            attributes.append(name)
        elif is_text(column) and as_numbers(column) is None:
            cells = column.drop_null()
            cells = cells.take(np.arange(0, len(cells), max(1, len(cells) // _CELLS_PROFILED)))
            has_words = (pc.mean(pc.match_substring(cells, " ")).as_py() or 0) > 0.5
            has_letters = (pc.mean(pc.match_substring_regex(cells, r"\pL\pL")).as_py() or 0) > 0.5
            if 2 * len(cells.unique()) <= len(cells):
                attributes.append(name)
            elif has_words and has_letters:
                texts.append(name)
    return texts, attributes


def is_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def as_numbers(column: pa.ChunkedArray) -> NDArray[np.float32] | None:
    """A column of numbers or of true and false, which may be written as text. A missing value is NaN."""
    if is_text(column):
        text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        text = pc.replace_substring_regex(pc.replace_substring_regex(text, "^true$", "1"), "^false$", "0")
        column = pc.if_else(pc.is_in(text, pa.array(["", "na", "n/a", "null"])), None, text)
    try:
        numbers = column.cast(pa.float64(), safe=False).fill_null(np.nan)
    except pa.ArrowException:
        return None
    return np.asarray(numbers.cast(pa.float32(), safe=False))


def _counts_by_period(times: NDArray[np.float64], period: float) -> NDArray[Any]:
    return np.diff([0, *np.searchsorted(times, period_starts(times[-1], period)), len(times)])


def _suitable_period(events: "Events", times: NDArray[np.float64], is_dated: bool) -> float:
    """Four weeks where they hold enough users, and otherwise about the last tenth of the events."""
    spans = [times[-1] - times[int((1 - share) * (len(times) - 1))] for share in _PERIOD_SHARES]
    lengths = [_rounded(span, is_dated) for span in spans if span > 0]
    recent = events.user[events.positive & (events.time > times[-1] - _MONTH)]
    is_long = 5 * _counts_by_period(times, _MONTH)[0] >= 3 * len(times)
    if is_dated and is_long and np.count_nonzero(np.diff(recent)) >= _USERS_FOR_A_MONTH:
        lengths.insert(0, _MONTH)
    lengths.append((times[-1] - times[0]) / 3 or 1.0)

    def balance(length: float) -> float:
        return min(1.0, float((_counts_by_period(times, length) / len(times) / _LEAST_SHARES).min()))

    return float(max(lengths, key=balance))


def _rounded(span: float, is_dated: bool) -> float:
    """Round up to whole days, hours or minutes, or else to two digits."""
    units = [unit for unit in (DAY, 3600, 60) if is_dated and span >= unit]
    unit = units[0] if units else 10.0 ** (floor(log10(span)) - 1)
    return float(f"{ceil(span / unit) * unit:.12g}")


def _shares_of_returns(events: "Events", items: int) -> tuple[float, float]:
    """The shares of repeats and of leads, among an even sample of the users."""
    events = events[events.user % ceil(len(events) / _EVENTS_PROFILED) == 0]
    _, first, pairs = np.unique(
        events.user.astype(np.int64) * items + events.item, return_index=True, return_inverse=True
    )
    pairs, times = pairs[events.positive], events.time[events.positive]
    first_positive = np.full(len(first), np.inf)
    np.minimum.at(first_positive, pairs, times)
    repeats = times > first_positive[pairs]
    leads = ~repeats & (times > events.time[first][pairs])
    return float(repeats.sum() / max(1, len(times))), float(leads.sum() / max(1, len(times)))
