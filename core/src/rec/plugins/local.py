"""Importing the Python files that a job lists under `plugins:`."""

import hashlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rec.errors import RecError
from rec.plugins.installed import remedy_for
from rec.runtime.secrets import without_credentials

_SOURCE = "__rec_source__"


def source_of(module: ModuleType) -> bytes:
    """The code that `import_file` ran. The file may have been edited since."""
    source: bytes = module.__dict__[_SOURCE]
    return source


def import_file(file: str) -> ModuleType:
    """Run a file as a module, once for each path and content.

    The module's name is the same in every process, so that its classes can be pickled.
    """
    if "://" in file:
        raise RecError(
            f"the plugin {without_credentials(file)} is not a local file", remedy="Download it first."
        )
    path = Path(file).resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise RecError(f"cannot read the plugin {file}: {error.strerror}") from error
    digest = hashlib.sha256(bytes(path) + b"\0" + source).hexdigest()[:12]
    name = re.sub(r"\W", "_", f"rec_local_{path.stem}_{digest}")
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    module.__dict__[_SOURCE] = source
    try:
        # Not through importlib, whose bytecode cache misses an edit made within the same second.
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        del sys.modules[name]
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise RecError(
            f"the plugin failed at {place}: {type(error).__name__}: {error}", remedy=remedy_for(error)
        ) from error
    return module
