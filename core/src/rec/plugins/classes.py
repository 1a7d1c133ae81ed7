"""A class that a job's dict gives as a component, such as one from a notebook's cell.

Its source, with all that it uses, is written to a plugin file. That file is what runs, what a checkpoint
remembers and what an export carries, so redefining the class changes no job that is already loaded.
"""

import hashlib
import re
import uuid
from pathlib import Path
from typing import Any

from rec.errors import RecError
from rec.plugins.class_source import ClassSource
from rec.plugins.installed import entry_points
from rec.plugins.local import import_file
from rec.plugins.registry import group_of

_FILE = '''"""Written by rec from the class {name}, as it was when a job named it."""

{source}


@__import__("rec").hookimpl
def rec_components():
    return {{{group!r}: {{{registered!r}: {name}}}}}
'''
_FILE_NAME = re.compile(r"class-(\w+)-[0-9a-f]{16}\.py")
_CODE_NOT_RECORDED = ("rec.readers", "rec.datasets", "rec.samplers", "rec.optimizers", "rec.schedulers")
"""A run records only the names of these components, so their names must change with their code."""
_written: dict[bytes, dict[str, Any]] = {}
"""The code that this process has written, with its outline from before any run could change it."""


def store_class(component: type[Any], folder: Path) -> tuple[str, str | None]:
    """The name by which a job can choose the class, and the plugin file for it unless it is installed."""
    group, name = group_of(component), component.__name__
    for entry in entry_points().select(group=group):
        if (entry.module, entry.attr) == (component.__module__, component.__qualname__):
            return entry.name, None
    source = ClassSource(component)
    digest = hashlib.sha256(source.text.encode()).hexdigest()[:16]
    registered = f"{name}_{digest[:8]}" if group in _CODE_NOT_RECORDED else name
    code = _FILE.format(name=name, source=source.text, group=group, registered=registered).encode()
    path = folder / f"class-{name}-{digest}.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not path.is_file() or path.read_bytes() != code:
            partial = folder / f".{uuid.uuid4().hex}.partial"  # Several ranks may write at once.
            partial.write_bytes(code)
            partial.replace(path)
    except OSError as error:
        raise RecError(f"cannot write the class {name} to {folder}: {error.strerror}") from error
    if code not in _written:
        _written[code] = source.outline(vars(import_file(str(path))))
    source.require_same(_written[code])
    return registered, str(path)


def stored_class_name(file: str) -> str | None:
    """The name of the class, if `store_class` wrote this plugin file."""
    return found[1] if (found := _FILE_NAME.fullmatch(Path(file).name)) else None


def is_own_class(file: Path) -> bool:
    """Whether a file has just the code that this process wrote for one of its classes, and has run."""
    return file.read_bytes() in _written
