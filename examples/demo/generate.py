"""Write a small click log with a known signal: `python generate.py FOLDER`.

A click is likelier on an appealing item, on a cheap one, and in the genre that the user's age group likes.
No single column gives the last away, so a model has to learn an interaction.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

USERS, ITEMS = 500, 300
TRAIN_ROWS, EVAL_ROWS, NEW_ROWS = 60_000, 10_000, 1_000
GENRES = np.array(["comedy", "drama", "history", "music", "science", "sport"])


def click_log(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    age = random.integers(10, 70, USERS)
    genre = random.integers(len(GENRES), size=ITEMS)
    price = random.uniform(1, 50, ITEMS).round(2)
    appeal = random.normal(0, 0.8, ITEMS)

    user, item = random.integers(USERS, size=rows), random.integers(ITEMS, size=rows)
    liked_genre = age[user] // 10 - 1 == genre[item]
    logit = appeal[item] - price[item] / 25 + 3 * liked_genre - 0.5
    return pa.table(
        {
            "user_id": np.char.add("u", user.astype(str)),
            "age": age[user],
            "item_id": item,
            "genre": GENRES[genre[item]],
            "price": price[item],
            "clicked": (random.logistic(size=rows) < logit).astype(np.int8),
        }
    )


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    log = click_log(TRAIN_ROWS + EVAL_ROWS + NEW_ROWS)
    pyarrow.parquet.write_table(log[:TRAIN_ROWS], folder / "train.parquet")
    pyarrow.parquet.write_table(log[TRAIN_ROWS:-NEW_ROWS], folder / "eval.parquet")
    pyarrow.csv.write_csv(log[:-NEW_ROWS], folder / "clicks.csv")
    pyarrow.csv.write_csv(log[-NEW_ROWS:].drop_columns("clicked"), folder / "new.csv")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
