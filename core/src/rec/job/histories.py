"""The columns in which a retrieval job's rows list earlier items, and the holdouts that those allow."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec.columns.column import Column
from rec.columns.hashes import farm_into_buckets
from rec.columns.text import Int64s, Text
from rec.columns.values import as_text
from rec.errors import RecError
from rec.features.engine.wiring import Operand, Wiring
from rec.features.graph import build_features
from rec.features.item_index import id_keys
from rec.io.holdout import Holdout
from rec.io.reader import ReaderConfig
from rec.io.whole_tables import in_column, name_of, read_batches
from rec.job.towers import history_of, sides_of
from rec.model.match import SequentialModel

if TYPE_CHECKING:
    from rec.job.schema import Job, ModelJob


def seen_delimiters(job: "ModelJob") -> dict[str, str]:
    """By feature, where those that read `seen_field` cut it into items. Sequences come before the others."""
    assert job.retrieval is not None
    features = build_features(job.features)
    if not job.retrieval.seen_field or not all(feature.inputs for feature in features):
        return {}
    # Encoded rows keep seen_field as it was in the raw ones.
    wiring = Wiring(features, "normal" if job.data.fg_mode == "normal" else "dag")
    readers = {
        name: source
        for name, sources in wiring.sources.items()
        for source in sources
        if (source.kind, source.name) == ("column", job.retrieval.seen_field)
    }
    sequences = {name: source.delimiter for name, source in readers.items() if source.delimiter}
    return sequences or {name: source.separator for name, source in readers.items() if source.separator}


def check_seen_delimiter(job: "Job") -> None:
    assert job.retrieval is not None
    cuts = {f"the feature {name!r}": cut for name, cut in seen_delimiters(job).items()}
    if job.retrieval.has_own_delimiter:
        cuts["item_id_delim"] = job.retrieval.item_id_delim
    if len(set(cuts.values())) > 1:
        ways = " and ".join(f"at {cut!r} by {name}" for name, cut in cuts.items())
        raise RecError(
            f"the column {job.retrieval.seen_field!r} is cut {ways}",
            where="retrieval.seen_field",
            remedy="Give them all the character that the column has between its items.",
        )


def item_histories(job: "Job") -> dict[str, str]:
    """The columns that the user's tower looks up in the table of item ids, each with its delimiter."""
    assert job.retrieval is not None
    features, side_of = build_features(job.features), sides_of(job)
    sources = Wiring(features, job.data.fg_mode).sources
    tables = {each.config.name: each.spec.embedding.table for each in features if each.spec.embedding}
    of_items = {
        tables[each.config.name]
        for each in features
        if each.config.name in tables and [x.column for x in each.inputs] == [job.retrieval.item_id_field]
    }
    names = [name for name, table in tables.items() if table in of_items and side_of.get(name) == "user"]
    read: list[Operand] = [sources[name][0] for name in [*history_of(job)[:1], *names] if name in sources]
    return {each.name: each.delimiter or each.separator or ";" for each in read if each.kind == "column"}


def require_sound_holdout(job: "Job") -> None:
    """Refuse a holdout whose items a sequential model would learn from the histories of the training rows.

    Other models predict only a row's own item, so they never learn a step of its history.
    """
    if not job.retrieval or not (holdout := job.data.holdout):
        return
    held_out = [source for source in (job.data.eval, job.data.test) if source and source._part]
    if not issubclass(job.model.component, SequentialModel) or all(
        _is_sound(job, holdout, source) for source in held_out
    ):
        return
    user = job.retrieval.user_id_field
    by_user = f"by: {user}" if user else "by the user's column, and name that in retrieval.user_id_field"
    raise RecError(
        f"a holdout by {', '.join(holdout.by)} can split one user's rows, so the model would learn the "
        "held-out items from the histories of that user's later rows",
        where="data.holdout",
        remedy=f"Hold out the latest rows (by: TIME, since: ...), or whole users ({by_user}).",
    )


def _is_sound(job: "Job", holdout: Holdout, source: ReaderConfig) -> bool:
    """A cut in time is, since a history holds only earlier events. So is holding out whole users."""
    assert job.retrieval is not None
    if (item := job.retrieval.item_id_field) in holdout.by:
        return False
    if holdout.by == [job.retrieval.user_id_field] or not (holdout.fraction or holdout.test_fraction):
        return True
    histories = item_histories(job) if job.data.fg_mode in ("dag", "normal") else {}
    return bool(histories) and _holds_whole_users(source, holdout, item, histories)


def _holds_whole_users(source: ReaderConfig, holdout: Holdout, item: str, histories: dict[str, str]) -> bool:
    """Whether each held-out row's previous event is held out with it. A user's first may have no row."""
    own: list[Int64s] = []
    previous: list[Int64s] = []
    for rows in read_batches(source, [*holdout.by, item, *histories]):
        with in_column(name_of(source), item):
            keys = [id_keys(rows[name]) for name in holdout.by]
            own.append(_hashed(keys, id_keys(rows[item])))
        for name, delimiter in histories.items():
            with in_column(name_of(source), name):
                cells = Column.read(rows[name]).cells(delimiter)
            later = np.flatnonzero(cells.lengths > 1)
            newest = as_text(cells.values, "rec").to_arrow().take(cells.offsets[later])
            previous.append(_hashed([key.take(later) for key in keys], newest))
    return not own or bool(np.isin(np.concatenate(previous), np.concatenate(own)).all())


def _hashed(keys: list[pa.Array], items: pa.Array) -> Int64s:
    joined = pc.binary_join_element_wise(*keys, items, pa.scalar(b"\0", items.type))
    return Text.from_arrow(joined).map(farm_into_buckets, 2**63 - 1)
