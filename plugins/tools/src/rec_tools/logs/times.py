"""How a log spells its times, and the SQL that reads them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa

import rec
from rec_tools.logs.database import Database

_UNITS = {10**exponent: 10 ** (exponent - 8) for exponent in (8, 11, 14, 17)}
"""For s, ms, us and ns: the least number that is taken for a Unix time (1973), and the units in a second."""
_ISO_TIME = "an ISO 8601 date or time, such as 2024-03-01 or 2024-03-01T18:30:00+01:00"
_FORMAT_OPTION = "time_format (--time-format)"

# The patterns keep DuckDB from guessing: it would take 01/02/24 for the year 1, and IST for India.
# The first case of `as_number` and of `as_moment` is a quicker way to read the commonest spelling.
_MACROS = r"""
CREATE MACRO as_number(text) AS CASE
    WHEN regexp_full_match(text, '\d{1,18}') THEN try_cast(text AS BIGINT)::DECIMAL(38, 9)
    ELSE try_cast(text AS DECIMAL(38, 9))
END;
CREATE MACRO is_iso(text) AS regexp_full_match(
    text,
    '\d{4}[-/]\d\d?[-/]\d\d?([T ]\d\d?(:\d\d(:\d\d([.,]\d+)?)?)?'
    || '( *(Z|UTC|GMT)| *(UTC|GMT)?[+-]\d\d(:?\d\d)?( [A-Z]+)?)?)?'
);
CREATE MACRO without_zone_names(text) AS regexp_replace(text, ' *(Z|UTC|GMT| [A-Z]+$)| +([+-])', '\2', 'g');
CREATE MACRO with_seconds(text) AS regexp_replace(
    regexp_replace(text, '^(.{8,10}[T ]\d\d?)($|[+-])', '\1:00\2'), '([T ]\d\d?:\d\d)($|[+-])', '\1:00\2'
);
CREATE MACRO as_moment(text) AS CASE
    WHEN regexp_full_match(text, '\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?Z?)?')
    THEN epoch_us(try_cast(text AS TIMESTAMP))::DECIMAL(38, 9)
    WHEN is_iso(text)
    THEN epoch_us(try_cast(with_seconds(without_zone_names(replace(text, ',', '.'))) AS TIMESTAMPTZ))
        ::DECIMAL(38, 9)
        + try_cast('0.' || regexp_extract(text, '[.,]\d{6}(\d+)', 1) || '0' AS DECIMAL(10, 9))
END;
CREATE MACRO in_format(text, pattern) AS CASE
    WHEN year(try_strptime(text, pattern)) >= 1000 THEN epoch_us(try_strptime(text, pattern))::DECIMAL(38, 9)
END;
"""


@dataclass(frozen=True)
class Spelling:
    """Times are numbers, or fit a `strptime` pattern, or else are ISO 8601.

    Each is read as a moment: an exact decimal that is the number itself, or the microseconds since 1970.
    """

    are_numbers: bool = False
    pattern: str | None = None

    def __str__(self) -> str:
        if self.are_numbers:
            return "a number, as the first event's time is"
        return f"a time of the form {self.pattern}" if self.pattern else _ISO_TIME

    def moment(self, text: str) -> tuple[str, list[str]]:
        """The SQL that reads the SQL `text` as a moment, and its parameters."""
        if self.pattern:
            return f"in_format({text}, $1)", [self.pattern]
        return f"{'as_number' if self.are_numbers else 'as_moment'}({text})", []


def find_spelling(database: Database, column: str, pattern: str | None) -> Spelling:
    """The spelling of `stamp` in the view `stamps`. The first cell suggests it, and the others settle it."""
    database.run(_MACROS)
    where = f"column {column!r}"
    if pattern:
        try:
            database.one("SELECT in_format('', $1)", [pattern])
        except duckdb.Error:
            remedy = f"Set {_FORMAT_OPTION} to one such as %d/%m/%Y %H:%M."
            raise rec.RecError(f"{pattern!r} is not a strptime pattern", where=where, remedy=remedy) from None
        return Spelling(pattern=pattern)
    (first,) = database.one("SELECT stamp FROM stamps WHERE row = (SELECT min(row) FROM stamps)")
    is_number, is_iso = database.one("SELECT as_number($1) IS NOT NULL, is_iso($1)", [first or "0"])
    if is_number or is_iso:
        return Spelling(are_numbers=is_number)
    misfits = _misfits(database, "stamps", first)
    fitting = [pattern for pattern, count in misfits.items() if not count]
    if len(fitting) > 1:
        raise rec.RecError(
            f"the day and the month of times such as {first!r} could be swapped",
            where=where,
            remedy=f"Set {_FORMAT_OPTION} to {' or '.join(map(repr, fitting))}.",
        )
    return Spelling(pattern=min(misfits, key=misfits.__getitem__, default=None))


def seconds_since_1970(database: Database, spelling: Spelling, column: str) -> tuple[str, list[str]] | None:
    """The SQL for them in `events`, and its parameters. None for numbers that are no dates or Unix times."""
    if not spelling.are_numbers:
        return "moment::DOUBLE / 1e6", []
    (last,) = database.one("SELECT max(moment) FROM events")
    misfits = _misfits(database, "(SELECT moment::HUGEINT::VARCHAR AS stamp FROM events)", f"{last:.0f}")
    if fitting := [pattern for pattern, count in misfits.items() if not count]:
        # 20110301 is a day in 2011 and an hour in 2020. As in `rec init`, the column's name decides.
        pattern = fitting[-1 if "hour" in column.lower() else 0]
        return "in_format(moment::HUGEINT::VARCHAR, $1)::DOUBLE / 1e6", [pattern]
    return next(((f"moment::DOUBLE / {unit}", []) for unit in _unix_unit(last)), None)


def as_logs_number(microseconds: Decimal, first: Decimal, last: Decimal) -> Decimal | None:
    """A date as a log of numbers spells it, if they are Unix times or digits such as 20240301."""
    seconds = microseconds / 10**6
    ends = {}
    for pattern, times in rec.times_by_format(pa.array([f"{first:.0f}", f"{last:.0f}"])).items():
        ends[Decimal(datetime.fromtimestamp(float(seconds), UTC).strftime(pattern))] = float(times[1])
    for per_second in _unix_unit(last):
        ends[seconds * per_second] = float(last / per_second)
    # 2024030112 is both an hour in 2024 and a Unix time in 2034. The one nearer to the date is meant.
    return min(ends, key=lambda number: abs(ends[number] - float(seconds)), default=None)


def _unix_unit(last: Decimal) -> list[int]:
    """The units in a second, or nothing if `last` is no Unix time."""
    return [per_second for least, per_second in _UNITS.items() if least <= last < 1000 * least]


def _misfits(database: Database, stamps: str, example: str) -> dict[str, int]:
    """For each common pattern that the example fits, how many of the stamps do not fit it."""
    query = f"SELECT count(*) FROM {stamps} WHERE stamp <> '' AND in_format(stamp, $1) IS NULL"
    return {
        pattern: database.one(query, [pattern])[0] for pattern in rec.times_by_format(pa.array([example]))
    }
