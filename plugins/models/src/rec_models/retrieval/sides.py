"""Which features go to which tower of a retrieval model, and what its job must agree on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rec import Layout, RecError, SequentialModel
from rec.task import Side, Sides, Wiring, build_features

if TYPE_CHECKING:
    from rec_models.retrieval.parsers import TowerParser


def history_of(job: Any) -> list[str]:
    """The sequences that a retrieval model reads by name."""
    return list(getattr(job.model, "history", None) or ())


def sides_of(job: Any) -> dict[str, Side]:
    """Each feature's tower: that of the group which lists it, or else that of the columns which it reads."""
    features = build_features(job.features)
    sides, of_users = (
        Sides(features, job.data.fg_mode),
        {job.retrieval.user_id_field, job.retrieval.seen_field},
    )
    side_of: dict[str, Side] = {}
    for name in (feature.config.name for feature in features if not feature.config.stub_type):
        # A bare column counts as the item's, but these two cannot be.
        is_users = of_users.issuperset(sides.columns([name], "item"))
        side_of[name] = "user" if is_users else sides.of(name)
    listed = [
        *job.feature_groups.items(),
        *((each.group, each.history) for each in job.model.sequences),
        ("user", [*history_of(job), *job.model.component.reads(job.model)]),
    ]
    claimed: dict[str, Side] = {}
    item_groups = job.model.component.item_groups
    for group, names in listed:
        for name in side_of.keys() & names:
            side: Side = "item" if group in item_groups else "user"
            if side_of[name] == "cross" or claimed.setdefault(name, side) != side:
                raise RecError(
                    f"{name!r} depends on both the user and the item, and each tower sees only one of them",
                    where="feature_groups",
                    remedy="Give it one tower and inputs of one side. Crosses belong in a ranking model.",
                )
    side_of |= claimed
    for index, each in enumerate(job.model.sequences):
        side = "item" if each.group in item_groups else "user"
        for name in (name for name in each.query if side_of.get(name, side) != side):
            raise RecError(
                f"{name!r} is not a feature of the {side}, whose tower sees nothing else",
                where=f"model.sequences.{index}.query",
                remedy=f"Query by the {side}'s features, or choose an encoder that takes no query.",
            )
    return side_of


def check_towers(job: Any, parser: "TowerParser", layout: Layout) -> None:
    item_id, is_raw = job.retrieval.item_id_field, job.data.fg_mode in ("dag", "normal")
    if item_id in parser.users.columns:
        raise RecError(
            f"the user's tower reads {item_id!r}, which is what it must predict",
            where="features",
            remedy="Take that feature out of the user's groups.",
        )
    if job.data.batch_size == 1 and job.retrieval.softmax == "in_batch" and not job.retrieval.sampler:
        remedy = "Raise it, or set retrieval.sampler."
        raise RecError("a batch of one row holds no negative", where="data.batch_size", remedy=remedy)
    if job.retrieval.negative_sample_mask_prob and not any(x.config.use_mask for x in parser.items.features):
        remedy = "Set use_mask: true on the item's features to mask."
        raise RecError("no feature is masked", where="retrieval.negative_sample_mask_prob", remedy=remedy)
    if not issubclass(job.model.component, SequentialModel):
        return
    if job.retrieval.several_items:
        what = f"{job.model.type} learns the one item that follows a history"
        raise RecError(what, where="retrieval.several_items", remedy="Remove it, or choose hstu_match.")
    history, items = history_of(job), layout.groups["item"]
    tables = {spec.name: table.name for table in layout.tables for spec in table.features}

    def forms(names: list[str]) -> list[tuple[str | None, int]]:
        return [(tables.get(name), layout.dim(name)) for name in names]

    if forms(history) != forms(items):
        raise RecError(
            f"the history has {', '.join(history)}, which does not match the item's {', '.join(items)}",
            where="model.history",
            remedy="List a sequence for each of the item's features, in order and with its embedding_name.",
        )
    first = layout.specs[history[0]]
    is_id = not is_raw or item_id in parser.sides.columns(items[:1], "item")
    if not (first.embedding and first.value_dim == 1 and is_id):
        raise RecError(
            f"{history[0]!r} and {items[0]!r} must hold one {item_id} for each item",
            where="model.history",
            remedy="Put the item's id first, here and among the item's features.",
        )


def seen_delimiters(job: Any) -> dict[str, str]:
    """The delimiter of each feature that reads `seen_field`. If any is a sequence, only those count."""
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


def check_seen_delimiter(job: Any) -> None:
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


def item_histories(job: Any, side_of: Mapping[str, Side]) -> dict[str, str]:
    """The columns that the user's tower looks up in the table of item ids, each with its delimiter."""
    features = build_features(job.features)
    sources = Wiring(features, job.data.fg_mode).sources
    tables = {each.config.name: each.spec.embedding.table for each in features if each.spec.embedding}
    of_items = {
        tables[each.config.name]
        for each in features
        if each.config.name in tables and [x.column for x in each.inputs] == [job.retrieval.item_id_field]
    }
    names = [name for name, table in tables.items() if table in of_items and side_of.get(name) == "user"]
    read = [sources[name][0] for name in [*history_of(job)[:1], *names] if name in sources]
    return {each.name: each.delimiter or each.separator or ";" for each in read if each.kind == "column"}
