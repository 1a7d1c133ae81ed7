"""`rec doctor`: find and repair a torch, torchrec and fbgemm that do not work together."""

import importlib
import importlib.util
import platform
import shlex
import subprocess
import sys
from typing import Annotated

import typer

from rec.errors import RecError
from rec.runtime.installation import RELEASES, fbgemm_build, is_release, mismatches, registered_version

_CUDA_BUILD, _CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"

# A bad build may crash whatever loads it, and a repair cannot replace a loaded one, so probes run apart.
_COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
_LOAD = """
from rec.errors import RecError
from rec.runtime.installation import require_torchrec
try:
    require_torchrec()
except RecError as error:
    raise SystemExit(error.what)
"""


def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Repair what is wrong, with this Python's pip.")] = False,
    compile_ahead: Annotated[
        bool,
        typer.Option("--compile", help="Also compile rec's kernels now, so that the first run need not."),
    ] = False,
) -> None:
    """Check that torch, torchrec and fbgemm are installed and work together."""
    problems = _problems()
    if problems and fix:
        typer.echo(f"Repairing: {'; '.join(problems)}")
        _repair()
        problems = _problems()
    _print_versions()
    if problems and fix:
        raise RecError(
            f"after the repair, {'; '.join(problems)}",
            remedy=f"In a new environment, install the torch {RELEASES['torch']} for this machine, then rec.",
        )
    if problems:
        raise RecError("; ".join(problems), remedy="Run `rec doctor --fix`.")
    if compile_ahead:
        from rec.cli.compiling import compile_kernels

        typer.echo(f"Kernels compiled: {compile_kernels()}")
    typer.echo("All is well.")


def _problems() -> list[str]:
    if problems := mismatches():
        return problems
    # This one may load today, but the next `pip install` would replace its files.
    registered = registered_version(_CUDA_BUILD)
    if registered and not is_release(registered, RELEASES[_CUDA_BUILD]):
        return [f"{_CUDA_BUILD} is registered as {registered}, but rec needs {RELEASES[_CUDA_BUILD]}"]
    probe = _python(_LOAD)
    if probe.returncode == 0:
        return []
    if probe.returncode < 0 or not probe.stderr.strip():
        return [f"loading torchrec crashes Python with status {probe.returncode}"]
    return probe.stderr.strip().splitlines()[-1:]


def _print_versions() -> None:
    build = fbgemm_build()
    versions = {
        "python": f"{platform.python_version()} ({sys.executable})",
        **{package: registered_version(package) for package in ("rec-core", "torch", "torchrec")},
        "fbgemm": f"{build.version} ({build.variant} build)" if build else registered_version(_CUDA_BUILD),
    }
    for name, version in versions.items():
        typer.echo(f"{name:<10}{version or 'not installed'}")


def _repair() -> None:
    if importlib.util.find_spec("pip") is None:
        raise RecError("the repair needs pip", remedy=f"Run `{sys.executable} -m ensurepip`, then try again.")
    _pip("install", *(f"{package}=={release}.*" for package, release in RELEASES.items()))
    if _python(_COUNT_GPUS).stdout.split()[-1:] in ([], ["0"]):
        # The CUDA build stays registered, or the next package that needs it would bring its files back.
        build = _CPU_BUILD
    else:
        build = _CUDA_BUILD
        if registered_version(_CPU_BUILD):
            _pip("uninstall", "--yes", _CPU_BUILD)
    version = (registered_version(_CUDA_BUILD) or "").partition("+")[0]
    _pip("install", "--force-reinstall", "--no-deps", f"{build}=={version}")


def _pip(*arguments: str) -> None:
    command = shlex.join(["pip", *arguments])
    typer.echo(f"$ {command}")
    status = subprocess.run(
        [sys.executable, "-P", "-m", "pip", "--quiet", *arguments], check=False
    ).returncode
    importlib.invalidate_caches()
    if status:
        raise RecError(f"`{command}` failed", remedy="Mend what pip reports above, then try again.")


def _python(program: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=False)
