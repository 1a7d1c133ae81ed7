"""Components and hooks, from installed packages and from a job's own files."""

import inspect
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pluggy
from importlib_metadata import EntryPoint, EntryPoints

import rec
from rec.errors import RecError, suggest
from rec.plugins import hooks as hookspecs
from rec.plugins.installed import CORE, absent_package, entry_points, import_entry, package_of
from rec.plugins.local import import_file, source_of

logger = logging.getLogger(__name__)

_BASES = {
    "rec.readers": "BaseReader",
    "rec.writers": "BaseWriter",
    "rec.datasets": "BaseDataset",
    "rec.features": "BaseFeature",
    "rec.fg_engines": "BaseEngine",
    "rec.samplers": "BaseSampler",
    "rec.tasks": "BaseTask",
    "rec.models": "Model",
    "rec.encoders": "SequenceEncoder",
    "rec.losses": "BaseLoss",
    "rec.metrics": "BaseMetric",
    "rec.optimizers": "BaseOptimizer",
    "rec.schedulers": "BaseLR",
}
BLOCKS = "rec.blocks"
GROUPS = (*_BASES, BLOCKS)
_HOOKS = [name for name in vars(hookspecs) if name.startswith("rec_")]


@dataclass(frozen=True)
class Offer:
    """One claim to a component's name."""

    group: str
    name: str
    origin: str
    """The package, or the local file."""
    target: EntryPoint | type[Any]

    def load(self) -> type[Any]:
        component = import_entry(self.target) if isinstance(self.target, EntryPoint) else self.target
        if not isinstance(component, type):
            raise RecError(f"{self.name!r} of {self.origin} is not a class")
        base = _BASES.get(self.group)
        # The core's `sequence` stands among the features, but only groups them.
        if base and self.origin != CORE and not issubclass(component, getattr(rec, base)):
            raise RecError(
                f"the {kind_of(self.group)} {self.name!r} of {self.origin} is not a rec.{base}",
                remedy=f"Derive {component.__qualname__} from it, or register it in another group.",
            )
        if inspect.isabstract(component):
            lacking = " and ".join(f"`{name}`" for name in sorted(vars(component)["__abstractmethods__"]))
            raise RecError(
                f"the {kind_of(self.group)} {self.name!r} of {self.origin} lacks {lacking}",
                remedy=f"Define {lacking} in the class {component.__qualname__}.",
            )
        return component


class Plugins:
    """The registry of installed components, and of those in the local `files` that a job lists.

    Creating it runs those files.
    """

    def __init__(self, files: Sequence[str] = ()) -> None:
        self.files = tuple(files)
        self._broken: dict[EntryPoint, str] = {}
        self._loaded: dict[tuple[str, str], type[Any]] = {}
        modules = {import_file(file): file for file in self.files}
        self._modules = {file: module for module, file in modules.items()}
        self._local = [offer for file, module in self._modules.items() for offer in _offers_of(module, file)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plugins) and self.files == other.files

    def __hash__(self) -> int:
        return hash(self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plugins, (self.files,)

    def offers(self, group: str | None = None) -> list[Offer]:
        """The components of one entry-point group or of all, none of which is imported."""
        return [offer for offer in self._offers if group in (None, offer.group)]

    def names(self, group: str) -> list[str]:
        """The names in an entry-point group."""
        return sorted({offer.name for offer in self.offers(group)})

    def may_offer(self, group: str, name: str) -> bool:
        """False if the name is certainly unknown."""
        return name in self.names(group)

    def load(self, group: str, name: str) -> type[Any]:
        """Import one component."""
        if (group, name) not in self._loaded:
            self._loaded[group, name] = self.find(group, name).load()
        return self._loaded[group, name]

    def find(self, group: str, name: str) -> Offer:
        """Return the offer that is registered under a name, without importing it."""
        claims = [offer for offer in self.offers(group) if offer.name == name]
        if not claims:
            raise self._unknown(group, name)
        if len(claims) > 1:
            origins = " and ".join(sorted(offer.origin for offer in claims))
            raise RecError(
                f"the {kind_of(group)} {name!r} is claimed by {origins}",
                remedy="Remove one of them, or rename its component.",
            )
        return claims[0]

    def local_files_providing(self, components: Iterable[type[Any]]) -> list[str]:
        """Those of `files` that register any of `components`."""
        wanted = set(components)
        return list(dict.fromkeys(offer.origin for offer in self._local if offer.target in wanted))

    def code_of(self, file: str) -> bytes:
        """One of `files`, as it was when it was run."""
        return source_of(self._modules[file])

    def hooks(self) -> pluggy.HookRelay:
        """A fresh set of listeners. One that is a class is instantiated, so it can keep a run's state."""
        manager = empty_manager()
        for entry in self._entry_points.select(group="rec"):
            if (listener := self._listener(entry)) is not None and not manager.is_registered(listener):
                manager.register(listener, f"{package_of(entry)}:{entry.name}")
        for file, module in self._modules.items():
            manager.register(module, file)
        return manager.hook

    def has_listener(self, name: str) -> bool:
        """Whether an installed package has working hooks under this name."""
        entries = self._entry_points.select(group="rec", name=name)
        return any(self._listener(entry) is not None for entry in entries)

    @cached_property
    def _entry_points(self) -> EntryPoints:
        return entry_points()

    @cached_property
    def _offers(self) -> list[Offer]:
        offers = []
        for entry in self._entry_points:
            if entry.group.startswith("rec."):
                offers.append(Offer(entry.group, entry.name, package_of(entry), entry))
            # The core's own listeners add no components, so they need not be imported for this.
            elif entry.group == "rec" and package_of(entry) != CORE and (listener := self._listener(entry)):
                try:
                    offers += _offers_of(listener, package_of(entry))
                except RecError as error:
                    self._set_aside(entry, error.what)
        return offers + self._local

    def _listener(self, entry: EntryPoint) -> object | None:
        """An installed hook plugin, or None if it is broken."""
        if entry in self._broken:
            return None
        try:
            target = import_entry(entry)
            listener: object = target() if isinstance(target, type) else target
            _checked(listener, package_of(entry))
        except Exception as error:  # Whatever it did, jobs that do not need it must still run.
            self._set_aside(entry, str(error) if isinstance(error, RecError) else repr(error))
            return None
        return listener

    def _set_aside(self, entry: EntryPoint, cause: str) -> None:
        self._broken[entry] = f"The plugin {entry.name!r} of {package_of(entry)} is left out: {cause}"
        logger.warning("%s", self._broken[entry])

    def _unknown(self, group: str, name: str) -> RecError:
        remedies = [suggest(name, self.names(group)), *self._broken.values()]
        if package := absent_package(group, name):
            remedies.insert(0, f"Run `pip install {package}`.")
        return RecError(
            f"there is no {kind_of(group)} named {name!r}", remedy=" ".join(filter(None, remedies))
        )


def group_of(component: type[Any]) -> str:
    """The entry-point group that a class belongs in, by the contract that it derives from."""
    for group, base in _BASES.items():
        if issubclass(component, getattr(rec, base)):
            return group
    raise RecError(
        f"the class {component.__name__} is not one of rec's components",
        remedy="Derive it from a contract, such as rec.RankModel, rec.BaseLoss or rec.BaseMetric.",
    )


def kind_of(group: str) -> str:
    """One component of a group, in words: `loss` for `rec.losses`."""
    plural = group.removeprefix("rec.").replace("_", " ")
    return plural.removesuffix("es" if plural.endswith("sses") else "s")


def empty_manager() -> pluggy.PluginManager:
    """It knows the hooks, and has no listener."""
    manager = pluggy.PluginManager("rec")
    manager.add_hookspecs(hookspecs)
    return manager


def _checked(listener: object, origin: str) -> pluggy.HookRelay:
    """The hooks of one plugin alone. One that would never be called is an error."""
    manager = empty_manager()
    try:
        manager.register(listener, origin)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        for name in vars(manager.hook).keys() - _HOOKS:
            raise RecError(f"{origin} has an unknown hook {name!r}", remedy=suggest(name, _HOOKS)) from error
        raise RecError(" ".join(str(error).split())) from error
    for name in _HOOKS:
        if inspect.isroutine(getattr(listener, name, None)) and not manager.parse_hookimpl_opts(
            listener, name
        ):
            raise RecError(
                f"{name} in {origin} is not marked as a hook", remedy="Put @rec.hookimpl above it."
            )
    return manager.hook


def _offers_of(listener: object, origin: str) -> list[Offer]:
    hooks = _checked(listener, origin)
    try:
        offers = [
            Offer(group, name, origin, component)
            for groups in hooks.rec_components()
            for group, components in groups.items()
            for name, component in components.items()
        ]
    except Exception as error:
        raise RecError(
            f"rec_components in {origin} failed: {type(error).__name__}: {error}",
            remedy='It should return a mapping such as {"rec.models": {"mine": MyModel}}.',
        ) from error
    for offer in offers:
        if offer.group not in GROUPS:
            raise RecError(
                f"{origin} names an unknown group {offer.group!r}", remedy=suggest(offer.group, GROUPS)
            )
    return offers
