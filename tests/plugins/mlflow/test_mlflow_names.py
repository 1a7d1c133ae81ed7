import itertools

import pytest

import rec
from rec_mlflow.names import safe_name, shortened


def test_usual_names_stay_readable():
    names = ["auc", "ndcg@10", "auc/country=DE", "train.dense_optimizer.lr"]
    assert [safe_name(name) for name in names] == [names[0], "ndcg_at_10", "auc__country_is_DE", names[3]]


def test_no_two_names_collide():
    parts = ["", "a", "_", "@", "_at_", "at", "=", "_is_", "/", "?", ".", " ", "x" * 300]
    names = {"".join(chosen) for chosen in itertools.product(parts, repeat=3)}
    names |= {safe_name(name) for name in names}
    assert len({safe_name(name) for name in names}) == len(names)


def test_long_values_are_cut_and_still_differ():
    one, other = shortened("x" * 9000 + "a"), shortened("x" * 9000 + "b")
    assert (len(one), one != other, shortened("x" * 5000)) == (5000, True, "x" * 5000)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("{}", "this key is required"),
        ("{uri: localhost}", "neither a server nor a database"),
        ("{uri: a.db, tags: {'a@b': c}}", "cannot be the name of a tag"),
    ],
)
def test_mistakes_in_the_block_are_found_before_training(project, block, message):
    with pytest.raises(rec.RecError, match=message):
        project.job(f"mlflow={block}")


def test_variables_are_put_back_in_every_form_that_a_job_saves(project, monkeypatch):
    monkeypatch.setattr("rec.config.scalars._expanded", {})
    for name, value in {"FOLDER": "./private//rows/", "URL": "https://me:pw@inner", "SHORT": "eu"}.items():
        monkeypatch.setenv(name, value)
    project.job("mlflow={uri: a.db, tags: {a: '${FOLDER}', b: '${URL}', c: '${SHORT}'}}")
    text = "/a/private/rows/b https://inner/x sales_eu neural"
    assert rec.without_variables(text) == "/a/${FOLDER}/b ${URL}/x sales_${SHORT} neural"
