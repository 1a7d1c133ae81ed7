"""Record what the installed release stores, for test_formats.py: `python record.py FOLDER`.

Each archive holds a job, its rows, a run that was stopped in mid-epoch, and the scores that the release gave
then and after it had finished the epoch. The rows hold what releases may come to read differently: booleans,
times, missing numbers, large numbers, empty histories and unknown ids.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import yaml

import rec

ROWS, BATCH_SIZE, STOPPED_AT = 320, 32, 4


def ids(name, **options):
    return {"name": name, "type": "id", "embedding_dim": 4, **options}


USER, ITEM = ids("user", num_buckets=20, expression="user:user"), ids("item", vocab={})
HISTORY = ids("history", vocab={}, expression="user:history", sequence_length=5, embedding_name="item")
FEATURES = [
    USER,
    ITEM,
    ids("member", hash_bucket_size=50),
    ids("day", hash_bucket_size=50),
    {"name": "price", "type": "raw"},
    {"name": "views", "type": "raw"},
    {"name": "band", "type": "raw", "expression": "item:price", "boundaries": [0.3, 0.6], "embedding_dim": 4},
]
RANKING = {"features": FEATURES, "model": {"type": "deepfm", "hidden_units": [8]}}
JOBS = {
    "ranking": {
        "data": {"sample_weight_fields": ["weight"]},
        "features": [*FEATURES, HISTORY],
        "model": RANKING["model"] | {"sequences": [{"history": ["history"], "encoder": "pooling"}]},
        "train": {"early_stopping": {"metric": "auc"}},
    },
    "multi-task": {
        "data": {"train": "train.csv", "label_fields": ["label", "spent"]},
        "features": FEATURES,
        "model": {
            "type": "shared_bottom",
            "hidden_units": [8],
            "tasks": ["label", {"name": "spent", "loss": "l2"}],
        },
    },
    "retrieval": {
        "features": [ITEM, HISTORY],
        "model": {"type": "sasrec", "history": ["history"], "num_layers": 1},
        "retrieval": {"item_id_field": "item", "seen_field": "history", "exclude_seen": True},
    },
    "zero-collision": RANKING | {"features": [USER, ids("item", zch={"zch_size": 40})]},
    "int8": RANKING
    | {"export": {"tables": "int8"}, "data": {"holdout": {"by": ["member", "row"], "fraction": 0.3}}},
    # Each row has a row of the table to itself, which shows whether it was trained on.
    "shuffled": RANKING
    | {"features": [USER, ids("row", num_buckets=ROWS)], "data": {"shuffle": True, "shuffle_buffer_size": 3}},
}


def rows(count, seed, strangers=0):
    random = np.random.default_rng(seed)
    user, item = random.integers(0, 20 + strangers, count), random.integers(0, 30 + strangers, count)
    histories = (random.integers(0, 30 + strangers, random.integers(0, 5)) for _ in range(count))
    return pa.table(
        {
            "row": np.arange(count),
            "user": user,
            "item": [f"i{number}" for number in item],
            "history": [";".join(f"i{number}" for number in history) for history in histories],
            "member": random.random(count) < 0.5,
            "day": pa.array(1_700_000_000_000 + 86_400_000 * (item % 5), pa.timestamp("ms")),
            "price": pa.array(random.random(count), mask=random.random(count) < 0.2),
            "views": np.where(user == 3, 1500.0, user),
            "weight": random.integers(1, 4, count).astype(float),
            "spent": 20 + 5 * random.random(count),
            "label": (random.random(count) < 0.2 + 0.6 * (user % 2)).astype(np.int64),
        }
    )


def answers(folder):
    """All that the export in `folder` says of the rows beside it."""
    model, new = rec.load_model(folder / "run" / "export"), pq.read_table(folder / "new.parquet")
    found = model.predict(new).to_pydict()
    if (folder / "run" / "export" / "items.arrow").exists():
        found |= {f"top {name}": column for name, column in model.recommend(new, 3).to_pydict().items()}
    return found


def record(keys, folder):
    data = {"train": "train.parquet", "eval": "eval.parquet", "label_fields": ["label"]}
    job = {"model_dir": "run", **keys, "data": data | {"batch_size": BATCH_SIZE} | keys.get("data", {})}
    job["train"] = {"tensorboard": False, "report": False} | keys.get("train", {})
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    train = folder / job["data"]["train"]
    (pa.csv.write_csv if train.suffix == ".csv" else pq.write_table)(rows(ROWS, 0), train)
    pq.write_table(rows(100, 1), folder / "eval.parquet")
    pq.write_table(rows(24, 2, strangers=8), folder / "new.parquet")
    rec.run(rec.load_job(folder / "job.yaml", [f"train.num_steps={STOPPED_AT}"]))
    later = shutil.copytree(folder, folder.with_name("later"))
    step = rec.run(rec.load_job(later / "job.yaml")).step
    recorded = {"stopped": answers(folder), "finished": answers(later), "last step": step}
    (folder / "answers.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    for name, keys in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, name)).mkdir()
            record(keys, folder)
            (folder / "run" / ".lock").write_text("")  # It names this machine.
            shutil.make_archive(str(Path(sys.argv[1], name)), "gztar", folder)
