"""The versions of the stored formats, and the step that brings each earlier one up to date.

Nothing else in rec knows of earlier formats, and nothing that is stored is rewritten.
"""

import base64
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

CHECKPOINT_FORMAT = 2
EXPORT_FORMAT = 3

BlockT = TypeVar("BlockT", bound=BaseModel)


def upgraded_checkpoint(manifest: dict[str, Any]) -> dict[str, Any]:
    """The content of a `checkpoint.json` in the present format."""
    if manifest["format_version"] == 1:
        # Format 1 knew only pyfg's conventions, shuffled only if asked, and learned every step of a history.
        manifest["job"]["data"]["conventions"] = "pyfg"
        if holdout := manifest["job"]["data"].get("holdout"):
            holdout |= {"test_fraction": None, "test_since": None, "format": None, "train_undated": False}
        manifest["job"]["train"].setdefault("parameter_groups", [])
        _drop_guessed_encodings(manifest["job"])
        manifest["state"]["defaults"] = {
            "data.conventions": "pyfg",
            "data.shuffle": False,
            "retrieval.positive_histories": True,
        }
    return manifest


def _drop_guessed_encodings(options: Any) -> None:
    """Format 1 guessed a file's encoding. An option that a record lacks may take any value in a resume."""
    if isinstance(options, dict):
        if "uri" in options and options.get("encoding", "") is None:
            del options["encoding"]
        for inner in options.values():
            _drop_guessed_encodings(inner)


def upgraded_position(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A saved position in the present format.

    Format 1 had partly consumed windows, which lay before `places`. Each split of such a window goes back to
    where the window began, with a bit for each later row that says whether it is consumed.
    """
    if saved.get("format") != 1:
        return saved
    places, left = dict(saved["places"]), dict[str, list[NDArray[np.int64]]]()
    for window in saved["windows"]:
        size = sum(rows for _, _, rows in window["stretches"])
        order = np.random.RandomState(np.random.PCG64(window["seed"])).permutation(size)
        untaken = order[window["taken"] :]
        for split, start, rows in window["stretches"]:
            left.setdefault(str(split), []).append(start[0] + untaken[(untaken >= 0) & (untaken < rows)])
            places[str(split)] = min(places[str(split)], start, key=lambda place: place[0])
            untaken = untaken - rows
    taken = {}
    for split, numbers in left.items():
        first = places[split][0]
        marks = np.ones(saved["places"][split][0] - first, np.bool_)
        marks[np.concatenate(numbers) - first] = False
        taken[split] = [first, base64.b64encode(np.packbits(marks).tobytes()).decode()]
    added = {"is_small": False, "rounds": [], "taken": taken, "contents": {}}
    return {**saved, **added, "format": 2, "places": places}


def export_overrides(format_version: int) -> list[str]:
    """The `key=value` changes that give an export's job the meaning that it had when it was written."""
    return ["data.conventions=pyfg"] if format_version < 3 else []


def with_defaults(block: BlockT, defaults: Mapping[str, Any]) -> BlockT:
    """A copy of a job in which the dotted keys that it leaves unset have the values in `defaults`."""
    for path, value in defaults.items():
        key, _, rest = path.partition(".")
        if rest and isinstance(inner := getattr(block, key, None), BaseModel):
            block = block.model_copy(update={key: with_defaults(inner, {rest: value})})
        elif not rest and key in type(block).model_fields and key not in block.model_fields_set:
            block = block.model_copy(update={key: value})
    return block
