"""Train the retrieval models with the job of examples/beauty, beside a most-popular baseline.

    python benchmarks/retrieval.py [--source FILE] [--only sasrec,mind] [KEY=VALUE ...]

A line of FILE is a user and then items in time order. Without one, a small set is made up.
"""

import argparse
import csv
import math
import os
import random
import runpy
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import yaml
from quality import train

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/beauty"


def make_up(path: Path, users: int = 1000, items: int = 1000) -> Path:
    """Each user wanders along the catalogue in short steps."""
    rng, lines = random.Random(0), []
    for user in range(users):
        start, length = int(items * rng.random() ** 2), rng.randint(5, 15)
        walk = sorted(rng.sample(range(start, start + 4 * length), length))
        lines.append(" ".join(map(str, [user, *walk])))
    path.write_text("\n".join(lines))
    return path


def most_popular(data: Path) -> dict[str, float]:
    """The ten items most often trained on, less those that the user has seen."""

    def rows(name: str) -> list[tuple[str, list[str]]]:
        with (data / name).open(encoding="utf-8") as file:
            return [(row["item"], row["history"].split(";")) for row in csv.DictReader(file)]

    ranking = [item for item, _ in Counter(item for item, _ in rows("prefixes.csv")).most_common()]
    gains = []
    for item, seen in rows("test.csv"):
        top = list(islice((each for each in ranking if each not in seen), 10))
        gains.append(1 / math.log2(top.index(item) + 2) if item in top else 0)
    return {"hit_rate@10": sum(map(bool, gains)) / len(gains), "ndcg@10": sum(gains) / len(gains)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--only", help="names in examples/beauty/models.yaml, with commas")
    arguments = parser.parse_intermixed_args()

    def show(name: str, metrics: dict[str, float]) -> None:
        print(name, *(f"{metric} {value:.4f}" for metric, value in metrics.items()), sep=" | ", flush=True)

    variants = yaml.safe_load((EXAMPLE / "models.yaml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        data, os.environ["DATA"] = Path(folder), folder
        runpy.run_path(str(EXAMPLE / "prepare.py"))["main"](arguments.source or make_up(data / "log"), data)
        show("most popular", most_popular(data))
        for name in arguments.only.split(",") if arguments.only else variants:
            show(name, train(EXAMPLE / "job.yaml", [*variants[name], *arguments.overrides], seed=0))


if __name__ == "__main__":
    main()
