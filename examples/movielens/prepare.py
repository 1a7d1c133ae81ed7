"""Write MovieLens-100k as train.csv and valid.csv, 80% and 10% of its ratings: prepare.py SRC DST.

SRC is the ml-100k folder. One that already holds the two files is copied as it is.

The split is random, so training sees later ratings than evaluation does, and the metrics are optimistic.
`rec init` and `rec split-log` split a log in time instead.
"""

import csv
import random
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

PARTS = {"train.csv": (0.0, 0.8), "valid.csv": (0.8, 0.9)}
USER_COLUMNS = ["user_id", "age", "gender", "occupation", "zip_code"]
COLUMNS = [*USER_COLUMNS, "item_id", "release_year", "genres", "history", "liked"]
HISTORY_LENGTH = 20


def fields(path: Path, delimiter: str) -> list[list[str]]:
    return [line.split(delimiter) for line in path.read_text(encoding="latin-1").splitlines() if line]


def joined_ratings(source: Path) -> Iterator[list[str]]:
    """In time order, each with the films that its user rated before, newest first."""
    genres = [name for name, _ in fields(source / "u.genre", "|")]
    users = {user: about[:4] for user, *about in fields(source / "u.user", "|")}
    films = {
        film: [released[-4:], "|".join(name for name, flag in zip(genres, flags, strict=True) if flag == "1")]
        for film, _, released, _, _, *flags in fields(source / "u.item", "|")
    }
    seen: dict[str, list[str]] = defaultdict(list)
    for user, film, rating, _ in sorted(fields(source / "u.data", "\t"), key=lambda row: int(row[3])):
        history = ";".join(reversed(seen[user][-HISTORY_LENGTH:]))
        yield [user, *users[user], film, *films[film], history, str(int(int(rating) >= 4))]
        seen[user].append(film)


def main(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    if all((source / name).exists() for name in PARTS):
        for name in PARTS:
            shutil.copyfile(source / name, target / name)
        return
    rows = list(joined_ratings(source))
    random.Random(0).shuffle(rows)
    for name, (start, stop) in PARTS.items():
        with (target / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([COLUMNS, *rows[int(start * len(rows)) : int(stop * len(rows))]])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
