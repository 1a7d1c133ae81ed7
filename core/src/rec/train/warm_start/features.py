"""Whether a feature's ids and numbers still mean what they did in the source of a warm start."""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from rec.features.fitted import Fitted, Learned
from rec.features.graph import build_features
from rec.features.spec import EmbeddingSpec, FeatureSpec
from rec.features.vectors import NumberVectorConfig
from rec.job.compare import job_record
from rec.job.schema import Job
from rec.runtime.files import checksum
from rec.runtime.stores.drivers import open_file
from rec.train.warm_start.base import WarmSource

Options = dict[str, Any]

_OF_THE_TABLE = {"name", "embedding_dim", "embedding_name", "init", "pretrained", "trainable", "vocab"}
_OF_THE_CELLS = {
    "default_value",
    "encoded_column",
    "fg_encoded_default_value",
    "out_of_range",
    "pooling",
    "separator",
    "sequence_delim",
    "sequence_fields",
    "sequence_length",
    "use_mask",
    "value_dim",
}
"""They choose which values are read and how they are pooled, and leave each value its id."""
_VOCABULARIES = ("vocab_list", "vocab_dict", "vocab_file")
_BUCKETIZING = {
    *_VOCABULARIES,
    "boundaries",
    "default_bucketize_value",
    "hash",
    "hash_bucket_size",
    "num_buckets",
    "zch",
}


class FeatureChanges:
    """Compares options as they were saved, so the source's plugins and files need not be at hand."""

    def __init__(self, source: WarmSource, job: Job, fitted: Fitted | None) -> None:
        self.before = dict(_flattened(source.job))
        self._now = dict(_flattened(job_record(job)))
        self._fitted_before, self._fitted_now = source.fitted or {}, fitted or {}
        features = build_features(job.features, conventions=job.data.conventions)
        self._features = {feature.config.name: feature for feature in features}
        self._was_pyfg = source.job["data"]["conventions"] == "pyfg"

    def specs_before(self) -> list[FeatureSpec]:
        """As much of the source's features as decides the members and widths of groups."""
        specs = []
        for name, options in self.before.items():
            if not options.get("stub_type"):
                dim = options.get("embedding_dim")
                table, embedding, vector = options.get("embedding_name") or name, None, None
                if dim and options.get("number_vector"):
                    vector = NumberVectorConfig.model_validate(options["number_vector"]), dim
                elif dim:
                    has_spare = not self._was_pyfg and any(map(options.get, ("num_buckets", "boundaries")))
                    embedding = EmbeddingSpec(table, 1, dim, spare_rows=int(has_spare))
                is_sequence = any(
                    map(options.get, ("sequence_length", "sequence_delim", "tokens_as_sequence"))
                )
                marks_missing = not (embedding or self._was_pyfg or options.get("default_value"))
                width = options.get("value_dim") or 1
                specs.append(
                    FeatureSpec(
                        name, embedding, width, is_sequence, marks_missing=marks_missing, number_vector=vector
                    )
                )
        return specs

    def of_meaning(self, name: str, former: str) -> str | None:
        """Why a feature's output does not mean what that of the source's `former` did, if it does not.

        One that joins another's table has inputs of its own, and need only be bucketized alike.
        """
        then, now = self.before[former], self._now[name]
        for key in self._differing(then, now):
            if (name == former or key in _BUCKETIZING) and not self._keeps_meaning(name, key, then, now):
                return f"{name}.{key} was {_brief(then[key])} and is now {_brief(now[key])}"
        old, new = self._fitted_before.get(former, Learned()), self._fitted_now.get(name, Learned())
        if old.words is not None or new.words is not None:
            is_extended = new.words is not None and new.words[: len(old.words or ())] == old.words
            if not is_extended:
                return f"the fitted vocabulary of {name} does not extend the source's"
        if old.boundaries != new.boundaries or (name == former and old.scaling != new.scaling):
            return f"{name} was fitted to other constants"
        for side, inner in self._features[name].inputs if name == former else ():
            if side == "feature" and inner in self.before and (reason := self.of_meaning(inner, inner)):
                return reason
        return None

    def of_reading(self, name: str) -> list[str]:
        """The changes that leave a feature its weights, and may yet move its scores."""
        then, now = self.before[name], self._now[name]
        return [
            f"{name}.{key} was {_brief(then[key])} and is now {_brief(now[key])}"
            for key in self._differing(then, now)
            if key in _OF_THE_CELLS or key == "expression"
        ]

    @staticmethod
    def _differing(then: Options, now: Options) -> list[str]:
        # An option that only one side knows is of another type, or came with a later release.
        return [key for key in then if key in now and then[key] != now[key] and key not in _OF_THE_TABLE]

    def _keeps_meaning(self, name: str, key: str, then: Options, now: Options) -> bool:
        old, new = then[key], now[key]
        if key in _OF_THE_CELLS:
            return True
        if key == "expression":  # A column may be renamed. In other types this is a formula or a cross.
            return now["type"] in ("id", "raw", "tokenize") and "feature:" not in f"{old}{new}"
        if key == "normalizer":  # Whether a default scaling has changed shows in what was fitted.
            return {old, new} <= {None, "none"}
        if key == "default_bucketize_value":
            return not any(map(now.get, _VOCABULARIES))
        if old is None or new is None:
            return False
        match key:
            case "num_buckets":
                return bool(new > old)
            case "vocab_list":
                return bool(new[: len(old)] == old)
            case "vocab_dict":
                return bool(old.items() <= new.items())
            case "vocab_file" if now["type"] != "tokenize":
                return _extends(getattr(self._features[name].config, key), old)
            case "zch":
                return bool(old["zch_size"] == new["zch_size"])
        return False


def _extends(location: str, recorded: str) -> bool:
    """Whether a file starts with the whole lines of one of which only the size and checksum are known."""
    expected = recorded.rpartition(" ")[2]
    with open_file(location) as file:
        start, following = file.read(int(expected.partition(":")[0])), file.read(1)
    return checksum(io.BytesIO(start)) == expected and (start.endswith(b"\n") or following in b"\r\n")


def _flattened(record: Mapping[str, Any]) -> Iterator[tuple[str, Options]]:
    for name in record.get("feature_order") or record["features"]:
        options = record["features"][name]
        if options["type"] != "sequence":
            yield name, options
            continue
        of_group = {key: options[key] for key in ("sequence_length", "sequence_delim")}
        for member in options["features"]:
            yield f"{name}__{member['name']}", member | of_group


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
