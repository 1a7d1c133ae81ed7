"""Where a checkpoint keeps the tables of a converted job."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from rec_tzrec.convert.groups import Groups
from rec_tzrec.convert.tables import TheirTable
from rec_tzrec.weights.map import WeightMap


def map_tables(weights: WeightMap, tables: Sequence[Any], groups: Groups) -> dict[str, tuple[int, int]]:
    """Map the tables of a layout, and give the shape that each of their keys must have."""
    shapes, keys = {}, weights.names()
    for table in tables:
        assert not table.first_order, "A wide group has tables of its own."
        key = _weight_key(groups.tables[table.features[0].name], table.dim, keys, bool(table.zch))
        weights.copy(f"/{table.key}", key, partial(_padded, width=table.width))
        shapes[key] = table.rows, table.dim
        if table.zch:
            _map_ids(weights, table.name, key)
    # A table that only an unused group has, or the query of an encoder that takes none.
    for theirs in groups.all_tables - {groups.tables[table.features[0].name] for table in tables}:
        for key in filter(_pattern(theirs).fullmatch, keys):
            weights.drop(key)
    return shapes


def _map_ids(weights: WeightMap, table: str, weight_key: str) -> None:
    """TorchRec sorts the ids of all ranks into one map when it loads them, as for TorchEasyRec's export."""
    collection, _, rest = weight_key.partition("._embedding_module.")
    name = rest.partition(".")[2].removesuffix(".weight")
    theirs = f"{collection}._managed_collision_collection._managed_collision_modules.{name}"
    ours = f"id_maps.{table}"
    weights.keep(f"/{ours}")
    weights.drop(f"{theirs}._output_segments_tensor")  # It only says where each rank's rows began.
    for buffer in (
        each.removeprefix(f"{ours}.") for each in weights.plan.built if each.startswith(f"{ours}._")
    ):
        is_optional = buffer == "_current_iter_tensor"  # Older releases of TorchRec did not save it.
        if buffer.startswith("_mch_") or (is_optional and weights.has(f"{theirs}.{buffer}")):
            weights.copy(f"/{ours}.{buffer}", f"{theirs}.{buffer}")


def _weight_key(table: TheirTable, dim: int, keys: Sequence[str], is_mapped: bool) -> str:
    """The data group of a feature is a guess, which counts only if several have a table of this name."""
    if table.is_sequence:
        holder = f"mc_ec_dict.{dim}._embedding_module" if is_mapped else f"ec_dict.{dim}"
        path = f"seq_emb_impls.{table.data_group}.{holder}.embeddings"
    else:
        holder = "mc_ebc._embedding_module" if is_mapped else "ebc"
        path = f"emb_impls.{table.data_group}.{holder}.embedding_bags"
    key = f"{table.home}.{path}.{table.name}.weight"
    found = [each for each in filter(_pattern(table).fullmatch, keys) if each.endswith(".weight")]
    return found[0] if len(found) == 1 else key


def _pattern(table: TheirTable) -> re.Pattern[str]:
    """The keys of a table and of its map of ids, in any data group."""
    kind = "seq_emb_impls" if table.is_sequence else "emb_impls"
    holders = "embeddings|embedding_bags|_managed_collision_modules"
    return re.compile(rf"{re.escape(table.home)}\.{kind}\.\w+\..+\.({holders})\.{re.escape(table.name)}\.\w+")


def _padded(vectors: Tensor, width: int) -> Tensor:
    missing = width - vectors.shape[1]
    return functional.pad(vectors.float(), (0, missing)) if missing else vectors.float().contiguous()
