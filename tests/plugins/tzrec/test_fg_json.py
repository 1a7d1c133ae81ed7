import hashlib
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toy import HISTORY, JOB

import rec
from rec_tzrec.fg_json import features_from
from rec_tzrec.fg_json.writing import write_fg_json

COLUMNS = {
    "city": ["Oslo", "Lima", None],
    "price": [3.0, None, 40.0],
    "size": ["1,2", None, "5,6"],
    "trail": ["Oslo;Rome;Lima;Rome", None, "0;Rome"],
    "counts": ["Oslo:3|Rome:4", "Lima:1", None],
    "vectors": ["Oslo:1,2|Rome:3,4", "Oslo:1,2", None],
    "nested": ["Oslo^a:1,b:2", "Oslo^a:1", None],
    "title": ["Red shoes red", "blue Shoes", None],
    "s__city": ["Oslo;Rome", "Lima", None],
}
HASHED = {"hash_bucket_size": 1000}
VECTOR = {"type": "lookup", "map": "user:vectors", "key": "city", "separator": "|", "value_dim": 2}
TOKENS = {"type": "tokenize", "expression": "title", "vocab_file": "tokenizer.json"}
LOWER = {
    "text_normalizer": {"norm_options": ["TEXT_UPPER2LOWER", "TEXT_FILTER"], "stop_char_file": "stop.txt"}
}
PRICE = {"type": "expr", "variables": ["price"], "expression": "price + 1", "default_value": -1}
CASES = {
    "listed default": {
        "type": "id",
        "expression": "city",
        "vocab_list": ["Rome", "Oslo"],
        "default_value": "Oslo",
    },
    "bare list": {
        "type": "id",
        "expression": "city",
        "vocab_list": ["x", "Oslo"],
        "default_bucketize_value": 0,
    },
    "mapped default": {
        "type": "id",
        "expression": "city",
        "vocab_dict": {"Oslo": 5},
        "default_value": "Oslo",
    },
    "file": {"type": "id", "expression": "city", "vocab_file": "cities.txt", "default_bucketize_value": 0},
    "zch": {"type": "id", "expression": "city", "zch": {"zch_size": 10}},
    "sequence": {"type": "id", "expression": "user:trail", "vocab_list": ["Rome"], "sequence_length": 3},
    "vector default": {
        "type": "raw",
        "expression": "size",
        "value_dim": 2,
        "separator": ",",
        "default_value": 7,
    },
    "zscore of expr": PRICE | {"normalizer": "method=zscore,mean=-2,standard_deviation=1e-5"},
    "minmax of expr": PRICE | {"normalizer": "method=minmax,min=1,max=9"},
    "user's combo": {
        "type": "combo",
        "expression": ["user:trail", "const:x"],
        "sequence_length": 3,
        **HASHED,
    },
    "keyed lookup": {
        "type": "lookup",
        "map": "counts",
        "key": "city",
        "separator": "|",
        "need_key": True,
        **HASHED,
    },
    "vector lookup": VECTOR | {"default_value": 9, "normalizer": "method=minmax,min=0,max=2"},
    "vector of ids": VECTOR | HASHED,
    "grouped vector": {"type": "sequence", "name": "s", "features": [VECTOR | {"name": "v"}]},
    "wildcard": {
        "type": "match",
        "nested_map": "nested",
        "pkey": "city",
        "skey": "ALL",
        "show_skey": True,
        **HASHED,
    },
    "normalized text": TOKENS | LOWER,
    "token sequence": TOKENS | LOWER | {"tokens_as_sequence": True, "sequence_length": 2},
    "sequence of texts": TOKENS | LOWER | {"sequence_delim": " ", "value_dim": 0},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "red": 1, "shoes": 2, "blu": 3}}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "cities.txt").write_text("?\nRome\nOslo\n")
    (tmp_path / "stop.txt").write_text("u")
    return tmp_path


def ids(parser, columns):
    return {key: tensor.tolist() for key, tensor in parser.parse(columns).items()}


def like_pyfg(features):
    return rec.DataParser.from_config(features, conventions="pyfg")


def written(folder, *features, fg_mode="dag"):
    notes = write_fg_json(like_pyfg(features).features, fg_mode, folder / "fg")
    return json.loads((folder / "fg/fg.json").read_text())["features"], notes


def read(folder, *entries, **keys):
    (folder / "fg.json").write_text(json.dumps({"features": entries, **keys}))
    return features_from(folder / "fg.json")


@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_gives_the_same_ids(case, folder):
    feature = {"name": "f"} | CASES[case]
    if feature["type"] == "tokenize":
        pytest.importorskip("tokenizers")
    expected = ids(like_pyfg([feature]), pa.table(COLUMNS))
    written(folder, feature)
    for original in folder.glob("*.*"):
        original.unlink()
    features, notes = features_from(folder / "fg/fg.json")
    assert ids(like_pyfg(features), pa.table(COLUMNS)) == expected
    assert len(notes) == (case == "zch")


def test_entries_are_spelt_as_fg_spells_them(folder):
    member = {"name": "m", "type": "match", "nested_map": "user:n", "pkey": "c", "skey": "ALL", **HASHED}
    entries, _ = written(
        folder,
        {"name": "trail", "type": "id", "vocab_list": ["a"], "sequence_length": 3, "embedding_dim": 4},
        {"name": "city", "type": "id", "vocab_file": "cities.txt", "default_bucketize_value": 0},
        {"name": "v", **VECTOR},
        {"name": "s", "type": "sequence", "sequence_length": 5, "features": [member]},
        {"name": "c", **CASES["user's combo"]},
    )
    assert entries[0] == {
        "feature_type": "sequence_id_feature", "feature_name": "trail", "expression": "item:trail",
        "default_value": "0", "value_type": "string", "value_dim": 1, "need_prefix": False,
        "vocab_list": ["0", "<OOV>", "a"], "default_bucketize_value": 1,
        "sequence_length": 3, "sequence_delim": ";",
    }  # fmt: skip
    digest = hashlib.md5((folder / "cities.txt").read_bytes()).hexdigest()
    assert entries[1]["vocab_file"] == f"cities_{digest}.txt"
    assert entries[2:5] == [
        {"feature_type": "lookup_feature", "feature_name": "v__lookup", "map": "user:vectors",
         "key": "item:city", "separator": "|", "needDiscrete": True, "needKey": False, "combiner": "",
         "value_type": "string", "default_value": "", "stub_type": True},
        {"feature_type": "raw_feature", "feature_name": "v", "expression": "feature:v__lookup",
         "separator": ",", "value_dim": 2, "default_value": "0,0", "value_type": "float"},
        {"sequence_name": "s", "sequence_length": 5, "sequence_delim": ";", "sequence_pk": "user:s",
         "features": [
            {"feature_type": "match_feature", "feature_name": "m", "user": "user:n", "category": "item:c",
             "item": "ALL", "matchType": "multihit", "needDiscrete": True, "show_category": False,
             "show_item": False, "default_value": "0", "value_type": "string", "hash_bucket_size": 1000}]},
    ]  # fmt: skip
    assert (entries[5]["sequence_fields"], entries[5]["value_dim"]) == (["trail"], 1)


def test_one_error_names_all_that_fg_cannot_express(folder):
    with pytest.raises(rec.RecError) as raised:
        written(
            folder,
            {"name": "hour", "type": "time", "part": "hour"},
            {"name": "city", "type": "id", "vocab": {}},
            {"name": "log", **PRICE, "normalizer": "method=log10,threshold=0,default=0"},
            {"name": "fixed", "type": "raw", "expression": "const:1"},
            fg_mode="normal",
        )
    for part in [
        "'hour': FG has no type 'time'",
        "'city': its vocab must be fitted",
        "'log': FG's",
        "'fixed'",
    ]:
        assert part in str(raised.value)
    assert not (folder / "fg").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"type": "raw"}, "missing value"),
        ({"type": "raw", "boundaries": [1]}, "missing value"),
        ({"type": "id", "sequence_length": 3, **HASHED}, "missing value"),
        ({"type": "raw", "default_value": 0}, "scaled"),
        ({"type": "id", "separator": "[]", **HASHED}, "brackets"),
        ({"type": "raw", "default_value": 0, "normalizer": "none"}, None),
        ({"type": "id", **HASHED}, None),
    ],
)
def test_under_recs_conventions_only_what_fg_generates_alike_is_written(project, cli, options, reason):
    project.job_file.write_text(json.dumps({"features": [{"name": "f", **options}], "output": "out.csv"}))
    status, printed = cli("fg-json", project.job_file, "--output", project.folder / "fg")
    assert (status, (project.folder / "fg").exists()) == ((2, False) if reason else (0, True))
    assert (reason or "fg.json") in printed


def test_what_fg_json_cannot_say_is_told(folder):
    farm = {"name": "a", "type": "id", "hash": "farm", **HASHED}
    _, notes = written(folder, farm, PRICE | {"name": "r", "expression": "rnd()"})
    assert notes == [
        "Run FG with USE_FARM_HASH_TO_BUCKETIZE=true.",
        "feature 'r': FG draws other numbers for rnd()",
    ]
    with pytest.raises(rec.RecError, match="'a' has the hash farm and 'b' has std"):
        written(folder, farm, {"name": "b", "type": "id", **HASHED})


def test_what_has_no_equivalent_is_named(folder):
    _, notes = read(
        folder,
        {"feature_type": "id_feature", "feature_name": "a", "need_prefix": True},
        {"feature_type": "custom_feature", "feature_name": "b", "operator_name": "EditDistance"},
        {"feature_type": "raw_feature", "feature_name": "c", "value_type": "int64"},
        {"feature_type": "text_normalizer", "feature_name": "d", "expression": "item:d"},
        reserves=["request"],
    )
    assert notes == [
        "feature 'a': need_prefix has no equivalent",
        "feature 'a': it gives text and has no bucketizer: add one, such as hash_bucket_size",
        "feature 'b': left out, since custom_feature EditDistance has no equivalent",
        "feature 'c': value_type int64 has no equivalent: its numbers keep their fractions",
        "feature 'd': left out, since text is normalized only within tokenize",
        "reserves: no equivalent",
    ]


def test_a_vocabulary_that_is_read_reserves_no_rows(folder):
    entry = {
        "feature_type": "id_feature",
        "feature_name": "city",
        "vocab_list": ["?", "Oslo", "Rome", "Oslo"],
    }
    features, notes = read(folder, entry)
    assert ids(rec.DataParser.from_config(features), pa.table(COLUMNS))["city.values"] == [3, 0]
    assert "unknown values were given row 0" in notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("{", "not JSON"),
        ("[]", "no list of features"),
        ('{"features": [{}]}', r"features\[0\]: it needs a feature_name"),
        (
            '{"features": [{"feature_type": "raw_feature", "feature_name": "a", "boundaries": "x"}]}',
            "wrong form",
        ),
    ],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    if text:
        (tmp_path / "fg.json").write_text(text)
    with pytest.raises(rec.RecError, match=rf"fg\.json.*{message}"):
        features_from(tmp_path / "fg.json")


def test_an_export_scores_what_fg_makes_of_its_fitted_features(project, cli):
    table = {"embedding_dim": 4}
    features = [
        {"name": "item", "type": "id", "vocab": {"max_size": 20}, **table},
        {key: value for key, value in HISTORY.items() if key != "hash_bucket_size"}
        | {"vocab": {"max_size": 20}},
        {"name": "tags", "type": "id", "separator": "|", "vocab": {"max_size": 3}, **table},
        {"name": "band", "type": "raw", "expression": "price", "boundaries": {"quantiles": 7}, **table},
        {"name": "price", "type": "raw", "normalizer": "method=minmax"},
        {"name": "square", **PRICE, "expression": "price^2", "normalizer": "method=zscore"},
    ]
    project.define(
        data=JOB["data"] | {"conventions": "pyfg"},
        features=features,
        model={"type": "din", "sequences": [{"history": ["history"], "query": ["item"]}]},
    )
    fg = project.folder / "fg"
    status, printed = cli("fg-json", project.job_file, "--output", fg)
    assert (status, "feature 'band': its quantiles must be fitted" in printed) == (2, True)

    project.run("train.num_steps=3")
    model, rows = rec.load_model(project.export), project.eval_rows
    assert cli("fg-json", project.export, "--output", fg, "--keep", "row") == (0, f"{fg / 'fg.json'}\n")
    features, notes = features_from(fg / "fg.json")
    assert notes == ["reserves: no equivalent"]
    service = like_pyfg(features)
    assert ids(service, rows) | {"__tile_size__": 1} == ids(model.parser, rows)

    # FG's output is text: ids joined by \x03, and the items of a sequence by its delimiter.
    generated = {}
    for name, data in service.engine.run({name: rows[name] for name in service.columns}).features.items():
        if data.values.ndim == 2:
            generated[name] = data.values[:, 0]
        else:
            cells = pa.ListArray.from_arrays([0, *data.lengths.cumsum()], data.values).to_pylist()
            generated[name] = [(";" if name == "history" else "\x03").join(map(str, cell)) for cell in cells]
    source, scores = project.folder / "generated.parquet", project.folder / "scores.parquet"
    pq.write_table(pa.table(generated), source)
    expected = model.predict(rows)["score"].to_pylist()
    assert cli("export", project.job_file, "data.fg_mode=none")[0] == 0
    assert cli("predict", project.export, "--input", source, "--output", scores)[0] == 0
    assert pq.read_table(scores)["score"].to_pylist() == pytest.approx(expected, abs=1e-6)


def test_the_command_and_the_reader_load_no_torch():
    code = "import sys, rec_tzrec.fg_json.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
