"""Components and hooks, from installed packages and from a job's own files."""

from collections.abc import Sequence
from typing import Any

import pluggy
from importlib_metadata import entry_points

from rec.errors import RecError, suggest
from rec.plugins import hookspecs


class Plugins:
    """What is installed, plus the local `files` that a job lists under `plugins:`."""

    def __init__(self, files: Sequence[str] = ()) -> None:
        self.files = tuple(files)

    def names(self, group: str) -> list[str]:
        """The components of an entry-point group, none of which is imported."""
        return sorted(entry_points(group=group).names)

    def load(self, group: str, name: str) -> type[Any]:
        """Import one component."""
        if name not in self.names(group):
            raise RecError(f"{name!r} is not in {group}", remedy=suggest(name, self.names(group)))
        component: type[Any] = entry_points(group=group)[name].load()
        return component

    def hooks(self) -> pluggy.HookRelay:
        """A fresh set of listeners. One that is a class is instantiated, so it can keep a run's state."""
        manager = pluggy.PluginManager("rec")
        manager.add_hookspecs(hookspecs)
        return manager.hook
