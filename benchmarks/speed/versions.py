"""The two versions of rec that are compared: the working tree, and a release from git's history."""

import re
import shutil
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from commands import Finished, run

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "3ff240b"
_PART_OF_REC = re.compile(r"(^|_)rec(_|$)")


@dataclass(frozen=True)
class Version:
    source: Path
    python: Path

    def rec(self, *arguments: object, **variables: object) -> Finished:
        if self.source != ROOT:
            variables["PYTHONPATH"] = ""  # It could lead to the working tree.
        return run(self.python.with_name("rec"), *arguments, **variables)


CURRENT = Version(ROOT, Path(sys.executable))


def install_release() -> Version:
    """Its environment, under build/, has links to this one's libraries, so only rec differs."""
    folder = ROOT / "build" / f"rec-{RELEASE}"
    release = Version(folder / "source", folder / "venv/bin/python")
    if (done := folder / "installed").exists():
        _link_libraries(folder / "venv")
        return release

    print(f"installing {RELEASE} in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    run("git", "-C", ROOT, "archive", "--output", folder / "source.tar", RELEASE)
    shutil.unpack_archive(folder / "source.tar", release.source, filter="data")
    venv.create(folder / "venv", symlinks=True)
    _link_libraries(folder / "venv")
    packages = [release.source / "core", *release.source.glob("plugins/*")]
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    run(release.python, "-m", "pip", "install", *options, *packages, PYTHONPATH="")
    done.touch()
    return release


def _link_libraries(environment: Path) -> None:
    """rec's own packages are left out, or the release would find today's plugins."""
    links = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    for link in filter(Path.is_symlink, list(links.iterdir())):
        link.unlink()
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if not _PART_OF_REC.search(library.name) and not (links / library.name).exists():
            (links / library.name).symlink_to(library)
