"""Fitting the vocabularies and statistics of a job's features, and keeping them in `model_dir`."""

import hashlib
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from rec.errors import RecError
from rec.features.engine.builtin import BuiltinEngine
from rec.features.fitting.default_scaling import LARGE, fit_scalings
from rec.features.fitting.fit import Fitted, dump_fitted, fit, load_fitted, needs_fitting
from rec.features.graph import build_features
from rec.job.compare import content_of, portable_uris
from rec.job.dump import job_options
from rec.runtime.files import write_whole
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.job.prepared import PreparedFeatures
    from rec.job.schema import EncodeJob, Job

logger = logging.getLogger(__name__)

FITTED = "fitted.arrow"
"""The name of the file in a checkpoint and in an export."""

_TABLE_OPTIONS = {"embedding_dim", "init", "number_vector", "pooling", "pretrained", "trainable", "use_mask"}
_LEAST_ROWS_TO_SCALE_BY = 1_000_000
"""A run that may end long before its source does need not read all of it first."""


def fit_features(
    prepared: "PreparedFeatures",
    world: World,
    *,
    save: bool,
    anew: bool,
    previous: Fitted | None,
    limit: int | None,
    scale: bool,
) -> Fitted | None:
    """The work of `PreparedFeatures.prepare`. The result is None if no feature has anything to learn."""
    job = prepared.job
    _refuse_rows_of_other_conventions(job)
    conventions = job.data.conventions
    features = build_features(job.features, None, conventions)
    names = needs_fitting(features)
    scale = scale and hasattr(job, "model") and any(feature.is_scalable for feature in features)
    if not names and not scale:
        return None

    def fit_all() -> bytes:
        fitted = load_fitted(find_or_fit()) if names else {}
        if scale:
            fitted |= _default_scalings(prepared, fitted, previous or {}, limit)
        return dump_fitted(fitted)

    def find_or_fit() -> bytes:
        path = _record(job, ".arrow")
        if path and path.exists() and not anew and _is_of_this_source(job, path, must=save):
            logger.info("Using what was fitted earlier, in %s", path)
            return path.read_bytes()
        if job.data.train is None or job.data.fg_mode == "none":
            remedy = "Run rec encode with these features and this model_dir, and raw rows as data.train."
            raise RecError(
                f"{', '.join(names)} must first be fitted on raw training data",
                where="features",
                remedy=remedy if job.data.train else "Set data.train.",
            )
        logger.info("Fitting %s on the training data.", ", ".join(names))
        learned = fit(
            job.features,
            lambda columns: prepared.training_rows(columns, limit),
            fg_mode=job.data.fg_mode,
            conventions=conventions,
            previous=previous,
        )
        content = dump_fitted(learned)
        if path and save:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path.with_suffix(".source"), _source_of(job))
            write_whole(path, content)
        return content

    return load_fitted(world.from_leader(fit_all))


def _default_scalings(
    prepared: "PreparedFeatures", fitted: Fitted, previous: Fitted, limit: int | None
) -> Fitted:
    """Scalings for large numbers. `model_dir` does not keep them, as encoded rows are not scaled."""
    job, data = prepared.job, prepared.job.data
    if not data.fg_engine.component.applies_default_scaling:
        return {}
    if not limit and (job.train.num_steps or data.train.is_endless):
        limit = max(_LEAST_ROWS_TO_SCALE_BY, (job.train.num_steps or 0) * data.batch_size)
    engine = BuiltinEngine(
        None,
        build_features(job.features, fitted, data.conventions),
        fg_mode=data.fg_mode,
        multival_sep=data.fg_encoded_multival_sep,
        training=True,
        threads=1,
    )
    scalings = fit_scalings(
        engine, lambda columns: prepared.training_rows(columns, limit), previous, prepared.unscaled_features()
    )
    for name, other in prepared.shared_scales(engine.specs).items():
        if name in scalings and other in scalings:
            scalings[name] = scalings[other]
    for name, state in scalings.items():
        if state.scaling:
            logger.info(
                "%s has values beyond ±%s and no normalizer, so it is scaled by %s. "
                "Set normalizer: none to keep the numbers.",
                name,
                f"{LARGE:,}",
                state.scaling.option.partition("expr=")[2],
            )
    return scalings


def _refuse_rows_of_other_conventions(job: "Job | EncodeJob") -> None:
    """Rows that an earlier release encoded bear no mark, and only `model_dir` tells of them."""
    if job.data.conventions == "pyfg" or job.data.fg_mode not in ("none", "bucketize"):
        return
    if not (own := _record(job, ".arrow")) or own.exists():
        return
    under_pyfg = job.model_copy(update={"data": job.data.model_copy(update={"conventions": "pyfg"})})
    for path in (_record(under_pyfg, suffix) for suffix in (".encoded", ".arrow")):
        if path and path.exists():
            raise RecError(
                "rec encode ran for these features under pyfg's conventions, and the job has rec's",
                where=str(path),
                remedy="Set data.conventions: pyfg, or encode the rows again and delete this file.",
            )


def _is_of_this_source(job: "Job | EncodeJob", path: Path, *, must: bool) -> bool:
    source = path.with_suffix(".source")
    has_raw_source = job.data.train is not None and job.data.fg_mode in ("dag", "normal")
    if not has_raw_source or not source.exists() or source.read_text() == _source_of(job):
        return True
    if must:
        raise RecError(
            f"these features were fitted on {source.read_text()}, and data.train is now {_source_of(job)}",
            where=str(path),
            remedy="To keep the ids, set data.train back. To fit anew, delete this file.",
        )
    return False


def _source_of(job: "Job | EncodeJob") -> str:
    assert job.data.train is not None
    assert job.model_dir is not None
    return ", ".join(portable_uris(job.data.train.uri, job.model_dir))


def _record(job: "Job | EncodeJob", suffix: str) -> Path | None:
    """Named for the features, so that a changed one never takes what was fitted for another."""
    if not job.model_dir:
        return None
    features = job_options(job, assets=content_of)["features"]
    options = [{key: value for key, value in each.items() if key not in _TABLE_OPTIONS} for each in features]
    if job.data.conventions != "pyfg":
        options.append({"conventions": job.data.conventions})
    digest = hashlib.blake2b(json.dumps(options, sort_keys=True).encode(), digest_size=6).hexdigest()
    return Path(job.model_dir, "fitted", digest + suffix)
