"""What each endpoint computes. It runs on the scoring thread, from a body to a body."""

from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

import rec
from rec.task import ItemIndex
from rec_serve import arrow_body
from rec_serve.limits import Limits
from rec_serve.metrics import Metrics
from rec_serve.request import Rows, as_object, as_records, as_table, gather, read_object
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
        # A model that also recommends keeps statistics of its users alone.
        if not model.item_id_field:
            self._metrics.drift.note(version, rows, scores, items)
        return scores

    def recommend(self, version: Version, body: bytes, is_arrow: bool) -> pa.Table:
        model, inputs = version.model, version.recommend_inputs
        users, k, options = self._list_request(
            body, is_arrow, ("user", "rows"), model.user_id_field, version.recommend_options
        )
        if "events" in options:
            options["events"] = self._events(options["events"], users, model)
        exclude_seen = options.get("exclude_seen")
        if not (model.excludes_seen if exclude_seen is None else exclude_seen):
            # The column of seen items may then be unneeded, but neither is it a wrong name for another.
            query = model.recommending(k, **({"exclude_seen": False} if model.excludes_seen else {}))
            named = set(query.columns).union(query.parser.columns, *users)
            inputs = {name: column for name, column in inputs.items() if name in named}
        rows = gather(users, {}, inputs)
        columns = rows.columns if rows.count else {name: pa.nulls(0) for name in inputs}
        # The model counts the users by a column, even if it reads none.
        columns = columns or {"": pa.nulls(rows.count)}
        found = model.recommend(columns, k, **options)
        self._metrics.count_rows(rows.count, rows.absent)
        # An option such as a filter changes which item is best, and so its score.
        self._metrics.drift.note(version, rows, None if options else found)
        # The user's id, which may follow `row`, is what the caller sent.
        return found.remove_column(1) if model.user_id_field in columns else found

    def similar(self, version: Version, body: bytes, is_arrow: bool) -> pa.Table:
        model, name = version.model, version.model.item_id_field or ""
        if not version.similar_options:
            model.similar([])  # A model that has no neighbours says so.
        items, k, options = self._list_request(
            body, is_arrow, ("item", "items"), name, version.similar_options
        )
        if not all(name in item for item in items):
            raise rec.RecError(f"an item has no {name!r}", remedy="Give each item's id.")
        ids = as_table([{name: item[name]} for item in items], "items")[name] if items else pa.nulls(0)
        found = model.similar(ids, k, **options)
        if (
            len(ids) == 1
            and not len(found)
            and ItemIndex(ids, model.job.data.conventions).find(model.item_ids).max() < 0
        ):
            raise rec.RecError(f"the model does not know the item {str(ids[0].as_py())[:80]!r}")
        self._metrics.count_rows(len(ids), ())
        return found

    def _list_request(
        self,
        body: bytes,
        is_arrow: bool,
        keys: tuple[str, str],
        id_column: str | None,
        known: Mapping[str, Any],
    ) -> tuple[list[dict[str, Any]], int, dict[str, Any]]:
        """Its records, k and options. `keys` are that of one record, and that of a list of them."""
        if is_arrow:
            raise rec.RecError("this endpoint reads only JSON")
        request, (one, many) = read_object(body), keys
        given = (
            request.keys() - {"k", *known} - {key for key in request.keys() - keys if request[key] is None}
        )
        _require_keys(given, [many], [one], also=f", with {', '.join(['k', *known])}")
        k, options = (
            request.get("k", 10),
            {name: request[name] for name in known if request.get(name) is not None},
        )
        if type(k) is not int or k < 1:
            raise rec.RecError("k must be a whole number above 0")
        for name, value in options.items():
            if known[name] in (bool, bool | None) and not isinstance(value, bool):
                raise rec.RecError(f"{name} must be true or false")
        if isinstance(request.get(one), list):
            raise rec.RecError(f"{one} must be one id or one JSON object", remedy=f"Give several as {many}.")
        records = request[many] if many in request else [request[one]]
        records = as_records(records, many if many in request else one, self._limits, id_column)
        self._limits.check_rows(min(k, 2**63) * len(records), "results")
        return records, k, options

    def _events(self, given: Any, users: list[dict[str, Any]], model: rec.ExportedModel) -> pa.Table | None:
        """A bare id is an event with that item. Where there is one user, an event need not name them."""
        events, name = as_records(given, "events", self._limits, model.item_id_field), model.user_id_field
        if name and len(users) == 1:
            events = [{name: users[0].get(name)} | event for event in events]
        return as_table(events, "events") if events else None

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
