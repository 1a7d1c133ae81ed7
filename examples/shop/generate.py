"""Write a shop's log of orders, and its tables of users and items: `python generate.py FOLDER [EVENTS]`.

Three habits are planted. Each customer buys a few staples again and again, keeps mostly to one category, and
often adds the item that goes with the last one. Some customers join late, and some rows are returns.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

DAYS, EVENTS_PER_USER, STAPLES = 180, 30, 3
GOODS = {
    "coffee": ["espresso beans", "filter coffee", "coffee capsules"],
    "tea": ["green tea", "black tea", "herbal tea"],
    "baking": ["flour", "cocoa", "vanilla sugar"],
    "snacks": ["crackers", "almonds", "dried mango"],
    "pets": ["cat food", "dog biscuits", "bird seed"],
    "garden": ["tomato seeds", "plant food", "potting soil"],
}
BRANDS = ["Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Rowan", "Willow"]
CITIES = ["Bergen", "Ghent", "Leeds", "Porto", "Turin"]


def item_table(per_category: int, random: np.random.Generator) -> pa.Table:
    """The items, ordered by category. Items 1 and 2 go together, as do 3 and 4, and so on."""
    count = per_category * len(GOODS)
    category = np.repeat(list(GOODS), per_category)
    titles = [f"{random.choice(BRANDS)} {random.choice(GOODS[each])}" for each in category]
    return pa.table(
        {
            "item_id": np.arange(1, count + 1),
            "title": [f"{title}, {50 * random.integers(1, 21)} g" for title in titles],
            "category": category,
            "price": random.lognormal(2.2, 0.7, count).round(2),
            "in_stock": random.random(count) < 0.85,
        }
    )


def event_log(events: int, user_ids: pa.Array, per_category: int, random: np.random.Generator) -> pa.Table:
    users = len(user_ids)

    def item_in(category: np.ndarray) -> np.ndarray:
        """Within a category, the first items sell best."""
        return category * per_category + (per_category * random.random(category.shape) ** 2).astype(int)

    favourite = random.integers(len(GOODS), size=users)
    staples = item_in(np.repeat(favourite[:, None], STAPLES, axis=1))
    joined = np.where(random.random(users) < 0.7, 0, random.random(users))
    activity = random.lognormal(0, 0.6, users) * (1 - joined)

    user = random.choice(users, events, p=activity / activity.sum())
    second = ((joined[user] + (1 - joined[user]) * random.random(events)) * DAYS * 86_400).astype(int)
    habit = random.random(events)
    item = item_in(np.where(habit < 0.85, favourite[user], random.integers(len(GOODS), size=events)))
    item = np.where(habit < 0.3, staples[user, random.integers(STAPLES, size=events)], item)
    added = 2 * np.flatnonzero(random.random(events // 2) < 0.4) + 1
    user[added], item[added], second[added] = user[added - 1], item[added - 1] ^ 1, second[added - 1] + 60

    log = {
        "user_id": user_ids.take(user),
        "item_id": item + 1,
        "time": np.datetime64("2025-01-01T00:00:00") + second,
        "quantity": np.where(random.random(events) < 0.03, -1, random.integers(1, 4, events)),
    }
    return pa.table(log).sort_by("time")


def main(folder: Path, events: int = 20_000) -> None:
    random = np.random.default_rng(0)
    users, per_category = events // EVENTS_PER_USER, 2 * max(25, events // 2_400)
    user_ids = pc.binary_join_element_wise("u", pa.array(np.arange(1, users + 1)).cast(pa.string()), "")
    tables = {
        "users": pa.table(
            {"user_id": user_ids, "age": random.integers(18, 80, users), "city": random.choice(CITIES, users)}
        ),
        "items": item_table(per_category, random),
        "events": event_log(events, user_ids, per_category, random),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        pyarrow.csv.write_csv(table, folder / f"{name}.csv")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
