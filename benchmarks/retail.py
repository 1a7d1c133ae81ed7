"""Run `rec init`'s job on the earlier events of a real log, and score it on the later ones outside rec.

    python benchmarks/retail.py online-retail/events.csv.gz [KEY=VALUE ...]
    python benchmarks/retail.py ml-latest-small/ratings.csv.gz [KEY=VALUE ...]

Online Retail is cut at 2011-11-12, and MovieLens before its last tenth. NDCG@10 is over all who have a later
event, new users included, against the set of their later items.
"""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import rec


def ndcg(lists: dict[str, list[str]], truth: dict[str, set[str]]) -> float:
    def gain(hits: list[bool]) -> float:
        return sum(hit / math.log2(place + 2) for place, hit in enumerate(hits[:10]))

    scores = [gain([x in had for x in lists[user]]) / gain([True] * len(had)) for user, had in truth.items()]
    return sum(scores) / len(scores)


def main(source: str, *overrides: str) -> None:
    events = pd.read_csv(source, dtype=str)
    if "InvoiceDate" in events:
        user, item, when = "CustomerID", "StockCode", "InvoiceDate"
        options, times, cut = (
            ["log.positive={Quantity: {min: 1}}"],
            pd.to_datetime(events[when]),
            "2011-11-12",
        )
        counts = events[user].notna() & (events["Quantity"].astype(int) > 0)
        is_recent = times >= pd.Timestamp(cut) - pd.Timedelta(days=28)
    else:
        user, item, when = "userId", "movieId", "timestamp"
        options, times = [], events[when].astype(int)
        cut, counts, is_recent = times.quantile(0.9), True, times >= times.quantile(0.8)
    is_known = times < cut
    truth = events[counts & ~is_known].groupby(user)[item].agg(set).to_dict()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        events[is_known].to_csv(folder / "events.csv", index=False)
        init = ["init", "events.csv", "--user", user, "--item", item, "--time", when]
        subprocess.run([sys.executable, "-m", "rec", *init], cwd=folder, check=True)
        start = time.process_time()
        result = rec.run(rec.load_job(folder / "job.yaml", [*options, *overrides]))
        print(f"The run took {time.process_time() - start:.0f} CPU seconds, and measured {result.metrics}.")
        model = rec.load_model(result.export_dir)
        lists = model.recommend({user: list(truth)}).to_pandas().groupby(user)[item].agg(list).to_dict()

    print(f"NDCG@10 over {len(truth):,} users\n  recommender     {ndcg(lists, truth):.4f}")
    seen = events[counts & is_known].groupby(user)[item].agg(set).to_dict() if model.excludes_seen else {}
    for rule, chosen in (("popular ever", is_known), ("popular lately", is_known & is_recent)):
        order = (
            events[counts & chosen].groupby(item)[user].nunique().sort_values(ascending=False).index.tolist()
        )
        popular = {each: [x for x in order if x not in seen.get(each, ())][:10] for each in truth}
        print(f"  {rule:15} {ndcg(popular, truth):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
