"""Holding a run to one snapshot of each table that it reads, from its first row to its last metric."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rec.checkpoint.sources import EVAL, TEST, sources_of
from rec.checkpoint.state import RunState
from rec.io.reader import ReaderConfig, with_part
from rec.job.schema import Job
from rec.runtime.world import World


@contextmanager
def pinning(job: Job, state: RunState | None, world: World) -> Iterator[None]:
    """Within the block, the job's tables are as the run in `state` began with them, or as they are now."""
    tables = {key: source for key, source in sources_of(job).items() if source.component.has_snapshots}
    earlier = _still_binding(job, state) if state else {}
    chosen = world.from_leader(lambda: _choose(tables, earlier)) if tables else {}
    try:
        for key, snapshot in chosen.items():
            tables[key]._snapshot = snapshot
        yield
    finally:
        for source in tables.values():
            source._snapshot = None


def snapshots_of(job: Job) -> dict[str, Any]:
    """The snapshot of each pinned source, by its key in the job."""
    return {key: each.snapshot for key, each in sources_of(job).items() if each.snapshot is not None}


def _still_binding(job: Job, state: RunState) -> dict[str, Any]:
    if not state.is_finished(job.train):
        # A run that was concluded and then extended learns from the present, once its epoch has ended.
        return {} if state.is_concluded and state.position is None else state.snapshots
    if state.is_concluded:
        return {}  # Its metrics are shown again only if they are true of the present.
    # Only measuring is left. It may have failed on rows that have been mended since.
    left = [TEST] if state.is_measured else [EVAL, TEST]
    return {key: snapshot for key, snapshot in state.snapshots.items() if key not in left}


def _choose(tables: dict[str, ReaderConfig], earlier: dict[str, Any]) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key, source in tables.items():
        # The parts of a holdout must be cut from the same rows.
        twins = (other for other in chosen if with_part(tables[other], None) == with_part(source, None))
        twin = next(twins, None)
        chosen[key] = chosen[twin] if twin else source.component.choose_snapshot(source, earlier.get(key))
    return chosen
