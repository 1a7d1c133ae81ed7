"""Split users' items leave-one-out: prepare.py SRC_FILE DST [--titles CSV] [--attributes JSON].

A line of SRC_FILE is a user and then that user's items in time order, with spaces between. In DST:

    test.csv      each user's last item
    valid.csv     the one before it
    *_sample.csv  the rows of those two for 3,000 users who are drawn at random, for a model that is slow
    train.csv     the earlier items in windows, for models that learn from every position of a history
    prefixes.csv  the same items with a row each, for models that learn only a row's own
    items.csv     every item, with its title, its attributes, and a weight to draw negatives by: one more
                  than its rows in prefixes.csv

The CSV has the columns `item` and `title`, and the JSON maps each item to a list of attribute ids. Without
them, those columns of items.csv are empty.

Histories are newest first. A user with fewer than four items is only trained on.

This is the papers' protocol, as `rec split-log --leave-one-out --ties order` gives it. Training sees other
users' later events, so the metrics are for comparing with papers, and are optimistic for a live system.
"""

import argparse
import csv
import html
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

WINDOW = 50
"""The `sequence_length` of job.yaml."""
SAMPLED_USERS = 3000
COLUMNS = ["user", "item", "history"]


def row(user: str, items: list[str], target: int, limit: int | None = None) -> list[str]:
    start = 0 if limit is None else max(target - limit, 0)
    return [user, items[target], ";".join(reversed(items[start:target]))]


def training_rows(users: list[list[str]], stride: int) -> Iterator[list[str]]:
    """With a stride of WINDOW, a row's item is the oldest of the history before: each step counts once."""
    for user, *items in users:
        last = len(items) - (3 if len(items) >= 4 else 1)
        for target in range(last, 0, -stride):
            yield row(user, items, target, WINDOW)


def held_out_rows(users: list[list[str]], from_end: int) -> Iterator[list[str]]:
    """Histories are whole, since they also say which items to leave out of the ranking."""
    return (row(user, items, len(items) - from_end) for user, *items in users if len(items) >= 4)


def write(path: Path, columns: list[str], rows: Iterable[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *rows])


def read_titles(path: Path) -> dict[str, str]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return {row["item"]: html.unescape(row["title"]) for row in csv.DictReader(file)}


def read_attributes(path: Path) -> dict[str, str]:
    return {item: ";".join(map(str, ids)) for item, ids in json.loads(path.read_bytes()).items()}


def main(source: Path, target: Path, titles: Path | None = None, attributes: Path | None = None) -> None:
    title_of = read_titles(titles) if titles else {}
    attributes_of = read_attributes(attributes) if attributes else {}
    users = [line.split() for line in source.read_text(encoding="utf-8").splitlines() if line.strip()]
    target.mkdir(parents=True, exist_ok=True)
    write(target / "train.csv", COLUMNS, training_rows(users, WINDOW))
    write(target / "prefixes.csv", COLUMNS, training_rows(users, 1))
    write(target / "valid.csv", COLUMNS, held_out_rows(users, 2))
    write(target / "test.csv", COLUMNS, held_out_rows(users, 1))
    sample = random.Random(0).sample(users, min(SAMPLED_USERS, len(users)))
    write(target / "valid_sample.csv", COLUMNS, held_out_rows(sample, 2))
    write(target / "test_sample.csv", COLUMNS, held_out_rows(sample, 1))
    weights = Counter({item: 1 for _, *items in users for item in items})
    weights.update(item for _, item, _ in training_rows(users, 1))
    write(
        target / "items.csv",
        ["item", "weight", "title", "attributes"],
        ([item, str(n), title_of.get(item, ""), attributes_of.get(item, "")] for item, n in weights.items()),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("source", "target", "--titles", "--attributes"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
