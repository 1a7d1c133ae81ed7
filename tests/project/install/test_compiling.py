import subprocess
import sys

from rec.cli import compiling
from rec.cli.main import main

MODULE = """
from rec.columns.jit import Ints, Kernel

@Kernel
def total(numbers: Ints) -> int:
    return numbers[0] + numbers[1] + numbers[2]
"""
USE = """
import sys, numpy, own_kernels
print(own_kernels.total(numpy.arange(2, 5)), "numba.np.linalg" in sys.modules)
"""


def test_the_kernels_of_the_core_and_of_plugins_are_found():
    found = set(compiling.modules_with_kernels())
    assert found >= {"rec.columns.kernels", "rec.embedding.cpu_kernels", "rec_models.retrieval.filters"}
    assert "rec_models.encoders.din_kernels" in found


def test_kernels_that_numba_compiles_on_import_are_counted():
    assert compiling.compile_module("rec_models.encoders.din_kernels") == 2


def test_a_kernel_that_was_compiled_ahead_runs_without_the_compiler(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_kernels.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rec.cli.doctor._problems", list)
    monkeypatch.setattr(compiling, "modules_with_kernels", lambda: ["own_kernels"])
    assert main(["doctor", "--compile"]) == 0
    assert "Kernels compiled: 1" in capsys.readouterr().out
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("9 False\n", "")
