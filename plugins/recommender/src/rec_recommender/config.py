"""The block `log`, and the options of the model `recommender`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, WithJsonSchema, model_validator

from rec import Component, ComponentConfig, Job, JobBlock, Model, Plugins, RecError
from rec_models.retrieval.filters import ItemFilter
from rec_tools.logs import Duration, LogConfig

HISTORY = "history"
"""The feature of a user's earlier items, in the jobs that a recommender writes for its parts."""

_DEFAULTS: dict[str, dict[str, Any]] = {
    "ease": {"l2": 200, "max_items": 4000},
    "lightgbm": {
        "patience": None,
        "min_data_in_leaf": 100,
        "feature_fraction": 0.6,
        "lambda_l2": 10,
        "cat_smooth": 50,
    },
    "din": {"sequences": [{"history": [HISTORY], "query": ["item"]}]},
}
"""The options that suit a model better as a part of a recommender than its own defaults do."""


class LogBlock(LogConfig, JobBlock):
    """For the model `recommender`: the events, and the tables of users and items that are joined to them."""

    def check_job(self, job: Job) -> None:
        if job.model.component.task != Recommender.task:
            remedy = "Choose the model recommender, or make training rows with rec split-log."
            raise RecError(f"{job.model.type} does not read a log", where="log", remedy=remedy)


def _with_defaults(given: Any, info: ValidationInfo) -> Any:
    options = {"type": given} if isinstance(given, str) else given
    if not isinstance(options, Mapping) or not isinstance(name := options.get("type"), str):
        return given
    plugins: Plugins = (info.context or {}).get("plugins") or Plugins()
    config = getattr(plugins.load("rec.models", name), "Config", ComponentConfig)
    history = {HISTORY: [HISTORY]} if HISTORY in config.model_fields else {}
    return {**_DEFAULTS.get(name, {}), **history, **options}


# A model's own schema would have an editor ask for the options that `_with_defaults` fills in.
_NAMED = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object", "required": ["type"]}]})
_Part = Annotated[Any, Component("rec.models"), BeforeValidator(_with_defaults), _NAMED]


class Repeat(Model):
    """A candidate source for `recommender`, which proposes items that the user has had before.

    Frequent and recent items come first.
    """

    task = "recommender"
    kinds = ("ranking",)

    class Config(ComponentConfig):
        """How old events fade."""

        half_life: Duration | None = None
        """The age at which an event counts half. By default, three times the recommender's `period`."""


class Recommender(Model):
    """Recommends items from an event log: sources propose candidates, and a ranker orders them."""

    task = "recommender"
    kinds = ("ranking",)

    class Config(ItemFilter, ComponentConfig):
        """The two stages, and the periods that they learn from."""

        sources: list[_Part] = Field(["repeat", "popular", "item_knn", "ease"], min_length=1)
        """The models that propose candidates: `repeat`, or any retrieval model with its options."""
        ranker: Annotated[_Part | None, BeforeValidator(lambda x: None if x == "none" else x)] = "lightgbm"
        """The ranking model that orders the candidates. With `none`, the sources' lists are merged by
        rank."""
        period: Duration | None = None
        """The length of a period, such as `28d`. The log's last period is used for testing, and the one
        before it trains the ranker. By default, the length is chosen to suit the log."""
        exclude_seen: bool | None = None
        """Leave out the items that a user has had. By default, they are left out if items hardly ever
        repeat."""
        candidates: PositiveInt = 100
        """How many items each source proposes for a user."""
        max_users: PositiveInt = 10_000
        """The most users that the ranker is trained on, and also the most that are evaluated."""
        text_fields: list[str] | None = None
        """The columns of `log.items` whose words describe an item. By default, those that hold free text."""
        attribute_fields: list[str] | None = None
        """The columns of `log.items` that hold attributes, such as a brand or categories. By default, the
        text columns whose values repeat."""
        jobs: dict[str, dict[str, Any]] = {}
        """Overrides for a source or ranker that is trained as a job of its own, by the model's name. An
        example is `{sasrec: {train: {num_epochs: 5}}}`."""

        @model_validator(mode="after")
        def _check_parts(self) -> Self:
            names = [source.type for source in self.sources]
            for index, source in enumerate(self.sources):
                where = f"sources.{index}"
                if "ranking" not in source.component.kinds or source.component is Recommender:
                    remedy = "Choose one such as repeat, popular, item_knn, ease or sasrec."
                    raise RecError(f"{source.type} is not a retrieval model", where=where, remedy=remedy)
                if source.type in names[:index]:
                    raise RecError(f"{source.type} is listed twice", where=where, remedy="Keep one.")
                if getattr(source, "time_field", None):
                    raise RecError(
                        "a source takes its times from log.time", where=where, remedy="Remove time_field."
                    )
            if self.ranker and "probability" not in self.ranker.component.kinds:
                remedy = "Choose one such as lightgbm or deepfm, or none."
                raise RecError(f"{self.ranker.type} is not a ranking model", where="ranker", remedy=remedy)
            return self

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        """The parts' own spaces. A job must name a part before it can set the part's options."""
        space: dict[str, Any] = {}
        if "sources" not in config.model_fields_set:
            space["sources"] = [[source.type for source in config.sources]]
        if config.ranker and "ranker" not in config.model_fields_set:
            space["ranker"] = [config.ranker.type]
        parts = {f"sources.{part.type}": part for part in config.sources} | {"ranker": config.ranker}
        for name, part in parts.items():
            own = part.component.search_space(part) if part else {}
            # The recommender chooses half-lives itself.
            space |= {f"{name}.{key}": values for key, values in own.items() if key != "half_life"}
        return space
