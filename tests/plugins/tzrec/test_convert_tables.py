"""A converted job has the tables that TorchEasyRec has."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from converting import LOSS, Converted, config, group

import rec

POOLED = "sequence_encoders { pooling_encoder {} }"


def tables(model, folder, **options):
    """The width and the features of each table. All the features of the config name one table."""
    text = config(model + LOSS, **options).replace("embedding_dim: 4", "embedding_dim: 4 embedding_name: 't'")
    layout = rec.create_task(Converted(text, folder).loaded).layout
    return sorted((table.dim, [feature.name for feature in table.features]) for table in layout.tables)


def test_a_wide_group_has_tables_of_its_own_width(tmp_path):
    model = group("wide", "u i", "group_type: WIDE") + group("deep", "i")
    found = tables(model + "wide_and_deep { wide_embedding_dim: 8 }", tmp_path)
    assert found == [(4, ["i"]), (8, ["u", "i_wide"])]


def test_flat_and_sequence_groups_share_no_table(tmp_path):
    history = "sequence_groups { feature_names: ['i', 's__i'] } sequence_encoders { simple_attention {} }"
    found = tables(group("all", "u i", history) + "dcn_v1 {}", tmp_path)
    assert found == [(4, ["s__i", "i_query"]), (4, ["u", "i"])]


def test_a_suffix_gives_a_group_and_its_histories_their_own_tables(tmp_path):
    groups = [
        group(name, "u", f"sequence_groups {{ group_name: 'h{name}' feature_names: 's__i' }} {POOLED} {more}")
        for name, more in (("a", ""), ("b", "embedding_name_suffix: 'b'"), ("c", ""))
    ]
    towers = "".join(f"towers {{ input: '{name}' }}" for name in "abc")
    found = tables("".join(groups) + f"multi_tower {{ {towers} }}", tmp_path)
    assert found == [(4, ["s__i"]), (4, ["s__i_copy"]), (4, ["u"]), (4, ["u_copy"])]


@pytest.mark.parametrize("is_forced", [False, True])
def test_sampled_items_have_their_own_tables(is_forced, tmp_path):
    towers = "dssm_v2 { user_tower { input: 'a' } item_tower { input: 'b' } output_dim: 4 }"
    sampler = "negative_sampler { input_path: 'i.txt' num_sample: 2 attr_fields: 'iid' item_id_field: 'iid' }"
    data = f"{sampler} force_base_data_group: {is_forced}"
    found = tables(group("a", "u") + group("b", "i") + towers, tmp_path, data=data)
    assert found == ([(4, ["u", "i"])] if is_forced else [(4, ["i"]), (4, ["u"])])


def test_features_that_share_an_encoded_column_are_written_once_and_must_agree(cli, tmp_path):
    pq.write_table(pa.table({"a": ["x", "y", "z"]}), tmp_path / "rows.parquet")
    feature = {"name": "a", "type": "id", "expression": "user:a", "vocab_list": ["x", "y"]}

    def encode(**changes):
        features = [feature, feature | {"name": "b", "encoded_column": "a"} | changes]
        job = {"model_dir": "run", "data": {"train": "rows.parquet"}, "features": features}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return cli(
            "encode",
            tmp_path / "job.yaml",
            "--input",
            tmp_path / "rows.parquet",
            "--output",
            tmp_path / f"out{len(changes)}.parquet",
        )

    assert encode()[0] == 0
    assert pq.read_table(tmp_path / "out0.parquet").column_names == ["a"]
    status, printed = encode(vocab_list=["y", "x"])
    assert (status, "encoded column" in printed) == (2, True)


def test_an_fm_group_may_have_a_history_of_its_own(tmp_path):
    fields = group("fm", "u", f"sequence_groups {{ feature_names: 's__i' }} {POOLED}")
    model = group("wide", "u", "group_type: WIDE") + group("deep", "x") + fields + "deepfm {}" + LOSS
    converted = Converted(config(model), tmp_path)
    assert rec.create_task(converted.loaded).layout.fields("fm") == (2, 4)
    assert converted.train().step == 3


def test_deepfm_refuses_fields_of_several_widths(tmp_path):
    model = group("wide", "u", "group_type: WIDE") + group("deep", "u x") + "deepfm {}" + LOSS
    task = rec.create_task(Converted(config(model), tmp_path).loaded)
    with pytest.raises(rec.RecError, match="'u' has 4 and 'x' has 1"):
        task.create_model(task.layout)
