"""A module with pyfg's interface, for tests on machines that lack the wheel.

It reads the configuration back with `features_from` and runs the built-in engine. So it shows that nothing is
lost on the way to pyfg and back, and says nothing of what the real one computes.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa

import rec
from rec_tzrec.fg_json import features_from

environment = {}
disposed = []


def set_env(key, value):
    environment[key] = value


def unset_env(key):
    environment.pop(key, None)


def _in_this_environment(feature):
    if "features" in feature:
        return feature | {"features": [_in_this_environment(member) for member in feature["features"]]}
    if feature.get("hash_bucket_size") and environment.get("USE_FARM_HASH_TO_BUCKETIZE") == "true":
        return feature | {"hash": "farm"}
    if "num_buckets" in feature:  # What pyfg does beyond the table is unknown, so this does the worst.
        return feature | {"num_buckets": 2**62}
    return feature


def _read_only(array):
    if array is not None:
        array.flags.writeable = False
    return array


class FgArrowHandler:
    def __init__(self, config, threads, bucketize_only=False):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "fg.json")).write_text(json.dumps(config))
            features, _ = features_from(path)
        self._engine = rec.DataParser.from_config(
            [_in_this_environment(feature) for feature in features],
            fg_mode="bucketize" if bucketize_only else "dag",
            fg_engine="builtin",
            conventions="pyfg",
            fg_threads=threads,
        ).engine

    def process_arrow(self, columns):
        for column in columns.values():
            assert isinstance(column, pa.Array)
            assert "bool" not in str(column.type)
        try:
            features = self._engine.run(columns).features
        except rec.RecError as error:
            return None, SimpleNamespace(ok=lambda: False, message=error.__str__)
        outputs = {}
        for name, data in features.items():
            parts = {f"np_{part}": _read_only(array) for part, array in vars(data).items()}
            if data.values.ndim == 2:
                parts["dense_values"] = parts.pop("np_values")
            outputs[name] = SimpleNamespace(**parts)
        return outputs, SimpleNamespace(ok=lambda: True)

    def reset_executor(self):
        disposed.append(self)
