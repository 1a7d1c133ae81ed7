"""Column names: which ones `--label` and `--exclude` mean, and what a name says of its column."""

import difflib
import re
from collections.abc import Sequence

import rec

_ID_WORDS = {"id", "ids", "uid", "uuid", "key", "code", "zip", "zipcode", "userid", "itemid", "movieid"}
_ID_WORDS |= {"categorical", "category", "cat", "sku", "isbn"}
_ID_NAMES = {"user", "item", "movie", "product", "customer", "session", "ad", "shop", "store", "brand"}
_ID_NAMES |= {"city", "country", "region", "type", "index"}
_WORD_IN_ID = re.compile(
    r"((paid|valid|void|acid|fluid|liquid|lipid|solid|humid|hybrid|covid|android|thyroid|steroid|medicaid|rapid|rigid)"
    r"|^(max|min|avg|num|top|last|high|low|win|winning|opening|pay)?(bid|kid|grid|aid|mid|did|said|laid|resid))s?$"
)
"""English words that only happen to end in `id`."""
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at", "created", "updated"}
_TIME_WORDS |= {"t", "when", "unix"}


def labels_in(arguments: Sequence[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Each label column, with the values that were named as its positives."""
    labels: dict[str, list[str]] = {}
    for argument in arguments:
        values: list[str] = []
        for piece in [argument] if _label(argument, names) == (argument, []) else _pieces(argument, names):
            if found := _label(piece, names):
                name, named = found
                labels.setdefault(name, []).extend(named)
                values = labels[name] if named else []
            elif values:
                values[-1] += f",{piece}"
            else:
                raise unknown_column(piece.partition("=")[0], names, "--label")
    return labels


def excluded_in(arguments: Sequence[str], names: Sequence[str]) -> set[str]:
    pieces = [piece for argument in arguments for piece in _pieces(argument, names)]
    wanted = [piece if piece in names else piece.strip() for piece in pieces]
    if unknown := [name for name in wanted if name and name not in names]:
        raise unknown_column(unknown[0], names, "--exclude")
    return set(wanted)


def is_unnamed(names: Sequence[str]) -> bool:
    """Whether these are the names that a reader gives the columns of a file with no header."""
    return list(names) == [f"c{index}" for index in range(len(names))]


def is_frame_index(name: str, names: Sequence[str]) -> bool:
    """Whether the column is a pandas index. In a CSV file, that is the first column and has no name."""
    is_nameless = name == names[0] == "c0" and "c1" not in names
    return is_nameless or bool(re.fullmatch(r"__index_level_\d+__|Unnamed: 0(\.\d+)*", name))


def words_of(name: str) -> set[str]:
    """`PassengerId`, `passenger_id` and `passenger id 2` all give `passenger` and `id`."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def is_id_name(name: str) -> bool:
    """True for `user_id`, `visitorid` and `user`, but not for `paid` or `amountpaid`."""
    words = words_of(name)
    last_words = (word for word in words if name.lower().rstrip("0123456789_ ").endswith(word))
    ends_in_id = any(word.endswith(("id", "ids")) and not _WORD_IN_ID.search(word) for word in last_words)
    return bool(ends_in_id or words & _ID_WORDS or (len(words) == 1 and words <= _ID_NAMES))


def is_time_name(name: str) -> bool:
    return any(word in _TIME_WORDS or word.endswith(("time", "timestamp", "date")) for word in words_of(name))


def _pieces(argument: str, names: Sequence[str]) -> list[str]:
    """An argument split at its commas, unless they are part of a column's name."""
    is_one = any(argument == name or ("," in name and argument.startswith(f"{name}=")) for name in names)
    return [argument] if is_one else argument.split(",")


def _label(piece: str, names: Sequence[str]) -> tuple[str, list[str]] | None:
    for text in (piece, piece.strip()):
        if text in names:
            return text, []
        if starts := [name for name in names if text.startswith(f"{name}=")]:
            name = max(starts, key=len)
            return name, [text[len(name) + 1 :]]
    return None


def unknown_column(name: str, names: Sequence[str], option: str) -> rec.RecError:
    by_lower_case = {each.lower(): each for each in names}
    remedy = f"Choose from: {', '.join(map(repr, names[:50]))}{', ...' if len(names) > 50 else '.'}"
    if is_unnamed(names):
        remedy = f"With no header, the columns are c0 to {names[-1]}, unless --columns names them."
    elif nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        remedy = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return rec.RecError(f"there is no column {name!r}", where=option, remedy=remedy)
