"""The `retrieval` block of a job."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from rec import Component, Job, JobBlock, RecError, Source
from rec_models.retrieval.filters import ItemFilter


class RetrievalColumns(ItemFilter, JobBlock):
    """Which columns name users and items, wherever the rows come from, and which items are recommended."""

    item_id_field: str
    """The column that holds the item's id, both in the rows and in `items`. In evaluation, a cell may list
    several items."""
    user_id_field: str | None = None
    """The column that holds the user's id. `rec recommend` copies it to its output, and samplers use it to
    look up a user's edges."""
    seen_field: str | None = None
    """A column that lists the items which a row's user has already had."""
    item_id_delim: str = Field(";", min_length=1, max_length=1)
    """The separator between the items in a text cell. If a feature reads `seen_field`, that column is split
    as the feature splits it."""
    several_items: bool = False
    """Set this if each row lists several items. Each is then a positive in training, and `predict` gives a
    list of scores."""
    exclude_seen: bool = False
    """Leave the items of `seen_field` out of evaluation, and by default out of `rec recommend`."""

    @property
    def has_own_delimiter(self) -> bool:
        """Saved jobs spell out every default, so only another character counts as a choice."""
        return self.item_id_delim != ";"

    @classmethod
    def exported(cls) -> type[JobBlock]:
        return RetrievalColumns

    @model_validator(mode="after")
    def _check_seen(self) -> Self:
        if self.exclude_seen and not self.seen_field:
            raise ValueError("exclude_seen needs a seen_field, such as the column of histories")
        return self


class RetrievalConfig(RetrievalColumns):
    """For a retrieval model: its columns, its catalogue and its negatives."""

    items: Source | None = None
    """The catalogue: a table with a row for each item, which holds its id and the columns of its features. By
    default, it is the items of `data.train`, together with those of the earlier run after a warm start."""
    weight_field: str | None = None
    """The column of `items` that holds the weights by which samplers draw. By default, an item's weight is
    its count in `data.train`."""
    attr_fields: Annotated[list[str], Field(min_length=1)] | None = None
    """Set this if `items` has the columns `id`, `weight` and `attrs`. It names the values that are packed
    into `attrs`, in order."""
    attr_delimiter: str = Field(":", min_length=1)
    """What separates the values in `attrs`."""
    sampler: Annotated[Any, Component("rec.samplers")] | None = None
    """Draws negatives from the catalogue for each training batch."""
    softmax: Literal["in_batch", "sampled", "full"] | None = None
    """Which items serve as negatives. `in_batch` uses the batch's other items and the sampler's, `sampled`
    only the sampler's, and `full` the whole catalogue. By default, `sampled` if there is a sampler, and
    otherwise `in_batch`."""
    log_q: bool = True
    """Apply the log-Q correction, which adjusts each negative's logit for how often it is drawn. The loss
    then estimates the softmax over the whole catalogue."""
    mask_own_item: bool = True
    """Ignore a negative in a row's loss if it is the same item as the row's positive."""
    own_item_features: Literal["catalogue", "row"] = "catalogue"
    """Whether training takes the features of a row's positive item from the catalogue or from the row. With
    `row`, a feature that changes over time can reveal which item is the positive."""
    negative_sample_mask_prob: float = Field(0.0, ge=0, le=1)
    """The share of negatives in which the features with `use_mask` are replaced by their default value."""
    positive_histories: bool = False
    """Set this if histories hold only positive events. A sequential model then learns from each of their
    steps, even if some rows have the label 0."""
    eval_negatives: PositiveInt | None = None
    """Evaluate against one fixed sample of this many items instead of the whole catalogue. The metrics are
    then named `sampled_*`."""

    def check_job(self, job: Job) -> None:
        if "ranking" not in job.model.component.kinds:
            remedy = "Remove this block, or choose a model such as dssm or sasrec."
            raise RecError(f"{job.model.type} is not a retrieval model", where="retrieval", remedy=remedy)

    @field_validator("softmax")
    @classmethod
    def _by_sampler(cls, softmax: str | None, info: ValidationInfo) -> str:
        return softmax or ("sampled" if info.data.get("sampler") else "in_batch")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.softmax == "sampled" and not self.sampler:
            raise ValueError("softmax: sampled needs a sampler, such as {type: negative, num_sample: 1024}")
        for option, has_effect, needs in [
            ("sampler", self.softmax != "full", "with softmax: full"),
            ("log_q", self.softmax != "full", "with softmax: full"),
            ("mask_own_item", self.softmax != "full", "with softmax: full"),
            ("weight_field", self.items and self.sampler, "without items and a sampler"),
            ("weight_field", not self.attr_fields, "with attr_fields"),
            ("attr_fields", self.items, "without items"),
            ("attr_delimiter", self.attr_fields, "without attr_fields"),
            ("negative_sample_mask_prob", self.sampler or self.softmax == "full", "without a sampler"),
        ]:
            if not has_effect and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option} has no effect {needs}")
        if self.log_q and getattr(self.sampler, "avoid_batch_items", False):
            raise ValueError("log_q cannot correct the draws of avoid_batch_items, so turn one of them off")
        if self.several_items and self.softmax == "in_batch":
            raise ValueError("in_batch would make a row's several_items compete, so set a sampler")
        if self.eval_negatives and self.is_filtered:
            raise ValueError("a sample of eval_negatives cannot measure a filter, so remove one of them")
        if self.sampler and self.sampler.needs_user and not self.user_id_field:
            raise ValueError(f"the sampler {self.sampler.type} needs a user_id_field")
        return self
