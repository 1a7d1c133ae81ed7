"""Whether saved weights still mean what a job says."""

import json
from collections.abc import Iterator
from typing import Any

from rec.errors import RecError
from rec.job.schema import Job

_ABSENT = "absent"


def job_record(job: Job) -> dict[str, Any]:
    """The keys that give weights and optimizer state their meaning. Any other may change between runs."""
    record = job.model_dump(mode="json", include={"features", "feature_groups", "model", "loss"})
    record["features"] = {feature["name"]: feature for feature in record["features"]}
    record["feature_order"] = list(record["features"])
    record["data"] = {"label_fields": job.data.label_fields}
    record["train"] = {
        "dense_optimizer": {"type": job.train.dense_optimizer.type},
        "sparse_optimizer": {"type": job.train.sparse_optimizer.type},
        "early_stopping": {"metric": job.train.early_stopping and job.train.early_stopping.metric},
    }
    return record


def require_same_model(saved: dict[str, Any], job: Job, where: str) -> None:
    if differences := list(_differences(saved, job_record(job), ())):
        raise RecError(
            "this was trained by another job:\n    " + "\n    ".join(differences),
            where=where,
            remedy="Undo the change, or train in another model_dir.",
        )


def _differences(saved: Any, now: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        names_things = path in [("features",), ("feature_groups",)]
        # An option that only one side knows came with a later release, whose default changes nothing.
        for key in saved | now:
            if names_things or (key in saved and key in now):
                yield from _differences(saved.get(key, _ABSENT), now.get(key, _ABSENT), (*path, key))
    elif saved != now and (path != ("feature_order",) or sorted(saved) == sorted(now)):
        yield f"{'.'.join(path)} was {_brief(saved)} and is now {_brief(now)}"


def _brief(value: Any) -> str:
    text = value if value is _ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
