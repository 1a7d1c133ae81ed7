"""The code in docs/plugins.md and docs/models.md."""

import re
import runpy
from pathlib import Path

from rec.testing import check_loss, check_model

GUIDE = Path(__file__).resolve().parents[3] / "docs/plugins.md"


def test_the_model_passes_its_test_and_trains_from_a_local_file(project):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    file = project.folder / "dots.py"
    file.write_text("\n".join(block for block in blocks if "Dots" in block))
    runpy.run_path(str(file))["test_dots"]()
    project.define(plugins=["./dots.py"], model="dots")
    assert project.run("train.num_epochs=5").metrics["auc"] > 0.65


def test_the_loss_and_the_models_in_the_page_on_models_keep_their_contracts(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.with_name("models.md").read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    page = runpy.run_path(str(tmp_path / "page.py"))
    check_loss(page["Poisson"])
    check_model({"type": page["Helped"], "hidden_units": [16]})
