"""What each endpoint computes. It runs on the scoring thread, from a body to a body."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

import rec
from rec_serve import arrow_body
from rec_serve.limits import Limits
from rec_serve.metrics import Metrics
from rec_serve.request import Rows, as_object, as_records, gather, read_object
from rec_serve.version import Version


class Answers:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits, self._metrics = limits, metrics

    def predict(self, version: Version, body: bytes, is_arrow: bool) -> pa.Table:
        given, user = self._arrow_rows(body) if is_arrow else self._json_rows(body, version.items)
        model, items = version.model, None if user is None else version.items
        rows = gather(given, user or {}, model.inputs if items is None else version.inputs_beside_items)
        if not rows.count and model.schema.names:  # A model that scores no rows says so in `predict`.
            return model.schema.empty_table()
        self._limits.check_expansion(
            rows.count * sum(map(pa.Array.get_total_buffer_size, rows.user.values()))
        )
        if items is not None:
            _require_only_ids(rows, items)
        # The model counts the rows by a column of theirs, even if it reads only the user's.
        columns = rows.columns or {"": pa.nulls(rows.count)}
        scores = model.predict(columns, user={name: one[0] for name, one in rows.user.items()}, items=items)
        self._metrics.count_rows(rows.count, rows.absent)
        return scores

    def recommend(self, version: Version, body: bytes, is_arrow: bool) -> pa.Table:
        model, inputs = version.model, version.model.recommend_inputs
        if is_arrow:
            raise rec.RecError("this endpoint reads only JSON")
        request = read_object(body)
        _require_keys(request.keys() - {"k", "exclude_seen"}, ["rows"], ["user"], also=", k and exclude_seen")
        k, exclude_seen = request.get("k", 10), request.get("exclude_seen")
        if type(k) is not int or k < 1:
            raise rec.RecError("k must be a whole number above 0")
        if not isinstance(exclude_seen, bool | None):
            raise rec.RecError("exclude_seen must be true or false")
        users = request["rows"] if "rows" in request else [as_object(request["user"], "user")]
        users = as_records(users, "rows", self._limits)
        self._limits.check_rows(min(k, 2**63) * len(users), "results")
        if not (model.excludes_seen if exclude_seen is None else exclude_seen):
            # The column of seen items may then be unneeded, but neither is it a wrong name for another.
            query = model.recommending(k, **({"exclude_seen": False} if model.excludes_seen else {}))
            named = set(query.columns).union(query.parser.columns, *users)
            inputs = {name: column for name, column in inputs.items() if name in named}
        rows = gather(users, {}, inputs)
        columns = rows.columns if rows.count else {name: pa.nulls(0) for name in inputs}
        # The model counts the users by a column, even if it reads none.
        columns = columns or {"": pa.nulls(rows.count)}
        found = model.recommend(columns, k, exclude_seen=exclude_seen)
        self._metrics.count_rows(rows.count, rows.absent)
        # The user's id, which may follow `row`, is what the caller sent.
        return found.select([0, *range(found.num_columns)[-3:]])

    def _json_rows(self, body: bytes, items: rec.EncodedItems | None) -> tuple[Any, dict[str, Any] | None]:
        request = read_object(body)
        _require_keys(request, ["rows"], ["user", "items"], ["items"])
        if "rows" in request:
            return as_records(request["rows"], "rows", self._limits), None
        records = as_records(request["items"], "items", self._limits, items.id_column if items else None)
        return records, as_object(request.get("user", {}), "user")

    def _arrow_rows(self, body: bytes) -> tuple[Any, dict[str, Any] | None]:
        table = arrow_body.read_table(body, self._limits)
        user = (table.schema.metadata or {}).get(b"user")
        return table, None if user is None else read_object(user, "the schema's `user`")


def as_json(table: pa.Table) -> bytes:
    return to_json(
        dict(zip(table.schema.names, map(_values, table.columns), strict=True)), inf_nan_mode="null"
    )


def _values(column: pa.ChunkedArray) -> Any:
    return column.to_numpy().tolist() if pa.types.is_float32(column.type) else column.to_pylist()


def _require_keys(keys: Collection[str], *forms: list[str], also: str = "") -> None:
    if set(keys) not in map(set, forms):
        found = ", ".join(repr(key[:40]) for key in sorted(keys)[:5]) or "none"
        wanted = ", or ".join(" and ".join(form) for form in forms[:2])
        raise rec.RecError(f"the body's keys are {found}", remedy=f"It takes {wanted}{also}.")


def _require_only_ids(rows: Rows, items: rec.EncodedItems) -> None:
    if items.id_column in rows.absent:
        raise rec.RecError(f"the items have no {items.id_column!r}", remedy="Give each item's id.")
    for name in items.columns:
        if name in rows.unread or name in rows.user:
            remedy = "Give only each item's id, or send complete rows."
            raise rec.RecError(f"{name!r} comes from the server's table of items", remedy=remedy)
