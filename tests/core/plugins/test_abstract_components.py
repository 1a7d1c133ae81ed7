import pytest

import rec
from rec.plugins.registry import Plugins


@pytest.mark.parametrize(
    ("group", "kind", "base", "lacking"),
    [
        ("readers", "reader", "FileReader", "`file_schema` and `read_file`"),
        ("writers", "writer", "FileWriter", "`encoder`"),
        ("features", "feature", "BaseFeature", "`compute` and `inputs`"),
        ("fg_engines", "fg engine", "BaseEngine", "`run`"),
        ("samplers", "sampler", "BaseSampler", "`expected_counts` and `sample`"),
        ("models", "model", "RankModel", "`predict`"),
        ("encoders", "encoder", "SequenceEncoder", "`forward`"),
        ("losses", "loss", "BaseLoss", "`per_row` and `predictions`"),
        ("metrics", "metric", "BaseMetric", "`finish` and `measure` and `merge`"),
        ("optimizers", "optimizer", "BaseOptimizer", "`build`"),
        ("schedulers", "scheduler", "BaseLR", "`rate`"),
    ],
)
def test_a_component_that_lacks_a_method_is_told_which(tmp_path, group, kind, base, lacking):
    file = write_plugin(tmp_path, group, base)
    with pytest.raises(rec.RecError) as caught:
        Plugins([str(file)]).load(f"rec.{group}", "mine")
    assert caught.value.what == f"the {kind} 'mine' of {file} lacks {lacking}"
    assert caught.value.remedy == f"Define {lacking} in the class Mine."


def test_a_job_that_names_one_ends_as_a_mistake(project, cli):
    project.define(plugins=[str(write_plugin(project.folder, "models", "RankModel"))], model="mine")
    status, printed = cli("run", project.job_file)
    assert status == 2
    assert "Define `predict` in the class Mine." in printed


def write_plugin(folder, group, base):
    (folder / "mine.py").write_text(
        f"import rec\nclass Mine(rec.{base}): ...\n"
        f"@rec.hookimpl\ndef rec_components(): return {{'rec.{group}': {{'mine': Mine}}}}\n"
    )
    return folder / "mine.py"
