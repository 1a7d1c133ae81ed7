import pickle
import subprocess
import sys

import pytest

import rec


def test_all_mistakes_come_at_once_with_line_key_and_remedy(write_job, refusal):
    job = write_job(
        {"label_fields": "label_feilds", "boundaries": "boundries", "type: id": "type: idd"},
        model="unitz: [8]\nrate: 2\nmode: meen\nnote: None\nunits: [4, x]",
        more="seed: 1\nseed: 2\n",
    )
    lines = [line.strip() for line in refusal(job).splitlines()]
    assert lines == [
        "9 mistakes",
        "jobs/job.yaml:5, data.label_feilds: unknown key",
        "Did you mean 'label_fields'?",
        "jobs/job.yaml:7, features.user: there is no feature named 'idd'",
        "Did you mean 'id'?",
        "jobs/job.yaml:8, features.age.boundries: unknown key",
        "Did you mean 'boundaries'?",
        "jobs/job.yaml:11, model.unitz: unknown key",
        "Did you mean 'units'?",
        "jobs/job.yaml:12, model.rate: nothing would be left",
        "Lower it.",
        "jobs/job.yaml:13, model.mode: should be 'sum' or 'mean', not 'meen'",
        "Did you mean 'mean'?",
        "jobs/job.yaml:14, model.note: YAML has no None",
        'Write null for no value, or "None" in quotes for the text.',
        "jobs/job.yaml:15, model.units.1: should be a whole number, not 'x'",
        "jobs/job.yaml:17, seed: repeated key, first on line 16",
        "Keep one of them.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "start"),
    [
        ("model_dir", "model_dri", "1, model_dri: unknown key\n  Did you mean 'model_dir'?"),
        ("train:", "trian:", "4, data.trian: unknown key\n  Did you mean 'train'?"),
        ("type: id", "tpye: id", "7, features.user.tpye: unknown key\n  Did you mean 'type'?"),
        ("type: id, ", "", "7, features.user.type: this key is required\n  Choose from: bool_mask, combine"),
        ("train.csv", "None", "4, data.train: YAML has no None"),
        ("train.csv", "{uri: a.csv, delimeter: ;}", "4, data.train.delimeter: unknown key"),
        ("[label]", "label", "5, data.label_fields: should be a list, not 'label'\n  Put it in brackets"),
        ("[label]", "[]", "5, data.label_fields: a model needs a label\n  Name its column"),
        ("[toy.py]", "[tyo.py]", "2, plugins.0: cannot read the plugin"),
        ("[toy.py]", "toy.py", "2, plugins: should be a list"),
        ("runs/a", "${UNSET_FOLDER}/a", "1, model_dir: the environment variable UNSET_FOLDER is not set"),
        ("runs/a", "''", "1, model_dir: the path is empty"),
        ("model: toy", "model: [toy]", "9, model: should be a name or {type: name, ...}, not a list of 1"),
    ],
)
def test_one_slip_is_one_mistake(write_job, refusal, old, new, start):
    assert refusal(write_job({old: new})).startswith(f"jobs/job.yaml:{start}")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("units: [true]", "model.units.0: should be a whole number, not true"),
        ("rate: false", "model.rate: should be a number, not false"),
        ("units: [1.5]", "model.units.0: should be a whole number, not 1.5"),
        ("units: [0]", "model.units.0: should be greater than 0, not 0"),
        (
            "words: [true]",
            "model.words.0: should be text, not true\n  If it is meant as text, put it in quotes.",
        ),
        ("head: {unit: 3}", "model.head.unit: unknown key\n  Did you mean 'units'?"),
        ("head: [{units: 3}, {}]", "model.head.1.units: this key is required"),
        (
            "head: 3",
            "model.head: should be a mapping of keys to values or a list, not 3\n  Put it in brackets: [3].",
        ),
        ("rate: s3://me:hunter2@bucket", "model.rate: should be a number, not 's3://bucket'"),
    ],
)
def test_an_ill_typed_option_says_what_was_wanted(write_job, refusal, option, message):
    assert refusal(write_job(model=option)) == f"jobs/job.yaml:11, {message}"


def test_a_check_across_keys_is_given_its_line(write_job, refusal):
    job = write_job(more="metrics: [auc]\ntrain:\n  early_stopping:\n    metric: aucc\n")
    assert refusal(job).startswith("jobs/job.yaml:13, train.early_stopping.metric: ")


def test_the_error_crosses_processes(write_job):
    with pytest.raises(rec.RecError) as caught:
        rec.load_job(write_job(model="a: 1\nb: 2"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_misspelt_top_level_key_is_reported_without_torch(write_job):
    job = write_job({"model: toy": "model: deepfm"}, more="sed: 1\n")
    script = f"""
import sys, rec
try:
    rec.load_job({job!r})
except rec.RecError as error:
    print(error)
print("torch" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == [
        "jobs/job.yaml:10, sed: unknown key",
        "  Did you mean 'seed'? The options of the model, loss and optimizers are not checked yet.",
        "False",
    ]


def test_with_any_other_mistake_the_model_is_checked_too(write_job, refusal):
    message = refusal(write_job({"[label]": "label"}, model="unitz: [1]", more="sed: 1\n"))
    assert message.startswith("3 mistakes")
    assert "model.unitz" in message
    assert "not checked" not in message


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "job.yaml: the job is empty"),
        (b"- a", "job.yaml: a job should be a mapping"),
        (b"a: 1\n\tb: 2", "job.yaml:2: not valid YAML"),
        (b"a: \0", "job.yaml: not valid YAML"),
        (b"a: 1\nb: caf\xe9", "job.yaml:2: this is not UTF-8"),
        (b"a: 1\n---\na: 2", "job.yaml:2: a second YAML document"),
        (b"a: !!python/name:os.getcwd ''", "job.yaml:1: the tag"),
        (b"a: &a [*a]", "job.yaml:1: no anchor &a is complete"),
        (b"a: " + b"[" * 70, "job.yaml:1: the job is nested more than 64"),
        (TOWER.encode(), "the job is nested more than 64"),
        (LAUGHS.encode(), "the job holds more than 1,000,000 values"),
        (b"#" * (2**24 + 1), "job.yaml: a job may not be larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_job_is_refused(tmp_path, refusal, content, message):
    (tmp_path / "job.yaml").write_bytes(content)
    assert message in refusal(tmp_path / "job.yaml")


def test_a_missing_job_is_named(tmp_path, refusal):
    assert (
        refusal(tmp_path / "no.yaml") == f"{tmp_path}/no.yaml: cannot read the job: No such file or directory"
    )


def test_a_config_without_its_contracts_options_is_refused(write_job, refusal, tmp_path):
    path, plugin = write_job(), tmp_path / "jobs/toy.py"
    plugin.write_text(
        plugin.read_text().replace("Config(rec.RankModel.Config)", "Config(rec.ComponentConfig)")
    )
    assert "the Config of Toy is not a rec.BaseModel.Config" in refusal(path)
