"""The `tree` block of a job."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from rec import Job, JobBlock, RecError, Source


def searches_tree(model: Any) -> bool:
    """Whether the model of these options takes a `tree` block."""
    return bool(model.component.task == "tree_retrieval")


class SearchConfig(JobBlock):
    """How the tree is searched."""

    beam: PositiveInt = 200
    """How many nodes of each level the search keeps. A wider beam is slower, and misses fewer items."""

    @classmethod
    def exported(cls) -> type[JobBlock]:
        return SearchConfig


class TreeConfig(SearchConfig):
    """For the model `tdm`: how its tree is built, learned and searched."""

    branching: int = Field(8, ge=2)
    """The most children that a node has."""
    sort_by: list[str] = []
    """Columns of the items, such as a category. Items with equal values become neighbours in the initial
    tree."""
    cluster_after: list[NonNegativeInt] = [1]
    """The epochs after which the tree is rebuilt by clustering the items' vectors. Use 0 if the vectors are
    pretrained. A warm start always begins by clustering."""
    edges: Source | None = None
    """A tree of your own: a table whose first two columns are the ids of a parent and its child.
    `retrieval.items` then lists the inner nodes too, and the tree never changes."""
    negatives: PositiveInt | list[NonNegativeInt] = 6
    """How many negative nodes each training row gets at each level. Give one number for all levels, or one
    for each level from the root's children down to the items."""
    level_share: float = Field(1.0, gt=0, le=1)
    """The share of the tree's inner levels that each batch trains on. The level of the items is always
    included."""
    level_chances: Literal["uniform", "arithmetic", "reciprocal"] = "uniform"
    """How the levels of `level_share` are drawn: evenly (`uniform`), in proportion to their depth
    (`arithmetic`), or by one over their distance to the items (`reciprocal`)."""

    def check_job(self, job: Job) -> None:
        if not any(map(searches_tree, getattr(job.model, "models", [job.model]))):  # A blend has several.
            remedy = "Remove this block, or choose the model tdm."
            raise RecError(f"{job.model.type} searches no tree", where="tree", remedy=remedy)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for option, has_effect, needs in [
            ("branching", not self.edges, "with edges"),
            ("sort_by", not self.edges, "with edges"),
            ("cluster_after", not self.edges, "with edges"),
            ("level_chances", self.level_share < 1, "unless level_share is below 1"),
        ]:
            if not has_effect and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option} has no effect {needs}")
        return self
