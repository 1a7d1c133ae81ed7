"""Write the example's data: python generate.py FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np

DOMAINS = ["home.example", "school.example", "shop.example", "work.example"]


def write_visits(path: Path, count: int, seed: int) -> None:
    """A visit brings 4 orders on average if its domain and item suit each other, and otherwise 0.5."""
    random = np.random.default_rng(seed)
    with path.open("w") as file:
        for visit in range(count):
            domain, item = random.integers([len(DOMAINS), 10]).tolist()
            orders = random.poisson(4 if domain % 2 == item % 2 else 0.5)
            email = f"visitor{seed}.{visit}@{DOMAINS[domain]}"
            print(json.dumps({"email": email, "item": item, "orders": orders}), file=file)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    write_visits(folder / "train.jsonl", 8000, seed=0)
    write_visits(folder / "eval.jsonl", 1000, seed=1)
