"""Item-to-item neighbours (Sarwar et al., 2001), by order of events and by text."""

import copy
import logging
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator
from scipy import sparse

from rec import Catalogue, Ragged, RecError
from rec_models.counts import neighbours
from rec_models.counts.base import CountingModel
from rec_models.counts.events import Events, Indices
from rec_models.counts.ranking import Lists, Popularity, largest, spread
from rec_models.retrieval.history import Measure

logger = logging.getLogger("rec.models")

_WEIGHTS_TRIED = (0.0, 0.03, 0.1, 0.3, 1.0)
_WEIGHT_UNTRIED = 0.1
_DECAYS_READ = 10
"""A history is read as far as its weights have fallen by e this many times."""
_CSR_PARTS = ("data", "indices", "indptr")


class ItemKNN(CountingModel):
    """Recommends items that users had together with those of the history, or that have similar content.

    The scores for a history x are xB + content_weight·xC + bridge_weight·xCB. The matrix B links each item to
    those that users had near it, and C links it to those with similar text and attributes.
    """

    class Config(CountingModel.Config):
        """What makes two items neighbours."""

        neighbours: PositiveInt = 100
        """How many neighbours each item keeps. The limit applies separately to neighbours by co-occurrence
        and by content."""
        decay: float | None = Field(3.0, gt=0, allow_inf_nan=False)
        """The weight of a pair of events falls by a factor of e for every `decay` steps between them. With
        `null`, or if `data.train` has no histories, order is ignored, and two items are similar if the same
        users had them."""
        history_decay: float = Field(2.0, gt=0, allow_inf_nan=False)
        """When order is used, the weight of an item in a history falls by a factor of e for every
        `history_decay` newer items."""
        text_fields: list[str] = Field([])
        """Columns of the catalogue whose words describe an item, such as its title."""
        attribute_fields: list[str] = Field([])
        """Columns of the catalogue that hold one value or several, such as a brand or categories."""
        attribute_delimiter: str = Field(";", min_length=1, max_length=1)
        """The separator between the values in a text cell of `attribute_fields`."""
        content_weight: float | None = Field(None, ge=0, allow_inf_nan=False)
        """The weight of items whose content resembles that of the history's items. By default, it is chosen
        on `data.eval`."""
        bridge_weight: float | None = Field(None, ge=0, allow_inf_nan=False)
        """The weight of items that users had together with those items of similar content. By default, it is
        chosen on `data.eval`."""

        @property
        def item_columns(self) -> list[str]:
            return [*self.text_fields, *self.attribute_fields]

        @model_validator(mode="after")
        def _check_effects(self) -> Self:
            if (self.content_weight or self.bridge_weight) and not self.item_columns:
                raise ValueError("content_weight and bridge_weight need text_fields or attribute_fields")
            if self.attribute_delimiter != ";" and not self.attribute_fields:
                raise ValueError("attribute_delimiter has no effect without attribute_fields")
            return self

    config: Config

    @classmethod
    def search_space(cls, config: Config) -> dict[str, Any]:
        decay = {"low": 0.5, "high": 30.0, "log": True}
        of_order = {"decay": decay, "history_decay": decay} if config.decay else {}
        return {"neighbours": {"low": 20, "high": 500, "log": True}, **of_order}

    def fit_events(self, events: Events, measure: Measure | None = None) -> None:
        config = self.config
        self.popularity = Popularity.of(self.catalogue, events.counts())
        count, ranks = config.neighbours, self.popularity.ranks
        self.is_ordered = bool(config.decay and events.are_ordered)
        if config.decay and self.is_ordered:
            self.by_events = neighbours.by_order(events, config.decay, count, ranks)
        else:
            logger.info("item_knn ignores the order of events, and compares items by their users.")
            self.by_events = neighbours.by_users(events, count, ranks)
        self.by_content, self.weights = sparse.csr_array(self.by_events.shape, dtype=np.float32), (0.0, 0.0)
        if config.item_columns:
            self.by_content = self._by_content()
            if not self.by_content.nnz:
                logger.warning(
                    "No two items have a telling word in common in %s.", ", ".join(config.item_columns)
                )
        if self.by_content.nnz:
            self.weights = self._chosen_weights(measure)
            logger.info("item_knn uses content_weight %g and bridge_weight %g.", *self.weights)
        elif not self.by_events.nnz:
            raise RecError(
                "item_knn learns from users who have several items, and there is none",
                where="data.train",
                remedy="Give the rows a retrieval.user_id_field or a seen_field, or set model.text_fields.",
            )

    def top_k(self, histories: Ragged[Indices], k: int, excluded: Ragged[Indices] | None) -> Lists:
        return self._top_k(self.weights, histories, k, excluded)

    def with_items(self, catalogue: Catalogue) -> Self:
        """New items come last in popularity, and are reached by their text and attributes."""
        known, count = len(self.catalogue), len(catalogue)
        if not self.config.item_columns or count == known:
            return self
        model, events = copy.copy(self), self.by_events
        model.catalogue = catalogue
        model.popularity = Popularity(np.append(self.popularity.order, np.arange(known, count)))
        offsets = np.pad(events.indptr, (0, count - known), "edge")
        model.by_events = sparse.csr_array((events.data, events.indices, offsets), (count, count))
        model.by_content = model._by_content()
        if not self.weights[0] and self.config.content_weight is None:
            # Content did not help among the known items, but nothing else leads to a new one, or from it.
            pairs = model.by_content.tocoo()
            is_new = np.maximum(pairs.row, pairs.col) >= known
            links = (_WEIGHT_UNTRIED * pairs.data[is_new], (pairs.row[is_new], pairs.col[is_new]))
            model.by_events = model.by_events + sparse.csr_array(links, pairs.shape)
        return model

    def state(self) -> dict[str, NDArray[Any]]:
        return {
            "order": self.popularity.order,
            "is_ordered": np.array([self.is_ordered]),
            "weights": np.array(self.weights),
            **{f"by_events_{part}": getattr(self.by_events, part) for part in _CSR_PARTS},
            **{f"by_content_{part}": getattr(self.by_content, part) for part in _CSR_PARTS},
        }

    def load(self, state: Mapping[str, NDArray[Any]]) -> None:
        self.popularity, self.is_ordered = Popularity(state["order"]), bool(state["is_ordered"][0])
        self.weights = tuple(state["weights"].tolist())
        self.by_events, self.by_content = (
            sparse.csr_array(tuple(state[f"{name}_{part}"] for part in _CSR_PARTS), 2 * state["order"].shape)
            for name in ("by_events", "by_content")
        )

    def _by_content(self) -> sparse.csr_array:
        config = self.config
        fields = (config.text_fields, config.attribute_fields, config.attribute_delimiter)
        words = neighbours.words_of(self.catalogue.rows, *fields)
        return neighbours.by_words(words, config.neighbours, self.popularity.ranks)

    def _chosen_weights(self, measure: Measure | None) -> tuple[float, float]:
        """Try one weight at a time. Of equally good ones, the smaller wins."""
        contents, bridges = (
            (given,) if given is not None else _WEIGHTS_TRIED if measure else (_WEIGHT_UNTRIED,)
            for given in (self.config.content_weight, self.config.bridge_weight)
        )
        best = contents[0], bridges[0]
        if measure and len(contents) * len(bridges) > 1:
            quality = cache(lambda weights: measure(partial(self._top_k, weights)))
            best = max(((each, best[1]) for each in contents), key=quality)
            best = max(((best[0], each) for each in bridges), key=quality)
        return best

    def _top_k(
        self,
        weights: tuple[float, float],
        histories: Ragged[Indices],
        k: int,
        excluded: Ragged[Indices] | None,
    ) -> Lists:
        (content_weight, bridge_weight), count, ranks = weights, self.config.neighbours, self.popularity.ranks
        decay = self.config.history_decay if self.is_ordered else np.inf
        histories = histories.keep(spread(histories.lengths)[1] < _DECAYS_READ * decay)
        recency = np.exp(-spread(histories.lengths)[1] / decay).astype(np.float32)
        # With 64-bit indices here, SciPy would convert the model's own indices in every product.
        indices, offsets = histories.values.astype(np.int32), histories.offsets.astype(np.int32)
        had = sparse.csr_array((recency, indices, offsets), (len(histories), len(ranks)))

        def scores(block: slice) -> sparse.csr_array:
            sources = had[block]
            if not (content_weight or bridge_weight):
                return sources @ self.by_events
            alike = sources @ self.by_content
            if bridge_weight:
                sources = sources + bridge_weight * largest(alike, count, ranks)
            return sources @ self.by_events + content_weight * alike

        entries = count * (2 * histories.lengths.astype(np.int64) + count * bool(bridge_weight))
        return self.popularity.best_in_blocks(scores, entries.clip(max=len(ranks)), k, excluded)
