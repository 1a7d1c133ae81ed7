"""Encoded rows are read only by the features that encoded them."""

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from toy import JOB, rows

import rec

FEATURES = [
    *JOB["features"][:2],
    {"name": "tags", "type": "id", "separator": "|", "vocab": {}, "embedding_dim": 4},
]


@pytest.fixture
def encode(project, cli):
    project.define(features=FEATURES)

    def encode(name, *arguments):
        source, sink = project.folder / "eval.parquet", project.folder / name
        status, printed = cli("encode", project.job_file, *arguments, "--input", source, "--output", sink)
        assert status == 0, printed
        return sink

    return encode


def read(project, path, *overrides, mode="none"):
    job = project.job(f"data.train={path}", "data.eval=null", f"data.fg_mode={mode}", *overrides)
    return sum(batch.size for batch in rec.create_dataloader(job))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_other_options_conventions_and_modes_are_refused(project, encode, name):
    path = encode(name)
    assert read(project, path, "features.item.embedding_dim=4", "features.item.pooling=mean") == 200
    for override, message in [
        ("features.item.hash_bucket_size=2003", "features.item.hash_bucket_size was 200 and is now 2003"),
        ("features.item.default_value=x", "features.item.default_value was"),
        ("data.conventions=pyfg", 'data.conventions was "rec" and is now "pyfg"'),
        ("data.fg_mode=bucketize", "encoded for fg_mode none"),
        ("data.fg_mode=dag", "encoded for fg_mode none"),
    ]:
        with pytest.raises(rec.RecError, match=message):
            read(project, path, "features.tags.vocab=null", "features.tags.num_buckets=9", override)


def test_rows_of_another_fit_are_refused_in_training_evaluation_and_prediction(project, encode, cli):
    project.write("few", rows(3))
    own = encode("own.parquet")
    other = encode(
        "other.csv", f"model_dir={project.folder}/other", f"data.train={project.folder}/few.parquet"
    )
    message = "features.tags was fitted on other rows"
    for train, valid in [(other, own), (own, other)]:
        with pytest.raises(rec.RecError, match=message):
            project.run("data.fg_mode=none", f"data.train={train}", f"data.eval={valid}")
    export = project.run("data.fg_mode=none", f"data.train={own}", "data.eval=null").export_dir
    command = ["predict", export, "--output", project.folder / "scores.csv", "--input"]
    assert cli(*command, own)[0] == 0
    assert message in cli(*command, other)[1]
    with pytest.raises(rec.RecError, match="hash_bucket_size was 7"):
        rec.load_model(export).predict(pq.read_table(encode("7.parquet", "features.item.hash_bucket_size=7")))


def test_rows_that_still_need_their_bucketizer_take_any(project, encode):
    path = encode("rows.parquet", "--to", "bucketize")
    assert read(project, path, "features.item.hash_bucket_size=2003", mode="bucketize") == 200
    with pytest.raises(rec.RecError, match=r"features.item.separator was"):
        read(project, path, "features.item.separator=i", mode="bucketize")


def test_a_kept_column_is_not_taken_for_an_encoded_one(project, encode):
    path = encode("rows.parquet", "--keep", "price")
    project.define(features=[*FEATURES, {"name": "price", "type": "raw"}])
    with pytest.raises(rec.RecError, match=r"features.price was not among them"):
        read(project, path, "features.tags.vocab=null", "features.tags.num_buckets=9")


def test_rows_without_a_mark_are_accepted_even_in_place_of_marked_ones(project, encode):
    project.define(features=FEATURES[:2])
    table = pa.table({"user": [1, 2], "item": [3, 4], "label": [0, 1]})
    for name, write in {"rows.parquet": pq.write_table, "rows.csv": pyarrow.csv.write_csv}.items():
        write(table, path := encode(name))
        assert read(project, path, "features.item.hash_bucket_size=2003") == 2


def test_encoded_text_is_not_escaped(project, encode):
    project.define(features=FEATURES[1:2])
    project.replace("eval", "item", ["=f(x)"] * 200)
    assert set(pyarrow.csv.read_csv(encode("rows.csv", "--to", "bucketize"))["item"].to_pylist()) == {"=f(x)"}


def test_a_catalogue_that_other_features_encoded_is_refused(project, encode):
    user, item = FEATURES[0], {"name": "bucket", "type": "id", "expression": "item:item", "embedding_dim": 4}
    project.define(features=[user])
    log = encode("log.parquet", "--keep", "item")
    project.write("eval", pa.table({"item": [f"i{number}" for number in range(30)]}))
    project.define(features=[item | {"hash_bucket_size": 50}])
    items = encode("items.parquet", "--keep", "item")
    project.define(
        features=[user, item | {"hash_bucket_size": 50}],
        data={"train": "train.parquet"},
        model="dssm",
        retrieval={"item_id_field": "item", "items": str(items)},
    )
    assert read(project, log) == 200
    with pytest.raises(rec.RecError, match=r"(?s)items.parquet.*hash_bucket_size was 50"):
        read(project, log, "features.bucket.hash_bucket_size=51")
