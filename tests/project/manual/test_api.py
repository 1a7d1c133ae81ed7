"""Every public name is documented, and the examples in the docstrings run."""

import doctest
import importlib
import runpy
from pathlib import Path

import pytest

import rec

ROOT = Path(__file__).parents[3]
reference = runpy.run_path(str(ROOT / "scripts/reference.py"))

# Each of these examples continues the one before it.
WALKTHROUGH = ["load_job", "run", "load_model", "ExportedModel", "evaluate"]
MAIN_CLASSES = ["DataParser", "Batch", "BaseDataset", "BaseReader", "BaseLoss", "BaseMetric"]


def docstrings(module):
    """Read from the source, because a constant or a type alias has no docstring at run time."""
    definitions = reference["public_names"](module)
    return {name: found.docstring.value if found.docstring else "" for name, found in definitions.items()}


def run_examples(name, text):
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    failures = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=failures.append)
    assert not result.failed, "".join(failures)


@pytest.mark.parametrize("module", ["rec", "rec.nn", "rec.task", "rec.testing"])
def test_every_public_name_has_a_docstring_and_is_in_the_reference(module):
    page, _ = reference["MODULES"][module]
    lines = (ROOT / f"docs/reference/{page}.md").read_text("utf-8").splitlines()
    names, texts = importlib.import_module(module).__all__, docstrings(module)
    assert [name for name in names if not texts[name]] == []
    assert [name for name in names if f"::: {module}.{name}" not in lines] == []


def test_the_main_names_have_examples():
    assert [name for name in WALKTHROUGH + MAIN_CLASSES if ">>>" not in getattr(rec, name).__doc__] == []


def test_the_examples_that_lead_from_a_job_to_its_metrics_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("walkthrough", "\n\n".join(getattr(rec, name).__doc__ for name in WALKTHROUGH))


@pytest.mark.parametrize("module", reference["MODULES"])
def test_every_other_example_runs_by_itself(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in docstrings(module).items():
        if name not in WALKTHROUGH:
            run_examples(name, text)
