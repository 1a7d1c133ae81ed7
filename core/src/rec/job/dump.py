"""A resolved job as YAML, which reads back the same wherever it is moved and whatever defaults become."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from rec.config.scalars import escape_variables, is_plain_text, needs_quotes_at
from rec.runtime.secrets import without_credentials

if TYPE_CHECKING:
    from rec.job.schema import FeatureJob

Relocate = Callable[[str], str]

SECRETS = (Secret, SecretStr, SecretBytes)


def dump_job(job: "FeatureJob", *, without: Collection[str] = (), assets: Relocate | None = None) -> str:
    """Every option of `job`, less credentials and the dotted keys in `without`."""
    options = job_options(job, without=without, assets=assets)
    return yaml.dump(options, Dumper=JobDumper, sort_keys=False, allow_unicode=True, width=110)


def job_options(
    job: "FeatureJob", *, without: Collection[str] = (), assets: Relocate | None = None
) -> dict[str, Any]:
    """The same, as plain values. `assets` gives what to write in place of each `Asset`."""
    context = {"saving": True, "assets": assets, "conventions": job.data.conventions}
    dumped = job.model_dump(by_alias=True, round_trip=True, context=context)
    if "loss" in dumped and dumped["loss"] is None:  # The task has its own, which has no name.
        del dumped["loss"]
    return as_saved(dumped, without)


def as_saved(options: Mapping[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
    """A job's `options` as plain values without credentials, with `${` escaped."""
    saved: dict[str, Any] = _saved(options, "", without)
    return saved


def _saved(value: Any, prefix: str, without: Collection[str]) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): _saved(item, f"{prefix}{key}.", without)
            for key, item in value.items()
            if f"{prefix}{key}" not in without and not isinstance(item, SECRETS)
        }
    if isinstance(value, list | tuple):
        kept = [(i, item) for i, item in enumerate(value) if not isinstance(item, SECRETS)]
        return [_saved(item, f"{prefix}{i}.", without) for i, item in kept]
    plain = to_jsonable_python(value)
    if isinstance(plain, str):
        # In a feature only a `Location` is an address. Another URI is data, such as a vocabulary's word.
        is_data = prefix.startswith("features.")
        return escape_variables(str(plain) if is_data else without_credentials(str(plain)))
    if isinstance(plain, list | dict):
        return _saved(plain, prefix, without)
    return (
        plain
        if plain is None or isinstance(plain, bool)
        else (int if isinstance(plain, int) else float)(plain)
    )


class JobDumper(yaml.SafeDumper):
    """Quotes all text that might be read as something else, and keeps a list of scalars on one line."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = is_plain_text(data) and data.isprintable() and not needs_quotes_at(data)
        style = None if is_plain else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


JobDumper.add_representer(str, JobDumper.represent_str)
JobDumper.add_representer(list, JobDumper.represent_list)
