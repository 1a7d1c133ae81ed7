"""Lining up what several exports give for one input, although their batches may differ in size."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rec


def paired(
    passes: Sequence[Iterator[list[rec.Outcome]]], targets: int
) -> Iterator[tuple[int, list[rec.Outcome]]]:
    """A target's index, and each export's outcome for the same rows. Passes that disagree are refused."""
    waiting = [[deque[rec.Outcome]() for _ in passes] for _ in range(targets)]
    reached = dict.fromkeys(range(len(passes)), -1)
    while reached:
        # The export that is furthest behind goes next, so that few rows wait.
        export = min(reached, key=reached.__getitem__)
        if (outcomes := next(passes[export], None)) is None:
            del reached[export]
            continue
        for target, (queues, outcome) in enumerate(zip(waiting, outcomes, strict=True)):
            if len(outcome.rows):
                queues[export].append(outcome)
                reached[export] = max(reached[export], int(outcome.rows[-1]))
            while all(queues):
                count = min(len(queue[0].rows) for queue in queues)
                first, *others = parts = [_take(queue, count) for queue in queues]
                if not all(_are_same_rows(first, other) for other in others):
                    raise _unpaired()
                yield target, parts
    if any(map(any, waiting)):
        raise _unpaired()


def _take(queue: deque[rec.Outcome], count: int) -> rec.Outcome:
    """Remove the first `count` rows, all of which are in the queue's first outcome."""
    outcome = queue.popleft()
    if count < len(outcome.rows):
        queue.appendleft(_part(outcome, slice(count, None)))
    return _part(outcome, slice(count))


def _part(whole: rec.Outcome, rows: slice) -> rec.Outcome:
    weights = None if whole.weights is None else whole.weights[rows]
    return rec.Outcome(
        whole.rows[rows], whole.predictions[rows], whole.labels[rows], whole.columns[rows], weights
    )


def _are_same_rows(one: rec.Outcome, other: rec.Outcome) -> bool:
    return np.array_equal(one.rows, other.rows) and np.array_equal(_truth(one), _truth(other))


def _truth(outcome: rec.Outcome) -> NDArray[Any]:
    """The labels of lists also hold the size of the export's own catalogue, which may differ."""
    return outcome.labels["relevant"] if outcome.labels.dtype.names else outcome.labels


def _unpaired() -> rec.RecError:
    return rec.RecError(
        "the exports did not read the same rows and labels from it",
        where="--input",
        remedy="Give rows that do not change while they are read, and whose labels all the jobs read alike.",
    )
