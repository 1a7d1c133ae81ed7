"""The contract of a task: one kind of learning, from its job to the model that an export opens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from rec.checkpoint.checkpoint import Checkpoint
from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.snapshots import snapshots_of
from rec.checkpoint.sources import TEST, Sources
from rec.checkpoint.state import RunState
from rec.checkpoint.store import CheckpointStore
from rec.config.base import validate
from rec.embedding.tables import Table
from rec.errors import RecError
from rec.export.format import Export
from rec.export.load import ExportedModel
from rec.io.reader import ReaderConfig
from rec.job.feature_rows import FeatureRows
from rec.job.schema import ExportConfig, Job, ModelJob
from rec.job.training import TrainConfig
from rec.plugins.hooks import Evaluation
from rec.plugins.registry import empty_manager
from rec.runtime.world import World

JobT = TypeVar("JobT", bound=ModelJob)

Measured = Literal["eval", "test"]

_FOR_EVERY_TASK = {"report", "tensorboard"}
"""The keys of `train` that do not belong to the gradient loop."""


@dataclass(frozen=True)
class Checked:
    """What `rec check` found. A task fills in what it has."""

    rows: dict[str, int] = field(default_factory=dict)
    """How many rows were tried, by the source's key under `data`."""
    feature_rows: dict[str, FeatureRows] = field(default_factory=dict)
    """The rows from which statistics of the features can be counted."""
    tables: list[Table] = field(default_factory=list)
    training_bytes: dict[str, int] = field(default_factory=dict)
    """The size of each table, with its optimizer's state."""
    layer_parameters: int | None = None
    unused_features: list[str] = field(default_factory=list)
    misfit: RecError | None = None
    """Why the model cannot be trained on this machine. It may still suit a cluster."""


class BaseTask(ABC):
    """The base class of tasks. A task defines how one kind of model is fitted, measured and exported.

    Each command creates one task, which holds everything that is prepared for the job. rec itself locks
    `model_dir`, refuses a changed job or changed files, keeps what `fit` has saved, and replaces the export
    only once the new one is complete.
    """

    requires: ClassVar[tuple[str, ...]] = ("data.train",)
    """The dotted keys that a job must set."""
    takes: ClassVar[tuple[str, ...]] = ()
    """Which of the keys `features`, `feature_groups`, `loss`, `train` and `export` the task uses."""
    resume_keys: ClassVar[tuple[str, ...]] = ()
    """The dotted keys of its blocks that must not change when the gradient loop resumes. In a block where it
    names none, only the `measuring_keys` may change."""
    measuring_keys: ClassVar[tuple[str, ...]] = ()
    """The dotted keys of its blocks that decide what an evaluation measures."""
    saved_names: ClassVar[tuple[str, ...]] = ()
    """Every name that `prepared_files` can give."""

    def __init__(self, job: Any) -> None:
        """This reads no data. The job of an export lacks the keys of training."""
        self.job = job

    @classmethod
    def completed(cls, job: JobT) -> JobT:
        """Return the job with the task's defaults filled in. By default, no `loss` is added."""
        return job if "loss" in job.model_fields_set else job.model_copy(update={"loss": None})

    def validate(self) -> None:
        """Refuse a job whose keys do not fit together. This is called whenever a training job loads."""
        job, train = self.job, validate(TrainConfig, {}, self.job.registry).model_dump()
        is_set = {
            "features": bool(job.features),
            "feature_groups": bool(job.feature_groups),
            "loss": job.loss is not None,
            "export": job.export.model_dump() | {"uri": None} != ExportConfig().model_dump(),
        }
        for key, value in job.train.model_dump(exclude=_FOR_EVERY_TASK).items():
            is_set[f"train.{key}"] = value != train[key]
        for key in (key for key in is_set if is_set[key] and key.partition(".")[0] not in self.takes):
            raise RecError(f"this has no effect on {job.model.type}", where=key, remedy="Remove it.")

    def check_machine(self, world: World) -> None:
        """Refuse a job that cannot run on these ranks, before anything is read or written."""
        if world.size > 1:
            raise RecError(f"{self.job.model.type} is fitted by one process", remedy="Leave out --nproc.")

    def check(self, limit: int) -> Checked:
        """Try the job on at most `limit` rows of each source for `rec check`, and write nothing."""
        return Checked()

    @abstractmethod
    def fit(self, run: "Run") -> None:
        """Learn, and save the result with `run.part`. A resumed run calls this again."""

    @property
    def is_measured(self) -> bool:
        """Whether a run ends with `evaluate` on the rows `eval`."""
        return self.job.data.eval is not None

    @property
    def metric_directions(self) -> Mapping[str, bool | None]:
        """The names of an evaluation's metrics, the main one first, and whether higher is better."""
        return {}

    @property
    def learns_from_eval(self) -> bool:
        """Whether `data.eval` steers the fit, so that `data.test` must be other rows."""
        return bool(self.job.train.early_stopping or self.job.train.scheduling_metrics)

    @property
    def measuring_sources(self) -> list[str]:
        """The keys of the sources, besides `data.eval`, whose rows decide what an evaluation measures."""
        return []

    @property
    def training_source(self) -> ReaderConfig | None:
        """The rows whose statistics an export keeps, for `rec drift`."""
        source: ReaderConfig | None = self.job.data.train
        return source

    @abstractmethod
    def evaluate(self, checkpoint: Checkpoint, rows: Measured, world: World) -> Evaluation:
        """Measure what a checkpoint holds. Every rank calls this."""

    @abstractmethod
    def export(self, checkpoint: Checkpoint, folder: Path) -> Mapping[str, Any] | None:
        """Write the files that `open` needs into an empty folder. Any result is added to the manifest."""

    @abstractmethod
    def open(self, export: Export) -> ExportedModel:
        """The model of an export whose files have been checked."""

    def prepared_files(self) -> dict[str, bytes]:
        """What has been prepared, by file name. Each checkpoint and export holds these files."""
        return {}

    def restore(self, read: Callable[[str], bytes | None]) -> None:  # noqa: B027
        """Load the files that `prepared_files` returned. `read` gives a saved file's content, or None."""


def create_task(job: ModelJob) -> BaseTask:
    """Create the task of the job's model. This reads no data and fits nothing."""
    return job.task_class(job)


class Run:
    """A run whose `model_dir` this process has locked. A task's `fit` saves its work through it."""

    def __init__(
        self, task: BaseTask, store: CheckpointStore, start: Checkpoint | None, world: World, profile: bool
    ) -> None:
        self.job: Job = task.job
        self.world = world
        self.hooks = self.job.registry.hooks() if world.is_leader else empty_manager().hook
        """The listeners, which a task may tell of its steps and evaluations."""
        self.start = start
        """The checkpoint that this run resumes from, if any."""
        self.task, self.store, self.profile = task, store, profile
        sources = Sources(self.job, world)
        self.files = sources.files(*sources.training_keys)
        """What the training sources held before anything was read from them."""
        self.state = store.state_to_resume(start) if start else RunState()
        self.state.files = {key: each for key, each in self.state.files.items() if key != TEST}
        self.state.snapshots, self.state.is_concluded = snapshots_of(self.job), False
        self.has_begun = False

    def part(self, name: str, write: Callable[[Path], None]) -> Path:
        """The folder of a saved part of the model. Unless an earlier attempt saved it, `write` fills it.

        `write` gets an empty folder. The part counts only once `write` has returned.
        """
        self.begin()
        state = self.state
        if name not in state.parts:
            saved = replace(state, step=state.step + 1, parts=[*state.parts, name], files=self.files)
            checkpoint = self.store.save_part(saved, write, self.task.prepared_files)
            state.step, state.parts, state.files = saved.step, saved.parts, saved.files
            self.hooks.rec_checkpoint(job=self.job, step=state.step, path=checkpoint.where)
        return self.store.at(state.step).part(name)

    def begin(self, plan: str | None = None) -> None:
        """Save the job and tell the listeners, once. `plan` says where the model's tables are."""
        if not self.has_begun:
            folder = ModelDir(self.job)
            self.world.from_leader(lambda: folder.save_job(plan))
            self.world.from_leader(folder.export_due.touch)
            self.hooks.rec_run_start(job=self.job, step=self.state.step)
            self.has_begun = True
