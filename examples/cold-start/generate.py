"""Write two days of a click log, in which new items arrive on the second: `python generate.py FOLDER`.

`new_clicks.parquet` has further rows of the new items alone, and two more files list the old and new items.
A click depends on the item's category and price, and on an appeal of its own that only its clicks reveal.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

USERS, OLD_ITEMS, ITEMS, CATEGORIES, ROWS = 200, 150, 200, 8, 6_000
FILES = {"monday": (0, OLD_ITEMS), "tuesday": (0, ITEMS), "new_clicks": (OLD_ITEMS, ITEMS)}


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    category, price = random.integers(CATEGORIES, size=ITEMS), random.uniform(1, 50, ITEMS).round(2)
    # It stands for the embedding of an item's text, so the items of a category lie close together.
    content = random.normal(size=(CATEGORIES, 4))[category] + random.normal(0, 0.2, (ITEMS, 4))
    logit = np.linspace(-1, 2, CATEGORIES)[category] - price / 25 + random.normal(0, 1, ITEMS)
    items = pa.table(
        {"item_id": np.arange(ITEMS), "category": category, "price": price, "content": content.tolist()}
    )

    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(items[:OLD_ITEMS], folder / "old_items.parquet")
    pyarrow.parquet.write_table(items[OLD_ITEMS:], folder / "new_items.parquet")
    for name, (first, end) in FILES.items():
        item = random.integers(first, end, ROWS)
        rows = items.take(item).append_column("user_id", [random.integers(USERS, size=ROWS)])
        clicked = (random.logistic(size=ROWS) < logit[item]).astype(np.int8)
        pyarrow.parquet.write_table(rows.append_column("clicked", [clicked]), folder / f"{name}.parquet")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
