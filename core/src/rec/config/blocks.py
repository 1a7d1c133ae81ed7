"""The top-level keys that plugins add to a job, through the entry-point group `rec.blocks`."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from rec.config.base import Config, validate
from rec.config.mistakes import Mistake, mistakes_of
from rec.errors import RecError, suggest
from rec.plugins.registry import BLOCKS, Plugins

_PACKAGES = {"mlflow": "rec-mlflow", "retrieval": "rec-models", "tree": "rec-models"}
"""The top-level keys that rec's own packages own, for the remedy when one is not installed."""


class JobBlock(Config):
    """The options under a top-level key of a job, which a plugin owns.

    Register the class in the group `rec.blocks`, under the key's name. A job then has an attribute of that
    name, which is None if the job leaves the key out. Only a job that has the key imports the class.
    """

    shapes_result: ClassVar[bool] = True
    """Whether the options can change what a run learns. If not, they may change freely before a resume."""

    @classmethod
    def exported(cls) -> "type[JobBlock] | None":
        """The class whose keys an export keeps: this one, one of its bases, or None to keep nothing.

        The job of an export holds an instance of that class.
        """
        return None


def block_class(key: str, plugins: Plugins) -> type[JobBlock]:
    """Import the class that is registered for a top-level key."""
    block = plugins.load(BLOCKS, key)
    if not issubclass(block, JobBlock):
        raise RecError(
            f"the block {key!r} of {plugins.find(BLOCKS, key).origin} is not a rec.JobBlock",
            remedy=f"Derive {block.__qualname__} from it.",
        )
    if key.startswith("_") or key in ("block", "blocks", "registry") or hasattr(Config, key):
        raise RecError(
            f"the block {key!r} has the name of something that every job has",
            remedy=f"Register {block.__qualname__} under another name.",
        )
    return block


def is_block(key: str, plugins: Plugins) -> bool:
    """Whether a plugin owns `key`, or one of rec's own packages would if it were installed."""
    return key in _PACKAGES or key in plugins.names(BLOCKS)


def read_blocks(
    options: Mapping[str, Any], plugins: Plugins, *, own_keys: Collection[str], in_export: bool
) -> tuple[dict[str, JobBlock], list[Mistake]]:
    """The blocks among a job's `options` that are not its `own_keys`, and the mistakes in them."""
    blocks: dict[str, JobBlock] = {}
    mistakes: list[Mistake] = []
    for key, value in options.items():
        if key in own_keys or (value is None and is_block(key, plugins)):
            continue
        could_be_block = isinstance(value, Mapping | JobBlock | None) and plugins.may_offer(BLOCKS, key)
        if not (could_be_block or key in plugins.names(BLOCKS)):
            nearest = suggest(str(key), [*own_keys, *plugins.names(BLOCKS)])
            remedy = f"Run `pip install {_PACKAGES[key]}`." if key in _PACKAGES else nearest
            mistakes.append(Mistake((key,), "unknown key", remedy, kind="unknown"))
            continue
        try:
            block = block_class(key, plugins)
            blocks[key] = validate((block.exported() or block) if in_export else block, value, plugins)
        except RecError as error:
            mistakes += mistakes_of(error, (key,))
    return blocks, mistakes


def keys_not_exported(blocks: Mapping[str, JobBlock]) -> set[str]:
    """The dotted keys of `blocks` that an export leaves out."""
    keys: set[str] = set()
    for name, block in blocks.items():
        if (kept := block.exported()) is None:
            keys.add(name)
        else:
            dropped = type(block).model_fields.items()
            keys |= {f"{name}.{field.alias or key}" for key, field in dropped if key not in kept.model_fields}
    return keys
