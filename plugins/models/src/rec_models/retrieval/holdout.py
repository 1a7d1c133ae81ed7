"""The holdouts that are sound for a model which learns from the items of histories."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec import ReaderConfig, RecError, as_text
from rec.task import Column, id_keys, in_column, name_of, read_batches

if TYPE_CHECKING:
    from rec_models.retrieval.base import CatalogueTask


def require_sound_holdout(task: "CatalogueTask") -> None:
    """Refuse a holdout whose items the model would learn from the histories of the training rows."""
    job = task.job
    if not (holdout := job.data.holdout) or (histories := task.learned_history_columns()) is None:
        return
    if all(_is_sound(job, histories, source) for source in task.held_out_sources):
        return
    user = job.retrieval.user_id_field
    by_user = f"by: {user}" if user else "by the user's column, and name that in retrieval.user_id_field"
    raise RecError(
        f"a holdout by {', '.join(holdout.by)} can split one user's rows, so the model would learn the "
        "held-out items from the histories of that user's later rows",
        where="data.holdout",
        remedy=f"Hold out the latest rows (by: TIME, since: ...), or whole users ({by_user}).",
    )


def _is_sound(job: Any, histories: dict[str, str], source: ReaderConfig) -> bool:
    """A cut in time is sound, since a history holds only earlier events. So is holding out whole users."""
    holdout = job.data.holdout
    if (item := job.retrieval.item_id_field) in holdout.by:
        return False
    if holdout.by == [job.retrieval.user_id_field] or not (holdout.fraction or holdout.test_fraction):
        return True
    return bool(histories) and _holds_whole_users(source, holdout.by, item, histories)


def _holds_whole_users(source: ReaderConfig, by: list[str], item: str, histories: dict[str, str]) -> bool:
    """Whether each held-out row's previous event is held out with it. A user's first may have no row."""
    own: list[pa.Array] = []
    previous: list[pa.Array] = []
    for rows in read_batches(source, [*by, item, *histories]):
        with in_column(name_of(source), item):
            keys = [id_keys(rows[name]) for name in by]
            own.append(_joined(keys, id_keys(rows[item])))
        for name, delimiter in histories.items():
            with in_column(name_of(source), name):
                cells = Column.read(rows[name]).cells(delimiter)
            later = np.flatnonzero(cells.lengths > 1)
            newest = as_text(cells.values, "rec").to_arrow().take(cells.offsets[later])
            previous.append(_joined([key.take(later) for key in keys], newest))
    return not own or not pc.is_in(pa.concat_arrays(previous), pa.concat_arrays(own)).false_count


def _joined(keys: list[pa.Array], items: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*keys, items, pa.scalar(b"\0", items.type))
