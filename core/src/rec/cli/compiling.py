"""Compiling kernels ahead, so that no command has to wait for numba."""

import importlib
import importlib.util
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rec.columns.jit import Kernel
from rec.errors import RecError
from rec.plugins.installed import entry_points
from rec.runtime.resources import usable_cores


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
                if b"\n@Kernel\n" in file.read_bytes():
                    yield ".".join([package, *file.relative_to(folder).with_suffix("").parts])


def compile_module(name: str) -> int:
    kernels = [
        each
        for each in vars(importlib.import_module(name)).values()
        if isinstance(each, Kernel) and each.function.__module__ == name
    ]
    for kernel in kernels:
        try:
            kernel.compile(cache=True)
        except RuntimeError as error:
            remedy = "Set NUMBA_CACHE_DIR to a folder that you can write, here and wherever rec runs."
            raise RecError(str(error), remedy=remedy) from None
    return len(kernels)
