"""Turn a fixed top-N split into rows: prepare.py SRC DST.

SRC holds train.txt and test.txt, which may be compressed as .gz. A line is a user and then that user's items,
with spaces between. In DST:

    train.csv  a row for each user and item
    test.csv   a row for each user, with all the items to find, and the training items as the history
"""

import csv
import gzip
import sys
from collections.abc import Iterable
from pathlib import Path


def read(path: Path) -> dict[str, list[str]]:
    content = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    return {user: items for user, *items in filter(None, map(str.split, content.decode().splitlines()))}


def write(path: Path, columns: list[str], rows: Iterable[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *rows])


def main(source: Path, target: Path) -> None:
    train, test = read(source / "train.txt"), read(source / "test.txt")
    target.mkdir(parents=True, exist_ok=True)
    write(target / "train.csv", ["user", "item"], ([user, item] for user in train for item in train[user]))
    write(
        target / "test.csv",
        ["user", "item", "history"],
        ([user, ";".join(items), ";".join(train.get(user, []))] for user, items in test.items() if items),
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
