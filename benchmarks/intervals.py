"""How often the bootstrap's 95% intervals cover the truth, and how long a million rows take."""

import argparse
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rec.task import as_ranking, as_truth
from rec_models.metrics.at_k import HitRateAtK, NDCGAtK
from rec_models.metrics.auc import AUC
from rec_models.metrics.grouped import GroupedAUC
from rec_models.metrics.summed import MSE, LogLoss
from rec_tools.bootstrap import Bootstrap

METRICS = {
    "probability": {
        "auc": AUC(AUC.Config()),
        "log_loss": LogLoss(LogLoss.Config()),
        "grouped_auc": GroupedAUC(GroupedAUC.Config(grouping_key="user")),
    },
    "value": {"mse": MSE(MSE.Config())},
    "ranking": {"ndcg@10": NDCGAtK(NDCGAtK.Config()), "hit_rate@10": HitRateAtK(HitRateAtK.Config())},
}
TRUTH_ROWS = 2_000_000


@dataclass(frozen=True)
class Population:
    users: int
    rows: int
    """The median number of rows of a user."""
    skew: float = 0
    """The deviation of the logarithm of that number."""
    is_weighted: bool = False
    trials: int = 500


POPULATIONS = {
    "1,000 users, 2 rows each": Population(1000, 2),
    "500 users, skewed, weighted": Population(500, 8, 1.2, True),
    "40 users, 50 rows each": Population(40, 50, trials=2000),
}


def draw(population, users, random):
    """For each kind of prediction, the arguments of `Bootstrap.add` for an old model and a new one.

    A user's rows share a taste, and each model has its own error for each user.
    """
    counts = np.ceil(population.rows * random.lognormal(0, population.skew, users)).astype(int)
    user = np.repeat(np.arange(users), counts)
    rows, columns = len(user), pa.record_batch({"user": user + random.integers(1 << 40)})
    weights = random.uniform(0.2, 3, rows) if population.is_weighted else None
    signal = random.normal(size=users)[user] + random.normal(size=rows) - 0.5
    clicks = (signal + random.logistic(size=rows) > 0).astype(np.float32)
    amounts, luck = signal + random.normal(size=rows), random.normal(size=rows)
    drawn = {kind: [] for kind in METRICS}
    for noise in (0.6, 0.5):
        error = random.normal(size=users)[user] + random.normal(size=rows) * random.uniform(0, 2, users)[user]
        score = signal + noise * error
        hits = np.exp(2.5 + signal + luck + 2 * noise * error).astype(int)[:, None] == np.arange(10)
        drawn["probability"].append(((1 / (1 + np.exp(-score))).astype(np.float32), clicks, columns, weights))
        drawn["value"].append((score, amounts, columns, weights))
        drawn["ranking"].append((as_ranking(hits, hits), as_truth(np.ones(rows), 100), columns, weights))
    return drawn


def true_values(population, random):
    """Each metric for both models, on so many users that its own error hardly counts."""
    users = int(TRUTH_ROWS / population.rows / np.exp(population.skew**2 / 2))
    return {
        name: [metric.finish(metric.measure(*rows)).value for rows in models]
        for kind, models in draw(population, users, random).items()
        for name, metric in METRICS[kind].items()
    }


def estimates(metrics, rows, **options):
    bootstrap = Bootstrap(metrics, "user", **options)
    bootstrap.add(*rows)
    return bootstrap.estimates()


def coverage(population, trials):
    """The share of trials that cover the true difference, and the new model's true value, by metric."""
    random = np.random.default_rng(0)
    truth, differences, values = true_values(population, random), Counter(), Counter()
    for _ in range(trials):
        for kind, models in draw(population, population.users, random).items():
            old, new = (estimates(METRICS[kind], rows) for rows in models)
            for name in METRICS[kind]:
                paired, single = (new[name, None] - old[name, None]).interval(), new[name, None].interval()
                differences[name] += paired.low <= truth[name][1] - truth[name][0] <= paired.high
                values[name] += single.low <= truth[name][1] <= single.high
    return {name: (differences[name] / trials, values[name] / trials) for name in truth}


def time_a_million_rows():
    random = np.random.default_rng(0)
    models = draw(Population(50_000, 20), 50_000, random)["probability"]
    columns = models[0][2].append_column("country", pa.array(random.integers(20, size=1_000_000)))
    for names, weights in [
        (["auc", "log_loss"], None),
        (["auc", "log_loss"], random.uniform(0.2, 3, 1_000_000).astype(np.float32)),
        (["grouped_auc"], None),
    ]:
        start, metrics = time.process_time(), {name: METRICS["probability"][name] for name in names}
        for scores, labels, _, _ in models:
            estimates(metrics, (scores, labels, columns, weights), slice_by=["country"])
        what = " and ".join(names) + ("" if weights is None else ", weighted")
        print(f"{what}: {time.process_time() - start:.1f} CPU s for two models, overall and in 20 slices")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="Unset, each population has its own number.")
    arguments = parser.parse_args()
    time_a_million_rows()
    print("Coverage of the difference (and of one model's value)")
    for title, population in POPULATIONS.items():
        trials = arguments.trials or population.trials
        shares = coverage(population, trials).items()
        print(
            f"{title}, {trials:,} trials:",
            ", ".join(f"{name} {paired:.1%} ({one:.1%})" for name, (paired, one) in shares),
            flush=True,
        )


if __name__ == "__main__":
    main()
