"""The options of `blend`, and the jobs that train its models."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from rec import Component, ComponentConfig, Job, Model, RecError
from rec.task import validate
from rec_models.retrieval.sides import seen_delimiters
from rec_models.tree.config import searches_tree

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_OF_SOME_TASKS = {"features", "feature_groups", "loss", "train"}
_OF_GRADIENTS: dict[str, dict[str, Any]] = {
    "data": {"shuffle": None, "drop_remainder": False, "sample_mask_prob": 0.0},
    "retrieval": {
        "sampler": None,
        "softmax": "in_batch",
        "log_q": True,
        "mask_own_item": True,
        "own_item_features": "catalogue",
        "weight_field": None,
        "negative_sample_mask_prob": 0.0,
    },
}
"""The keys of shared blocks that matter only to a task which takes `train`, with their defaults."""


class Blend(Model):
    """Merges the recommendations of several retrieval models by their ranks (reciprocal rank fusion)."""

    task = "blend"
    kinds = ("ranking",)

    class Config(ComponentConfig):
        """The models, and how their lists are fused."""

        models: list[Annotated[Any, Component("rec.models")]] = Field(min_length=2)
        """The retrieval models to blend. Each uses those of the job's other keys that apply to it."""
        weights: list[_Weight] | None = None
        """The weight of each model. By default, they are chosen on `data.eval`, and some may be 0."""
        rank_offset: _Weight | None = None
        """Each model adds `weight / (rank_offset + rank)` to an item's score. By default, the offset is
        chosen on `data.eval`, or is 5 without it."""
        candidates: PositiveInt = 100
        """How many items each model proposes. If a request asks for more, each proposes that many."""

        @property
        def names(self) -> list[str]:
            """Each model's type, with a number from the second of a type on."""
            names, counts = [], Counter[str]()
            for model in self.models:
                counts[model.type] += 1
                names.append(f"{model.type}-{counts[model.type]}" if counts[model.type] > 1 else model.type)
            return names

        @model_validator(mode="after")
        def _check_together(self) -> Self:
            for model in self.models:
                if "ranking" not in model.component.kinds:
                    raise RecError(f"{model.type} is not a retrieval model", where="models")
            if self.weights is not None and len(self.weights) != len(self.models):
                what = f"there are {len(self.weights)} weights for {len(self.models)} models"
                raise RecError(what, where="weights", remedy="Give one for each, or none.")
            if self.weights and not any(self.weights):
                raise RecError("every weight is 0", where="weights", remedy="Raise one, or give none.")
            return self

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        return {
            f"models.{position}.{key}": values
            for position, model in enumerate(config.models)
            for key, values in model.component.search_space(model).items()
        }


def seen_delimiter_of(job: Any) -> str:
    """What separates the items of `seen_field`, for all the models. A feature that reads it decides."""
    of_features = [] if job.retrieval.has_own_delimiter else seen_delimiters(job).values()
    return str(next(iter(of_features), job.retrieval.item_id_delim))


def part_jobs(job: Job) -> dict[str, Job]:
    """The job of each model, by its name. None reads `data.test`, and caps are left to the fused lists."""
    takes = [{*job.registry.load("rec.tasks", model.component.task).takes} for model in job.model.models]
    # A key that no model takes goes to them all, so that it is refused.
    untaken, jobs = _OF_SOME_TASKS.difference(*takes), {}
    for position, name in enumerate(job.model.names):
        try:
            jobs[name] = _part_job(job, name, job.model.models[position], takes[position] | untaken)
        except RecError as error:
            raise RecError(f"for {name}, {error}", where=f"model.models.{position}") from None
    return jobs


def _part_job(job: Job, name: str, model: Any, keys: set[str]) -> Job:
    checkpoint = job.train.checkpoint
    if checkpoint.uri:
        folder, mark, query = checkpoint.uri.partition("?")
        checkpoint = checkpoint.model_copy(update={"uri": f"{folder.rstrip('/')}/parts/{name}{mark}{query}"})
    options: dict[str, Any] = {key: getattr(job, key) for key in ("plugins", "seed", "metrics")} | {
        **job.blocks,
        "model_dir": Path(job.model_dir, "parts", name),
        "model": model,
        "data": job.data.model_copy(update={"test": None}),
        "retrieval": job.blocks["retrieval"].model_copy(update={"cap": None}),
        "train": {"report": False, "tensorboard": job.train.tensorboard},
    }
    options |= {key: getattr(job, key) for key in keys & _OF_SOME_TASKS if getattr(job, key)}
    if "train" in keys:
        options["train"] = job.train.model_copy(update={"report": False, "checkpoint": checkpoint})
    else:
        options |= {block: options[block].model_copy(update=own) for block, own in _OF_GRADIENTS.items()}
    if not searches_tree(model):
        options.pop("tree", None)
    if "features" not in keys:
        options["retrieval"] = options["retrieval"].model_copy(
            update={"item_id_delim": seen_delimiter_of(job)}
        )
    part: Job = validate(Job, options, job.registry)
    return part
