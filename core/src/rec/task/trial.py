"""Fitting a job only to learn how good it is, as a search over its settings does."""

import hashlib
import json
from typing import Any

import torch

from rec.checkpoint.model_dir import ModelDir
from rec.checkpoint.sources import TEST, Sources, sources_of
from rec.checkpoint.store import CheckpointStore
from rec.errors import RecError, explaining_failed_allocations
from rec.features.fitting.fit import Fitted
from rec.io.overlap import check_overlaps
from rec.job.compare import job_record
from rec.job.prepared import PreparedFeatures
from rec.job.schema import Job
from rec.plugins.hooks import Evaluation
from rec.plugins.registry import empty_manager
from rec.runtime.openmp import sharing_cores
from rec.runtime.ranks import joined_world
from rec.runtime.world import World
from rec.task.base import Run, create_task
from rec.task.commands import _complete


@explaining_failed_allocations()
@sharing_cores()
def run_trial(job: Job, listener: object, fitted: dict[str, Fitted], key: str) -> Evaluation:
    """Fit a job in its empty `model_dir`, and give the evaluation of the weights that a run would export.

    Nothing is exported, `data.test` is not read, and only `listener` hears the hooks. Trials that give the
    same `key` share their vocabularies and statistics through `fitted`.
    """
    job = job.model_copy(update={"data": job.data.model_copy(update={"test": None})})
    with ModelDir(job).locked(), joined_world() as world, torch.random.fork_rng(devices=[]):
        task, listeners = create_task(job), empty_manager()
        task.check_machine(world)
        if isinstance(task, PreparedFeatures) and key in fitted:
            task._use_fitted(fitted[key])
        listeners.register(listener)
        run = Run(task, CheckpointStore(job, world), None, world, profile=False)
        run.hooks = listeners.hook
        try:
            task.fit(run)
        finally:
            if isinstance(task, PreparedFeatures) and task.fitted:
                fitted[key] = task.fitted
        _complete(run)
    assert run.state.kept_evaluation is not None
    return run.state.kept_evaluation


def trial_basis(job: Job) -> dict[str, str]:
    """Compute digests of the job's keys and data files. Trials are comparable while these stay the same.

    The digests do not depend on where the files are. A job is refused if trials could not choose its settings
    soundly.
    """
    data = job.data
    if not create_task(job).is_measured:
        raise RecError("there are no rows to choose on", where="data.eval", remedy="Set it, or data.holdout.")
    if data.train:
        if data.train.is_endless:
            remedy = "Read the source only up to its current end."
            raise RecError("a trial on an endless source would not end", where="data.train", remedy=remedy)
        if data.eval and not data.eval._part and data.eval.model_dump() == data.train.model_dump():
            remedy = "Set it to other rows, or use data.holdout."
            raise RecError("trials cannot choose on the training rows", where="data.eval", remedy=remedy)
        check_overlaps(data, job.model_dir, eval_steers=True)
    basis = {key: _without_uris(value) for key, value in job_record(job).items()}
    for key, files in Sources(job, World()).files(*sources_of(job)).items():
        if key != TEST:  # It is listed only so that a missing file is found before the search.
            basis[f"the rows of {key}"] = sorted(files.fingerprints.values()) or files.uri
    return {
        key: hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
        for key, value in basis.items()
    }


def _without_uris(options: Any) -> Any:
    if isinstance(options, dict):
        return {key: _without_uris(value) for key, value in options.items() if key != "uri"}
    return [_without_uris(value) for value in options] if isinstance(options, list) else options
