"""A small shop whose table of items has stock, prices and categories."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv

ITEMS = [
    {
        "item": number,
        "category": f"c{number % 4}",
        "price": 0.5 * (number * 7 % 101),
        "in_stock": number % 3 > 0,
        "title": f"word{number // 2} shade{number % 50}",
    }
    for number in range(300)
]
USERS = {"user": [0, 1, 77], "history": ["3;8;21", "150", ""]}


def write_items(folder, items=ITEMS):
    pyarrow.csv.write_csv(pa.Table.from_pylist(items), folder / "items.csv")
    return folder / "items.csv"


def job_in(folder, model, **retrieval):
    write_items(folder)
    had = [np.random.default_rng(user).permutation(40)[:8] + user % 3 for user in range(40)]
    for name, steps in [("train", range(1, 7)), ("eval", [7])]:
        lines = [
            f"{user},{own[step]},{';'.join(map(str, own[:step][::-1]))}\n"
            for user, own in enumerate(had)
            for step in steps
        ]
        (folder / f"{name}.csv").write_text("user,item,history\n" + "".join(lines))
    columns = {"item_id_field": "item", "user_id_field": "user", "seen_field": "history"}
    job = {
        "model_dir": "run",
        "model": {"type": model} | ({"text_fields": ["title"]} if model == "item_knn" else {}),
        "data": {"train": "train.csv", "eval": "eval.csv"},
        "retrieval": columns | {"items": "items.csv", "exclude_seen": True} | retrieval,
        "metrics": ["hit_rate@10"],
        "train": {"report": False, "tensorboard": False},
    }
    if model == "dssm":
        table = {"type": "id", "hash_bucket_size": 5000, "embedding_dim": 8}
        job["features"] = [
            {"name": "user", **table},
            {"name": "title", "expression": "item:title", **table},
            {
                "name": "price",
                "expression": "item:price",
                "type": "raw",
                "boundaries": [10, 20],
                "embedding_dim": 4,
            },
        ]
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"
