"""Whether the installed torch, torchrec and fbgemm work together."""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import json
import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rec.errors import RecError

RELEASES = {"torch": "2.13", "torchrec": "1.8", "fbgemm-gpu": "1.8"}
"""The releases that were built for each other. The core's requirements say the same."""

_MODULES = ("torch", "fbgemm_gpu", "torchrec")
_CHATTY_LOGGERS = ("torchrec.distributed.planner", "torch.fx._symbolic_trace")
_REMEDY = "Run `rec doctor --fix`."


@dataclass(frozen=True)
class FbgemmBuild:
    version: str
    variant: str
    """Such as `cpu` or `cuda`."""


@functools.cache
def require_torch() -> None:
    """Import torch, which is all that scoring needs, or say in one RecError why it cannot be used."""
    if not is_release(registered_version("torch"), RELEASES["torch"]):
        raise RecError("; ".join(mismatches()), remedy=_REMEDY)
    _import(["torch"])


@functools.cache
def require_training() -> None:
    """Check the releases that training may need. On a CPU, TorchRec is imported only once it is needed."""
    if problems := mismatches():
        raise RecError("; ".join(problems), remedy=_REMEDY)
    require_torch()

    import torch

    if torch.cuda.is_available():
        require_torchrec()


@functools.cache
def require_torchrec() -> None:
    """Import torchrec, or say in one RecError why it cannot be used."""
    # Versions come first, as a library that was built for another torch may crash the process as it loads.
    if problems := mismatches():
        raise RecError("; ".join(problems), remedy=_REMEDY)
    _import(_MODULES)

    # Their warnings are about how TorchRec calls itself, which no user can act on.
    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)

    import torch

    if (build := fbgemm_build()) and build.variant == "cpu" and torch.cuda.is_available():
        raise RecError(
            "there is a GPU, but fbgemm is the CPU build",
            remedy=f"{_REMEDY} To stay on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        )


def explain_failed_import(error: BaseException | None) -> RecError | None:
    """The message for an error that began in the import of torch, fbgemm or torchrec, if this one did."""
    while error is not None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _MODULES:
                return _unloadable(frame.f_globals["__name__"], error)
        if isinstance(error, ModuleNotFoundError) and error.name in _MODULES:
            return _unloadable(error.name, error)
        error = error.__cause__
    return None


def mismatches() -> list[str]:
    """What is missing or of the wrong release. Nothing is imported."""
    versions = {package: registered_version(package) for package in RELEASES}
    if build := fbgemm_build():
        versions["fbgemm-gpu"] = build.version
    return [
        f"{package} is {version or 'not installed'}, but rec needs {RELEASES[package]}"
        for package, version in versions.items()
        if not is_release(version, RELEASES[package])
    ]


def is_release(version: str | None, release: str) -> bool:
    return version is not None and version.startswith(f"{release}.")


def registered_version(package: str) -> str | None:
    """The version that pip believes to be installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def fbgemm_build() -> FbgemmBuild | None:
    """The build on disk. `fbgemm-gpu` and `fbgemm-gpu-cpu` own the same files, so pip cannot tell."""
    spec = importlib.util.find_spec("fbgemm_gpu")
    if spec is None or spec.origin is None:
        return None
    try:
        target = json.loads((Path(spec.origin).parent / "docs" / "target.default.json.py").read_text())
        return FbgemmBuild(target["version"], target["variant"])
    except (OSError, ValueError, KeyError):
        return None


def _import(modules: Iterable[str]) -> None:
    with _quiet(), uncollected():
        for module in modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                raise _unloadable(module, error) from error


def _unloadable(module: str, error: BaseException) -> RecError:
    # torch wraps the loader's error, which is the one that names the missing library or symbol.
    first_line = str(error.__cause__ or error).strip().partition("\n")[0]
    return RecError(f"{module} does not load: {first_line or type(error).__name__}", remedy=_REMEDY)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector. The objects that an import makes all stay, so it would find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Otherwise this would thaw what the application has frozen.
            # These two calls move every object to the oldest generation without examining any.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drop what is logged or warned, and keep fbgemm's `logging.info` from configuring the root logger."""
    placeholder, disabled = logging.NullHandler(), logging.root.manager.disable
    logging.root.addHandler(placeholder)
    logging.disable(logging.ERROR)
    # `catch_warnings` would also undo the filters that torch sets for itself as it loads.
    show, warnings.showwarning = warnings.showwarning, lambda *_, **__: None
    try:
        yield
    finally:
        warnings.showwarning = show
        logging.disable(disabled)
        logging.root.removeHandler(placeholder)
