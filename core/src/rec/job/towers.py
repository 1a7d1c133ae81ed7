"""Which features go to which tower of a retrieval model, and what its job must agree on."""

from typing import TYPE_CHECKING

from rec.errors import RecError
from rec.features.engine.sides import Side, Sides
from rec.features.graph import build_features
from rec.model.layout import Layout
from rec.model.match import MatchModel, SequentialModel

if TYPE_CHECKING:
    from rec.data.towers import TowerParser
    from rec.job.schema import Job, ModelJob


def check_kind_of_model(job: "ModelJob") -> None:
    is_match = issubclass(job.model.component, MatchModel)
    if is_match and not job.retrieval:
        remedy = "Name the column of the items: retrieval: {item_id_field: item_id}."
        raise RecError(f"{job.model.type} is a retrieval model", where="retrieval", remedy=remedy)
    if job.retrieval and not is_match:
        remedy = "Remove this block, or choose a model such as dssm or sasrec."
        raise RecError(f"{job.model.type} is not a retrieval model", where="retrieval", remedy=remedy)
    if is_match and "loss" in job.model_fields_set:
        remedy = "Remove it, and see retrieval.softmax."
        raise RecError("a retrieval model always learns by softmax", where="loss", remedy=remedy)


def history_of(job: "ModelJob") -> list[str]:
    """The sequences that a retrieval model reads by name."""
    return list(getattr(job.model, "history", None) or ()) if job.retrieval else []


def sides_of(job: "ModelJob") -> dict[str, Side]:
    """By the group that lists a feature, or else by what it reads. A ranking job has no sides."""
    if not job.retrieval:
        return {}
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
        ("user", history_of(job)),
    ]
    claimed: dict[str, Side] = {}
    for group, names in listed:
        for name in side_of.keys() & names:
            side: Side = "item" if group == "item" else "user"
            if side_of[name] == "cross" or claimed.setdefault(name, side) != side:
                raise RecError(
                    f"{name!r} depends on both the user and the item, and each tower sees only one of them",
                    where="feature_groups",
                    remedy="Give it one tower and inputs of one side. Crosses belong in a ranking model.",
                )
    side_of |= claimed
    for index, each in enumerate(job.model.sequences):
        side = "item" if each.group == "item" else "user"
        for name in (name for name in each.query if side_of.get(name, side) != side):
            raise RecError(
                f"{name!r} is not a feature of the {side}, whose tower sees nothing else",
                where=f"model.sequences.{index}.query",
                remedy=f"Query by the {side}'s features, or choose an encoder that takes no query.",
            )
    return side_of


def check_towers(job: "Job", parser: "TowerParser", layout: Layout) -> None:
    assert job.retrieval is not None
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
