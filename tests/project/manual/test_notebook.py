"""The example notebook in a real kernel, followed by what its users go on to do."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from sklearn.metrics import roc_auc_score

import rec

EXAMPLE = Path(__file__).parents[3] / "examples/notebook/clicks.ipynb"
RUN_DOTS = "rec.run(rec.load_job(job, changes | {'model': {'type': Dots, 'scale': 2.0}})).step"
HELPERS = """
import torch.nn.functional as F

RATE = train.clicked.mean()
first = lambda outputs: outputs[:, 0]

def squared(scores, labels):
    return F.mse_loss(scores, labels.float(), reduction="none") / RATE

class Base(rec.BaseLoss):
    def predictions(self, outputs):
        return first(outputs)
"""
INTERRUPTED = """
import os, signal

class Interrupting(Base):
    calls = 0

    def per_row(self, outputs, labels):
        self.calls += 1
        if self.calls == 6 and os.environ.pop("INTERRUPT", None):
            os.kill(os.getpid(), signal.SIGINT)  # As Jupyter's stop button does.
        return squared(first(outputs), labels)

os.environ["INTERRUPT"] = "yes"
brief = {"num_steps": 6, "report": False, "tensorboard": False}
stopped = rec.load_job(job, {"model_dir": "runs/stopped", "loss": Interrupting, "train": brief})
rec.run(stopped)
"""


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """The working folder, and the outputs of each cell by its id."""
    folder, notebook = tmp_path_factory.mktemp("notebook"), nbformat.read(EXAMPLE, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    dots = next(cell.source for cell in notebook.cells if cell.source.startswith("class Dots"))
    more = {
        "saved": "fresh.to_parquet('fresh.parquet')",
        "same": f"# A comment changes nothing.\n{dots}\n{RUN_DOTS}",
        "edited": f"{dots.replace('.square() -', '.square() +')}\n{RUN_DOTS}",
        "no-methods": "class Same(Dots):\n    pass\nrec.load_job(job, changes | {'model': Same}).model.type",
        "helpers": HELPERS,
        "interrupted": INTERRUPTED,
        "resumed": "rec.run(stopped).step",
    }
    for name, source in more.items():
        tags = ["raises-exception"] * (name in ("edited", "interrupted"))
        notebook.cells.append(nbformat.v4.new_code_cell(source, id=name, metadata={"tags": tags}))
    # The kernel is this interpreter, whatever the user has installed, and it keeps its files in the folder.
    (spec := folder / "jupyter/kernels/rec/kernel.json").parent.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": command, "display_name": "rec", "language": "python"}))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(folder / "jupyter"))
        patch.setenv("OMP_NUM_THREADS", "1")
        NotebookClient(notebook, kernel_name="rec", resources={"metadata": {"path": folder}}).execute()
    return folder, {cell.id: cell.get("outputs") for cell in notebook.cells}


def text_of(output):
    return output.data["text/plain"]


def test_the_notebook_and_what_follows_it(executed):
    """One test, so that parallel workers start one kernel."""
    folder, outputs = executed
    progress, result = outputs["cell-3"]
    assert text_of(progress).count("evaluated 2,000 rows") == 3
    assert "<progress" not in progress.data["text/html"]
    measured = json.loads((folder / "runs/deepfm/metrics.json").read_text())["metrics"]["auc"]
    assert measured > 0.7
    assert f"<th>auc</th><td>{measured:.4f}</td>" in result.data["text/html"]

    with pytest.raises(rec.RecError, match="trust_plugins=True"):
        rec.load_model(folder / "runs/dots/export")
    fresh = pd.read_parquet(folder / "fresh.parquet")
    scores = rec.load_model(folder / "runs/dots/export", trust_plugins=True).predict(fresh)[0]
    assert f"<td>{roc_auc_score(fresh.clicked, scores):.4f}</td>" in outputs["cell-9"][-1].data["text/html"]
    assert rec.run(rec.load_job(folder / "runs/dots/job.yaml")).step == 96

    assert list(map(text_of, outputs["same"])) == ["This run has already finished, at step 96.", "96"]
    ((message,),) = [output.traceback for output in outputs["edited"]]
    assert "not trained by the class Dots as it is now" in message
    assert text_of(outputs["no-methods"][0]) == "'Same'"

    progress, error = outputs["interrupted"]
    assert error.traceback == ["Stopped. Run the cell again to go on."]
    step = re.search(r"Stopped after step (\d+)", text_of(progress))[1]
    assert f"Resuming after step {step}." in text_of(outputs["resumed"][0])
    assert text_of(outputs["resumed"][-1]) == "6"
