"""The `retrieval` block of a job."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from rec import Component, Job, JobBlock, RecError, Source
from rec_models.retrieval.filters import ItemFilter


class RetrievalColumns(ItemFilter, JobBlock):
    """Which columns name users and items, wherever the rows come from, and which items are recommended."""

    item_id_field: str
    """The column of a row's item, and of each item's id in `items`. In evaluation a cell may list several."""
    user_id_field: str | None = None
    """The column of a row's user. `rec recommend` copies it, and samplers look up edges by it."""
    seen_field: str | None = None
    """A column that lists the items which a row's user has already had."""
    item_id_delim: str = Field(";", min_length=1, max_length=1)
    """What separates the items of one cell of text. A feature that reads `seen_field` decides for that."""
    several_items: bool = False
    """Says that a row lists several items. Each is a positive in training, and `predict` gives a list."""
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
    """A row for each item: its id, and the columns of its features. By default, the items of `data.train`,
    and those of the run that a warm start begins from."""
    weight_field: str | None = None
    """The column of `items` that samplers draw by. By default, they draw by each item's count in
    `data.train`."""
    attr_fields: Annotated[list[str], Field(min_length=1)] | None = None
    """Says that `items` has the columns `id`, `weight` and `attrs`, and names the values in `attrs`."""
    attr_delimiter: str = Field(":", min_length=1)
    """What separates the values in `attrs`."""
    sampler: Annotated[Any, Component("rec.samplers")] | None = None
    """Draws negatives from the catalogue for each training batch."""
    softmax: Literal["in_batch", "sampled", "full"] | None = None
    """The negatives: the batch's other items and the sampler's, only the sampler's, or the whole catalogue.
    By default, `sampled` if there is a sampler, else `in_batch`."""
    log_q: bool = True
    """Correct each negative's logit by how often it is drawn, so that the loss estimates the full one."""
    mask_own_item: bool = True
    """Leave out of a row's loss each negative that is the row's own item once more."""
    own_item_features: Literal["catalogue", "row"] = "catalogue"
    """Where training takes the features of a row's own item from. With `row`, a feature that changes over
    time can give away which item is the row's."""
    negative_sample_mask_prob: float = Field(0.0, ge=0, le=1)
    """The share of negatives in which the features with `use_mask` take their default."""
    positive_histories: bool = False
    """Says that histories hold only positives, so that a sequential model learns each of their steps even
    where some labels are 0."""
    eval_negatives: PositiveInt | None = None
    """Evaluate against one fixed sample of this many items, not the catalogue. Metrics become `sampled_*`."""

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
