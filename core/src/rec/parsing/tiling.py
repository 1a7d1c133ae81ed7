"""One user against many items: which features keep their one row, and which are repeated."""

from collections.abc import Mapping, Sequence

import numpy as np

from rec.columns.limits import check_size, most_values
from rec.errors import RecError
from rec.features.engine.base import DenseData, FeatureData, SparseData
from rec.features.spec import FeatureSpec
from rec.parsing.batch import BASE_DATA_GROUP

USER_DATA_GROUP = f"{BASE_DATA_GROUP}_user"
TILE_SIZE = "__tile_size__"
"""Among parsed tensors, how many rows each row of the user's features stands for."""


def is_tiled(spec: FeatureSpec, input_tile: int | None) -> bool:
    """Whether the feature belongs in `USER_DATA_GROUP`."""
    return spec.is_user and (input_tile == 3 or (input_tile == 2 and spec.embedding is None))


def spread(
    features: Mapping[str, FeatureData], specs: Sequence[FeatureSpec], rows: int, input_tile: int | None
) -> tuple[dict[str, FeatureData], int]:
    """Repeat one-row features to `rows`, but for the tiled ones of a single user. Also give the tile size."""
    tiled = {spec.name for spec in specs if is_tiled(spec, input_tile)}
    if not rows or any(_rows_of(features[name]) != 1 for name in tiled):
        tiled = set()
    for name, data in features.items():
        # A tiled bag is pooled before it is repeated, but a model repeats a sequence item by item.
        if not isinstance(data, DenseData):
            is_repeated = _rows_of(data) == 1 and not (name in tiled and isinstance(data, SparseData))
            try:
                check_size(len(data.values) * (rows if is_repeated else 1), most_values(rows))
            except RecError as error:
                raise error.within(f"feature {name!r}") from None
    spread_out = {
        name: data if name in tiled or _rows_of(data) == rows else _repeated(data, rows)
        for name, data in features.items()
    }
    return spread_out, rows if tiled else 1


def _rows_of(data: FeatureData) -> int:
    return len(data.values if isinstance(data, DenseData) else data.lengths)


def _repeated(data: FeatureData, times: int) -> FeatureData:
    arrays = {name: array for name, array in vars(data).items() if array is not None}
    return type(data)(**{name: np.tile(array, (times, 1)[: array.ndim]) for name, array in arrays.items()})
