"""Copied into a folder as `pip.py`, this installs tiny likenesses of torch, torchrec and fbgemm there."""

import json
import shutil
import sys
from pathlib import Path

SITE = Path(__file__).parent
GPUS = int((SITE / "gpus").read_text())
TORCH = f"""
class cuda:
    is_available = lambda: {GPUS} > 0
    device_count = lambda: {GPUS}
"""
NO_DRIVER = """
import logging
logging.error("Could not load the library!")
raise OSError("Could not load this library") from OSError("libcuda.so.1: missing")
"""


def write(path, text):
    (SITE / path).parent.mkdir(parents=True, exist_ok=True)
    (SITE / path).write_text(text)


def record(package):
    return SITE / f"{package.replace('-', '_')}-0.dist-info"


def install(package, version, force):
    metadata = f"Name: {package}\nVersion: {version}\n"
    path = record(package) / "METADATA"
    if path.exists() and path.read_text() == metadata and not force:
        return
    write(path, metadata)
    if package.startswith("fbgemm"):
        variant = "cpu" if package.endswith("cpu") else "cuda"
        write("fbgemm_gpu/__init__.py", NO_DRIVER if variant == "cuda" and not GPUS else "")
        write("fbgemm_gpu/docs/target.default.json.py", json.dumps({"version": version, "variant": variant}))
    else:
        write(f"{package}/__init__.py", TORCH if package == "torch" else "import fbgemm_gpu")


if __name__ == "__main__":
    command, *arguments = (argument for argument in sys.argv[1:] if argument != "--quiet")
    with (SITE / "pip.log").open("a") as log:
        print(command, *arguments, file=log)
    for requirement in (argument for argument in arguments if not argument.startswith("-")):
        if command == "uninstall":
            shutil.rmtree(record(requirement))
            shutil.rmtree(SITE / "fbgemm_gpu")
        else:
            install(*requirement.replace("*", "0").split("=="), force="--force-reinstall" in arguments)
