"""The columns that `--label` and `--exclude` name. A name may itself hold a comma or `=`."""

import difflib
import re
from collections.abc import Sequence

import rec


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
                raise _unknown(piece.partition("=")[0], names, "--label")
    return labels


def excluded_in(arguments: Sequence[str], names: Sequence[str]) -> set[str]:
    pieces = [piece for argument in arguments for piece in _pieces(argument, names)]
    wanted = [piece if piece in names else piece.strip() for piece in pieces]
    if unknown := [name for name in wanted if name and name not in names]:
        raise _unknown(unknown[0], names, "--exclude")
    return set(wanted)


def is_unnamed(names: Sequence[str]) -> bool:
    """Whether they are those that a reader gives a file with no header."""
    return list(names) == [f"c{place}" for place in range(len(names))]


def is_frame_index(name: str, names: Sequence[str]) -> bool:
    """Whether pandas stored a frame's index there. In a CSV header it is the first name, and empty."""
    is_nameless = name == names[0] == "c0" and "c1" not in names
    return is_nameless or bool(re.fullmatch(r"__index_level_\d+__|Unnamed: 0(\.\d+)*", name))


def _pieces(argument: str, names: Sequence[str]) -> list[str]:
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


def _unknown(name: str, names: Sequence[str], option: str) -> rec.RecError:
    by_lower_case = {each.lower(): each for each in names}
    remedy = f"Choose from: {', '.join(map(repr, names[:50]))}{', ...' if len(names) > 50 else '.'}"
    if is_unnamed(names):
        remedy = f"With no header, the columns are c0 to {names[-1]}, unless --columns names them."
    elif nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        remedy = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return rec.RecError(f"there is no column {name!r}", where=option, remedy=remedy)
