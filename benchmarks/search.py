"""The recall and speed of the faiss index against exact search, on one core and a synthetic catalogue."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import faiss
import torch
from torch import Tensor

from rec_models.retrieval.approximate import Clusters
from rec_models.retrieval.search import top_k

T = TypeVar("T")

DIM = 64
TOPICS = 2000


def around(topics: Tensor, count: int) -> Tensor:
    """Each vector is a topic plus noise of the same size, and lengths vary as with popularity."""
    vectors = topics[torch.randint(len(topics), (count,))].add_(torch.randn(count, DIM))
    return vectors.mul_(torch.empty(count, 1).log_normal_(0, 0.2))


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("-k", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)

    topics = torch.randn(TOPICS, DIM)
    items, users = around(topics, options.items), around(topics, options.users).unsqueeze(1)
    (exact, _), seconds = timed(partial(top_k, users, items, options.k))
    print(f"| Search | Recall@{options.k} | Users a second |\n|---|---|---|")
    print(f"| exact | 1 | {len(users) / seconds:,.0f} |")
    clusters, building = timed(partial(Clusters, items))
    for probes in (32, 128, 512):
        (found, _), seconds = timed(partial(clusters.top_k, users, options.k, None, probes))
        recall = (exact.unsqueeze(2) == found.unsqueeze(1)).any(2).float().mean()
        print(f"| faiss, {probes} probes | {recall:.3f} | {len(users) / seconds:,.0f} |")
    print(f"\nBuilding the index took {building:.0f} s.")


if __name__ == "__main__":
    main()
