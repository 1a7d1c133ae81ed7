"""The engine that hands a job's features to pyfg."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import rec
from rec_tzrec.fg_json.dialect import ZCH_HASH_SIZE
from rec_tzrec.fg_json.writing import fg_config, uses_farm_hash
from rec_tzrec.pyfg.library import Handler, import_pyfg

_BUILTIN = "Set fg_engine: builtin."


class PyfgEngine(rec.BaseEngine):
    """Computes features with Alibaba's pyfg, which you must install separately."""

    implied_conventions = "pyfg"

    def __init__(self, config: Any, features: Sequence[rec.BaseFeature], **options: Any) -> None:
        super().__init__(config, features, **options)
        if self.fg_mode == "none":
            what = "fg_mode: none generates nothing, so it has no use for pyfg"
            raise rec.RecError(what, where="data.fg_engine", remedy=_BUILTIN)
        import_pyfg()
        self._farm_hash = uses_farm_hash(self.features)
        self._configs = {feature.config.name: feature.config for feature in self.features}
        self._handlers: dict[int, Handler] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handlers": {}}

    def run(self, columns: Mapping[str, Any], mask: NDArray[np.bool_] | None = None) -> rec.Generated:
        if mask is not None and any(config.use_mask for config in self._configs.values()):
            raise rec.RecError("pyfg cannot mask rows", where="data.sample_mask_prob", remedy=_BUILTIN)
        outputs = self._handler().process({name: _plain(columns[name]) for name in self.columns})
        generated = rec.Generated({}, {})
        for spec in self.specs:
            data = generated.features[spec.name] = _feature_data(spec, outputs[spec.name])
            if isinstance(data, rec.SparseData | rec.SequenceSparseData) and (
                strays := self._confine(spec, data.values)
            ):
                generated.out_of_range[spec.name] = strays
        return generated

    def _handler(self) -> Handler:
        """Made on first use, since a job is checked before its features are fitted."""
        if (process := os.getpid()) not in self._handlers:
            self._handlers[process] = Handler(
                fg_config(self.features, self.fg_mode, _local),
                self.threads,
                bucketize_only=self.fg_mode == "bucketize",
                farm_hash=self._farm_hash,
            )
        return self._handlers[process]

    def _confine(self, spec: rec.FeatureSpec, ids: NDArray[np.int64]) -> int:
        """Apply `out_of_range` in place, and count the ids that it concerned."""
        assert spec.embedding
        config, rows = self._configs[spec.name], ZCH_HASH_SIZE if spec.embedding.zch else spec.embedding.rows
        outside = (ids < 0) | (ids >= rows)
        if outside.any() and (config.out_of_range or ("error" if self.training else "default")) == "error":
            raise rec.RecError(
                f"pyfg gave {ids[outside][0]}, which is not an id from 0 to {rows - 1}",
                where=f"feature {spec.name!r}",
                remedy="Enlarge the table, use hash_bucket_size, or set out_of_range: default.",
            )
        ids[outside] = config.default_bucketize_value or 0
        return int(outside.sum())


def _feature_data(
    spec: rec.FeatureSpec, output: Any
) -> rec.DenseData | rec.SequenceDenseData | rec.SparseData | rec.SequenceSparseData:
    """Copies, since pyfg's own arrays may be read-only."""
    if not spec.embedding:
        vectors = np.array(output.dense_values, np.float32).reshape(-1, spec.value_dim)
        if spec.is_sequence:
            return rec.SequenceDenseData(vectors, np.array(output.np_lengths, np.int32))
        return rec.DenseData(vectors)
    ids, lengths = np.array(output.np_values, np.int64), np.array(output.np_lengths, np.int32)
    if not spec.is_sequence:
        return rec.SparseData(
            ids, lengths, np.array(output.np_weights, np.float32) if spec.is_weighted else None
        )
    if spec.value_dim != 1:
        return rec.SequenceSparseData(ids, lengths, np.array(output.np_key_lengths, np.int32))
    if len(ids) != lengths.sum():
        what = f"pyfg gave {len(ids)} ids for {lengths.sum()} items"
        raise rec.RecError(what, where=f"feature {spec.name!r}", remedy="Set value_dim: 0.")
    return rec.SequenceSparseData(ids, lengths)


def _local(location: str) -> str:
    if "://" in location:
        raise rec.RecError(f"pyfg reads only local files, not {rec.without_credentials(location)}")
    return location


def _plain(column: Any) -> pa.Array:
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.cast(_plain_type(array.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """pyfg takes no booleans, and is not known to take Arrow's other forms of text and lists."""
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(_plain_type(kind.key_type), _plain_type(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    if kind in (pa.large_string(), pa.string_view(), pa.null()):
        return pa.string()
    return pa.int64() if pa.types.is_boolean(kind) else kind
