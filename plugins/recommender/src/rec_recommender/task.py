"""The task of the model `recommender`."""

import json
import shutil
from pathlib import Path
from typing import Literal

from rec import (
    BaseTask,
    Checked,
    Checkpoint,
    Evaluation,
    Export,
    ExportedModel,
    ReaderConfig,
    RecError,
    Run,
    World,
)
from rec.task import suggest
from rec_models.retrieval.filters import Selection
from rec_recommender.config import Recommender, Repeat
from rec_recommender.dataset import Dataset
from rec_recommender.exported import RecommenderExport
from rec_recommender.fitting import (
    COUNTERS,
    EVENTS,
    FINAL_RANKER,
    LOG,
    MEASURED,
    RANKER,
    Fitting,
    source_part,
)
from rec_recommender.jobs import PartJob
from rec_recommender.measures import K
from rec_recommender.parts import Parts
from rec_recommender.results import CHAIN, RESULTS
from rec_recommender.sources import is_counting
from rec_recommender.trees import LightGBM
from rec_tools.logs import read_log


class RecommenderTask(BaseTask):
    """Builds a `recommender` from an event log.

    It fits the sources and the ranker on successive periods of the log, measures them, and then fits them
    again on the whole log.
    """

    requires = ("log",)
    measuring_keys = ("model.period", "model.max_users", "model.exclude_seen")

    def validate(self) -> None:
        job = self.job
        if job.model.component is not Recommender:
            remedy = "Choose the model recommender, and list it under sources."
            raise RecError(f"{job.model.type} is only a source of candidates", where="model", remedy=remedy)
        super().validate()
        usual = type(job.data).model_validate({})
        unused = [f"data.{key}" for key, value in job.data if value != getattr(usual, key)]
        for key in [*unused, *(["metrics"] if job.metrics is not None else [])]:
            remedy = "Remove it. A recommender reads `log`, and measures itself on the last period."
            raise RecError("this has no effect on recommender", where=key, remedy=remedy)
        trained = {
            part.type: part
            for part in filter(None, [*job.model.sources, job.model.ranker])
            if not (is_counting(part) or part.component in (Repeat, LightGBM))
        }
        for name in job.model.jobs.keys() - trained:
            remedy = suggest(name, trained) if trained else "Give a model's options beside its type."
            raise RecError(f"this recommender trains no job for {name}", where="model.jobs", remedy=remedy)
        for name, part in trained.items():
            PartJob(job, part, name).check()
        if job.log.events.is_endless:
            remedy = "Read the source only up to its current end."
            raise RecError("a recommender needs all its events at once", where="log.events", remedy=remedy)

    @property
    def is_measured(self) -> bool:
        return True

    @property
    def training_source(self) -> ReaderConfig:
        events: ReaderConfig = self.job.log.events
        return events

    @property
    def metric_directions(self) -> dict[str, bool]:
        names = [f"{name}@{K}" for name in ("ndcg", "recall", "hit_rate", "coverage", "novelty")]
        return dict.fromkeys([*names, "candidate_recall"], True)

    def check(self, limit: int) -> Checked:
        """Whether a log suits its periods shows only in the whole of it, so `limit` does not apply."""
        try:
            log = read_log(self.job.log)
        except RecError as error:
            raise error.within("log") from None
        Selection.of(Dataset.of(log, self.job.log, self.job.model).item_table(), self.job.model)
        return Checked()

    def fit(self, run: Run) -> None:
        Fitting(run).fit()

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        """What the run measured. The final fit has seen every event, so it cannot be measured itself."""
        results = json.loads((checkpoint.part(MEASURED) / RESULTS).read_bytes())
        lists = {name: groups["all"] for name, groups in results["lists"].items()}
        metrics = lists.pop(CHAIN) | {"candidate_recall": results["candidate_recall"]}
        return Evaluation(checkpoint.step, results["users"]["all"], metrics, tuple(results["notes"]), lists)

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        shutil.copytree(checkpoint.part(LOG), folder / LOG, ignore=shutil.ignore_patterns(EVENTS))
        shutil.copytree(checkpoint.part(COUNTERS), folder / COUNTERS)
        shutil.copytree(checkpoint.part(FINAL_RANKER), folder / RANKER)
        shutil.copy(checkpoint.part(MEASURED) / RESULTS, folder)
        for name in Parts(self.job, Dataset.load(folder / LOG)).fitted("final"):
            shutil.copytree(checkpoint.part(source_part("final", name)), folder / "sources" / name)

    def open(self, export: Export) -> ExportedModel:
        return RecommenderExport(self.job, export)
