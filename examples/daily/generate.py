"""Write five days of a shop's click log: `python generate.py FOLDER`.

Each day has `train.parquet`, and its last hours in `latest.parquet`. Two days have a fault that real
pipelines have. On March 3 the labels of the training rows are inverted, and on March 5 prices are in cents.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

USERS, ITEMS = 400, 100
TRAIN_ROWS, LATEST_ROWS = 6_000, 3_000


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    price, appeal = random.uniform(1, 50, ITEMS).round(2), random.normal(0, 1, ITEMS)
    for day in range(1, 6):
        partition = folder / f"2026-03-{day:02d}"
        partition.mkdir(parents=True, exist_ok=True)
        for name, rows in {"train": TRAIN_ROWS, "latest": LATEST_ROWS}.items():
            user, item = random.integers(USERS, size=rows), random.integers(ITEMS, size=rows)
            clicked = random.logistic(size=rows) < appeal[item] - price[item] / 25
            columns = {
                "user_id": user,
                "item_id": item,
                "price": price[item] * (100 if day == 5 else 1),
                "clicked": (~clicked if (day, name) == (3, "train") else clicked).astype(np.int8),
            }
            pyarrow.parquet.write_table(pa.table(columns), partition / f"{name}.parquet")
        appeal += random.normal(0, 0.5, ITEMS)  # Tastes change, so a fresh model is a better one.


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
