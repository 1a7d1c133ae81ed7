"""The versions of the stored formats, and the step that brings each earlier one up to date.

Nothing else in rec knows of earlier formats, and nothing that is stored is rewritten.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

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
        manifest["state"]["defaults"] = {
            "data.conventions": "pyfg",
            "data.shuffle": False,
            "retrieval.positive_histories": True,
        }
    return manifest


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
