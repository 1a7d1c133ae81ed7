"""The options of the model that `rec init` writes for a log. A run would choose the same ones."""

from rec_recommender.profile import DAY, describing_columns, profile
from rec_tools.logs import Log

_UNITS = {"d": DAY, "h": 3600, "m": 60}


def choose_options(log: Log) -> dict[str, tuple[object, str]]:
    """Each option's value, with a sentence that says why."""
    found = profile(log)
    repeats = f"{found.repeat_share:.1%} of the events repeat an item that the user has had before."
    options: dict[str, tuple[object, str]] = {
        "sources": (found.sources, "Each proposes candidates."),
        "ranker": ("lightgbm", "It orders them, and is left out unless it beats the best source."),
        "exclude_seen": (found.exclude_seen, repeats),
        "period": (
            _duration(found.period, log.clock.dated),
            "The last such period measures the result, and the one before it teaches the ranker.",
        ),
    }
    texts, attributes = describing_columns(log.items)
    if texts:
        options["text_fields"] = (texts, "Items with the same words count as alike, which reaches new items.")
    if attributes:
        options["attribute_fields"] = (attributes, "Items with the same values count as alike.")
    return options


def _duration(length: float, is_dated: bool) -> str | int | float:
    """The length as a job writes it, such as `28d`."""
    for unit, seconds in _UNITS.items():
        if is_dated and length % seconds == 0:
            return f"{length // seconds:.0f}{unit}"
    return int(length) if length.is_integer() else length
