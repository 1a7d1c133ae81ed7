"""Small TorchEasyRec configs, and rows for the jobs that they become."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rec
from rec_tzrec.convert.job import convert_config
from rec_tzrec.convert.spelling import job_text

FEATURES = """
feature_configs { id_feature { feature_name: "u" expression: "user:uid" num_buckets: 9 embedding_dim: 4 } }
feature_configs { id_feature { feature_name: "i" expression: "item:iid" num_buckets: 9 embedding_dim: 4 } }
feature_configs { raw_feature { feature_name: "x" expression: "item:x" } }
feature_configs { sequence_feature { sequence_name: "s" sequence_length: 5
  features { id_feature { feature_name: "i" expression: "item:iid" num_buckets: 9 embedding_dim: 4 } } } }
"""
LOSS = "losses { binary_cross_entropy {} }"
ROWS = 48


def group(name, features, more=""):
    return f"feature_groups {{ group_name: {name!r} feature_names: {features.split()} {more} }}"


PLAIN_MODEL = group("all", "u i x") + "dcn_v1 { deep { hidden_units: 8 } }" + LOSS


def config(model=PLAIN_MODEL, *, data="", dense="adam_optimizer {}", sparse="adagrad_optimizer {}", **more):
    train = more.get("train", "")
    return f"""
        train_input_path: {more.get("path", "/data/train.parquet")!r} model_dir: "/runs/a"
        train_config {{ dense_optimizer {{ {dense} }} sparse_optimizer {{ {sparse} }} {train} }}
        data_config {{ fg_mode: {more.get("mode", "FG_DAG")} label_fields: "y" {data} }}
        {FEATURES} {more.get("extra", "")}
        model_config {{ {model} }}
    """


class Converted:
    """A config's job, both as it is written and as rec loads it, and the keys of each kind of note."""

    def __init__(self, text, folder):
        self.folder = folder
        (folder / "pipeline.config").write_text(text, "utf-8")
        self.job, self.notes, *_ = convert_config(folder / "pipeline.config", folder)
        self.loaded = self._load()

    def keys(self, kind):
        return {note.key for note in self.notes if note.kind is kind}

    def train(self):
        """Three steps on generated rows, with tables of at most 50 rows and layers of at most 8 units."""
        job = self.job = _shrunk(self.job)
        columns = _columns(job)
        pq.write_table(pa.table(columns), self.folder / "rows.parquet")
        job["model_dir"] = "run"
        job["data"] |= {"train": "rows.parquet", "eval": "rows.parquet", "batch_size": 16, "num_workers": 0}
        job["train"] |= {"num_epochs": 1, "report": False, "tensorboard": False}
        if "items" in (retrieval := job.get("retrieval", {})):
            _write_sampler_tables(retrieval, self.folder)
        return rec.run(self._load())

    def _load(self):
        (self.folder / "job.yaml").write_text(job_text(self.job, []), "utf-8")
        return rec.load_job(self.folder / "job.yaml")


def _shrunk(value, key=""):
    if isinstance(value, dict):
        return {name: _shrunk(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_shrunk(item, key) for item in value]
    limits = {"num_buckets": 50, "hash_bucket_size": 50, "hidden_units": 8, "block_units": 8}
    limits |= {"num_sample": 4, "eval_negatives": 4}
    return min(value, limits[key]) if key in limits else value


def _columns(job):
    """Every id is 0, 1 or 2, or below its table's size if that is smaller."""
    random, columns = np.random.default_rng(0), {}
    for entry in job["features"]:
        prefix = f"{entry['name']}__" if entry["type"] == "sequence" else ""
        for feature in entry.get("features", [entry]):
            name = (
                feature["name"] if job["data"]["fg_mode"] == "none" else feature["expression"].split(":")[1]
            )
            values = random.integers(min(3, feature.get("num_buckets", 3)), size=(ROWS, 3))
            if entry.keys() & {"sequence_length", "sequence_delim"}:
                delimiter = entry.get("sequence_delim", ";")
                columns[prefix + name] = [delimiter.join(map(str, row)) for row in values]
            else:
                columns.setdefault(name, values[:, 0])
    for name in (*job["data"]["label_fields"], *job["data"].get("sample_weight_fields", ())):
        columns[name] = random.integers(2, size=ROWS)
    return columns


def _write_sampler_tables(retrieval, folder):
    def attrs(item):
        values = [
            item if name == retrieval["item_id_field"] else item % 3 for name in retrieval["attr_fields"]
        ]
        return retrieval.get("attr_delimiter", ":").join(map(str, values))

    lines = [f"{item}\t1.0\t{attrs(item)}\n" for item in range(9)]
    (folder / "items.txt").write_text("".join(["id:int64\tweight:float\tattrs:string\n", *lines]))
    retrieval["items"] = {"uri": "items.txt", "type": "tsv"}
    for key, item in (("positive_edges", 4), ("hard_edges", 5)):
        if key in retrieval["sampler"]:
            (folder / f"{key}.txt").write_text(f"user:int64\titem:int64\tweight:float\n0\t{item}\t1.0\n")
            retrieval["sampler"][key]["uri"] = f"{key}.txt"
