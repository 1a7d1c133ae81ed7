"""Compiling kernels ahead, so that no command has to wait for numba."""

import importlib
import importlib.util
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rec.columns.jit import Kernel
from rec.errors import RecError
from rec.plugins.installed import entry_points
from rec.runtime.resources import usable_cores

_KERNEL = re.compile(rb"^@Kernel$|njit\(\[.*cache=True", re.MULTILINE)
"""rec's decorator, or numba's with a list of signatures, which it compiles when the module is imported."""


def compile_kernels() -> int:
    """Put the kernels of the core and of the installed plugins in numba's cache, and count them."""
    with ProcessPoolExecutor(min(usable_cores(), 8)) as pool:
        return sum(pool.map(compile_module, modules_with_kernels()))


def modules_with_kernels() -> Iterator[str]:
    """They are found by their text, since importing every module would load every plugin's libraries."""
    entries = [entry for entry in entry_points() if entry.group.partition(".")[0] == "rec"]
    for package in sorted({entry.module.partition(".")[0] for entry in entries}):
        spec = importlib.util.find_spec(package)
        for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
            for file in sorted(folder.rglob("*.py")):
                if _KERNEL.search(file.read_bytes()):
                    yield ".".join([package, *file.relative_to(folder).with_suffix("").parts])


def compile_module(name: str) -> int:
    from numba.core.extending import is_jitted

    members = vars(importlib.import_module(name)).values()
    kernels = [each for each in members if isinstance(each, Kernel) and each.function.__module__ == name]
    for kernel in kernels:
        try:
            kernel.compile(cache=True)
        except RuntimeError as error:
            remedy = "Set NUMBA_CACHE_DIR to a folder that you can write, here and wherever rec runs."
            raise RecError(str(error), remedy=remedy) from None
    jitted = [each for each in members if is_jitted(each) and each.__module__ == name]
    return len(kernels) + sum(bool(each.signatures and each.stats.cache_path) for each in jitted)
