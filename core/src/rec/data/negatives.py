"""Training rows of a retrieval model, each with its own item and the items that it is told apart from."""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from rec.data.catalogue import Catalogue
from rec.data.retrieval import RetrievalConfig
from rec.data.sampler import BaseSampler, Negatives
from rec.data.towers import TowerParser, side_by_side
from rec.errors import RecError
from rec.parsing.batch import CROSS_NEG_DATA_GROUP, Batch, Candidates
from rec.parsing.parser import SAMPLE_MASK, SAMPLE_SEED, Columns, DataParser

logger = logging.getLogger(__name__)

Places = NDArray[np.int64]


class SamplingParser(DataParser):
    """Items come from the catalogue by id, a row's own too, so that nothing else tells them apart."""

    takes_seed = True

    def __init__(
        self,
        towers: TowerParser,
        config: RetrievalConfig,
        catalogue: Catalogue,
        sampler: BaseSampler | None,
        *,
        learns_history: bool,
        warns: bool,
    ) -> None:
        """It `warns` of the first row whose item is unknown, unless such rows have been counted already."""
        self._towers, self._config, self._catalogue = towers, config, catalogue
        self._sampler, self._learns_history = sampler, learns_history
        # Counted here, before workers are forked.
        is_corrected = config.softmax == "in_batch" and config.log_q
        self._shares = catalogue.counts.clip(min=1) / max(1, catalogue.counts.sum()) if is_corrected else None
        self._user_field = config.user_id_field if config.sampler and config.sampler.needs_user else None
        self._paired = [
            name for name in (towers.pairs or towers.items).columns if name not in towers.item_columns
        ]
        ids = [config.item_id_field, *filter(None, [self._user_field]), *self._paired]
        self.features, self.specs = towers.features, towers.specs
        self.engine, self.conventions = towers.engine, towers.conventions
        self.label_fields, self.sample_weight_fields = towers.label_fields, towers.sample_weight_fields
        self.columns = list(dict.fromkeys([*towers.users.columns, *ids]))
        self.text_columns = {*towers.users.text_columns, *ids}
        keys = {config.item_id_field, self._user_field}
        self.number_columns = towers.number_columns.intersection(self.columns) - keys
        self._has_warned = not warns

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        towers, rows = self._towers, pa.table(columns).combine_chunks()
        names = rows.column_names
        rng = np.random.default_rng(rows[SAMPLE_SEED][0].as_py() if SAMPLE_SEED in names else None)
        own = self._find(rows[self._config.item_id_field])
        drawn = self._draw(own, rows[self._user_field].chunk(0) if self._user_field else None, rng)
        hard, hard_rows = (np.empty(0, np.int64) if x is None else x for x in (drawn.hard, drawn.hard_rows))
        places = np.concatenate([own, drawn.shared, hard])
        items = self._catalogue.take(places)
        if SAMPLE_MASK in names or self._config.negative_sample_mask_prob:
            mask = rng.random(len(places)) < self._config.negative_sample_mask_prob
            mask[: len(own)] = rows[SAMPLE_MASK] if SAMPLE_MASK in names else False
            items = items.append_column(SAMPLE_MASK, pa.array(mask))

        tensors = towers.users.parse(rows) | towers.items.parse(items)
        if towers.pairs:
            of_user, of_item = _pairs(len(own), len(drawn.shared), hard_rows)
            users = {name: rows[name].take(of_user) for name in self._paired}
            tensors |= towers.pairs.parse(
                {name: items[name].take(of_item) for name in items.column_names} | users
            )
        arrays = {"places": places, "log_q": self._log_q(own, drawn.shared), "excluded": drawn.excluded}
        if drawn.hard is not None:
            ranks = np.arange(len(hard_rows)) - np.searchsorted(hard_rows, hard_rows)
            arrays["hard"] = np.stack([hard_rows, ranks], axis=1)
        return tensors | {f"__{key}__": torch.from_numpy(x) for key, x in arrays.items() if x is not None}

    def to_batch(self, tensors: Mapping[str, torch.Tensor]) -> Batch:
        towers = self._towers
        batch = side_by_side(towers.users.to_batch(tensors), towers.items.to_batch(tensors))
        if towers.pairs:
            batch = side_by_side(batch, towers.pairs.to_batch(tensors), CROSS_NEG_DATA_GROUP)
        batch.candidates = Candidates(
            tensors["__places__"], tensors["__log_q__"], tensors.get("__excluded__"), self._learns_history
        )
        batch.hard_neg_indices = tensors.get("__hard__")
        return batch

    def _find(self, ids: pa.ChunkedArray) -> Places:
        field = self._config.item_id_field
        if pa.types.is_nested(ids.type):
            remedy = "Give each training row one item. Only evaluation takes several."
            raise RecError("it holds lists", where=f"column {field!r}", remedy=remedy)
        places: Places = self._catalogue.index.find(ids)
        if not self._has_warned and places.min(initial=0) < 0:
            self._has_warned = True
            logger.warning(
                "Training rows whose %s is not in the catalogue, such as %r, are left out of the loss.",
                field,
                ids[int(places.argmin())].as_py(),
            )
        return places

    def _draw(self, own: Places, users: pa.Array | None, rng: np.random.Generator) -> Negatives:
        if self._sampler:
            return self._sampler.sample(own, users, rng)
        return Negatives(np.arange(len(self._catalogue) if self._config.softmax == "full" else 0))

    def _log_q(self, own: Places, shared: Places) -> NDArray[np.float32]:
        negatives = np.concatenate([own, shared]) if self._config.softmax == "in_batch" else shared
        known, expected = negatives.clip(min=0), np.ones(len(negatives))
        if self._config.log_q and self._config.softmax != "full":
            expected = self._sampler.expected_counts(known) if self._sampler else np.zeros(len(known))
            if self._shares is not None:
                expected = expected + len(own) * self._shares[known]
        return np.where(negatives < 0, np.inf, np.log(expected)).astype(np.float32)


def _pairs(rows: int, shared: int, hard_rows: Places) -> tuple[Places, Places]:
    """Each row with its own item, then each row with all shared negatives, then the hard pairs."""
    each, after = np.arange(rows), np.arange(rows, rows + shared + len(hard_rows))
    return (
        np.concatenate([each, each.repeat(shared), hard_rows]),
        np.concatenate([each, np.tile(after[:shared], rows), after[shared:]]),
    )
