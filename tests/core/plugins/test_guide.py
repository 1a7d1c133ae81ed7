"""The code in docs/plugins.md."""

import re
import runpy
from pathlib import Path

GUIDE = Path(__file__).resolve().parents[3] / "docs/plugins.md"


def test_the_model_passes_its_test_and_trains_from_a_local_file(project):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    file = project.folder / "dots.py"
    file.write_text("\n".join(block for block in blocks if "Dots" in block))
    runpy.run_path(str(file))["test_dots"]()
    project.define(plugins=["./dots.py"], model="dots")
    assert project.run("train.num_epochs=5").metrics["auc"] > 0.65
