"""From a job to the objects that run it."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import nn

from rec.data.towers import TowerParser
from rec.errors import RecError
from rec.features.spec import FeatureSpec
from rec.io.reader import refuse_shuffling
from rec.job.catalogue import with_catalogue
from rec.job.encoded import require_encoded_alike
from rec.job.fitting import with_fitted
from rec.job.histories import require_sound_holdout
from rec.job.parsing import feature_parser, tower_parser
from rec.job.sampling import sampling_parser
from rec.job.schema import Job, ModelJob
from rec.job.tasks import label_ranges, metric_weight_fields, metrics_of, tasks_of
from rec.job.towers import history_of, sides_of
from rec.loading.loader import Loader
from rec.model.base import BaseModel, MultiTaskRank
from rec.model.layout import Layout
from rec.model.network import Network
from rec.model.towers import MatchNetwork
from rec.parsing.batch import Batch
from rec.parsing.blank import blank_batch
from rec.parsing.parser import DataParser
from rec.runtime.world import World

Mode = Literal["train", "eval", "predict"]
Rows = Literal["train", "eval", "test"]


def create_parser(
    job: ModelJob, mode: Mode, input_tile: int | None = None, *, weight_fields: Sequence[str] = ()
) -> DataParser:
    labelled = mode != "predict"
    return (tower_parser if job.retrieval else feature_parser)(
        job,
        input_tile=input_tile,
        label_fields=job.data.label_fields if labelled else (),
        label_ranges=label_ranges(job) if labelled else {},
        label_values=job.data.label_values,
        sample_weight_fields=job.data.sample_weight_fields if mode == "train" else weight_fields,
        training=mode == "train",
    )


def create_dataloader(job: Job, mode: Rows = "train", *, world: World | None = None) -> Loader:
    """The job's training or evaluation rows. Iterating gives one epoch of `Batch`es."""
    data, training, world = job.data, mode == "train", world or World()
    if mode not in get_args(Rows):
        raise RecError(f"there is no mode {mode!r}", remedy="Use 'train', 'eval' or 'test'.")
    if (source := getattr(data, mode)) is None:
        remedy = "Set it to a source."
        raise RecError("the job has no rows to evaluate on", where=f"data.{mode}", remedy=remedy)
    measured = [column for task in tasks_of(job) for column in metrics_of(job, task).columns]
    grouped = [task.loss.grouping_key for task in tasks_of(job) if task.loss.grouping_key]
    require_sound_holdout(job)
    job = with_fitted(with_catalogue(job), world)
    weight_fields = () if training else metric_weight_fields(job, source, world)
    parser = create_parser(job, "train" if training else "eval", weight_fields=weight_fields)
    if job.retrieval and isinstance(parser, TowerParser):
        retrieval = job.retrieval
        parser = sampling_parser(job, parser) if training else parser.users
        seen = [retrieval.seen_field] if retrieval.exclude_seen and retrieval.seen_field else []
        measured += [retrieval.item_id_field, *seen]
    loader = Loader(
        source,
        parser,
        batch_size=data.batch_size if training else data.eval_batch_size or data.batch_size,
        shuffle=training and shuffles(job),
        shuffle_buffer_size=data.shuffle_buffer_size,
        drop_remainder=training and data.drop_remainder,
        wait_seconds=data.batch_wait_seconds,
        num_workers=data.num_workers,
        seed=job.seed,
        keep=grouped if training else measured,
        sample_mask_prob=data.sample_mask_prob if training else 0,
        world=world,
        pin_memory=True,
    )
    world.from_leader(lambda: require_encoded_alike(job, loader.reader))
    return loader


def shuffles(job: Job) -> bool:
    """Whether the training rows are shuffled."""
    if job.data.shuffle is not None:
        return job.data.shuffle
    return not (job.data.train.is_ordered or any(task.loss.grouping_key for task in tasks_of(job)))


def check_shuffling(job: Job) -> None:
    """Refuse `shuffle: true` where the source or a loss needs the rows in order."""
    if not job.data.shuffle:
        return
    refuse_shuffling(job.data.train, "data.shuffle")
    for task in tasks_of(job):
        if key := task.loss.grouping_key:
            raise RecError(
                f"the loss compares the rows of one {key!r} within a batch, and shuffling would part them",
                where="data.shuffle",
                remedy=f"Remove `shuffle: true`, and keep the rows of each {key!r} together in the source.",
            )


def create_blank(job: ModelJob) -> Batch:
    parser = create_parser(job, "predict")
    return parser.blank if isinstance(parser, TowerParser) else blank_batch(parser)


def create_layout(job: ModelJob, specs: Sequence[FeatureSpec]) -> Layout:
    outputs = max(task.loss.outputs for task in tasks_of(job))
    groups = job.model.component.groups(job.model)
    return Layout(
        specs, groups, job.feature_groups, outputs, job.model.sequences, sides_of(job), history_of(job)
    )


def create_network(job: ModelJob, layout: Layout, lookups: nn.Module, device: torch.device) -> Network:
    return (MatchNetwork if job.retrieval else Network)(
        lookups, create_model(job, layout), layout, tasks_of(job), device
    )


def create_model(job: ModelJob, layout: Layout) -> BaseModel:
    model_class = job.model.component
    outputs = {task.name: task.loss.outputs for task in tasks_of(job)}
    sizes = [] if job.retrieval else [outputs if issubclass(model_class, MultiTaskRank) else outputs[""]]
    try:
        model: BaseModel = model_class(job.model, layout, *sizes)
    except RecError as error:
        raise error.within("model") from None
    return model
