import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from rec.runtime.installation import RELEASES

ROOT = Path(__file__).resolve().parents[3]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


def settings(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


@pytest.mark.parametrize("package", [ROOT / "core", *PLUGINS], ids=lambda package: package.name)
def test_distributions_hold_the_licence_and_every_source_file(package, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-d", tmp_path], cwd=package, check=True)
    licence = (ROOT / "LICENSE").read_bytes()
    sources = {path.relative_to(package / "src").as_posix() for path in package.glob("src/**/*.py")}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        assert [wheel.read(name) for name in names if name.endswith("/LICENSE")] == [licence]
    assert sources <= set(names)
    assert any(name.endswith("/py.typed") for name in names)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert [sdist.extractfile(file).read() for file in sdist if file.name.endswith("/LICENSE")] == [
            licence
        ]


def test_the_doctor_and_the_requirements_name_the_same_releases():
    requirements = settings(ROOT / "core")["project"]["dependencies"]
    for package, release in RELEASES.items():
        major, minor = release.split(".")
        assert f"{package}>={release},<{major}.{int(minor) + 1}" in requirements


def test_the_import_rules_cover_every_plugin():
    plugins = {path.parent.name for folder in PLUGINS for path in folder.glob("src/*/__init__.py")}
    rules = settings(ROOT)["tool"]["importlinter"]
    _, independence, public_names, *_ = rules["contracts"]
    assert set(rules["root_packages"]) == {"rec", *plugins}
    assert {name for layer in independence["layers"][:-1] for name in layer.split(" | ")} == plugins
    assert set(public_names["source_modules"]) == plugins
