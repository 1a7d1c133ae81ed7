"""The task of two-tower and sequential models."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from rec import (
    BaseReader,
    Batch,
    Catalogue,
    Checkpoint,
    DataParser,
    Export,
    ExportedModel,
    FeatureRows,
    FeatureSpec,
    Job,
    Layout,
    NetworkTask,
    ReaderConfig,
    RecError,
    SequentialModel,
)
from rec.task import (
    Floats,
    Measurement,
    Network,
    Rows,
    Side,
    WarmSource,
    open_network,
    parser_options,
    save_tensors,
)
from rec_models.retrieval.base import CatalogueTask
from rec_models.retrieval.catalogue import ITEMS, load_items
from rec_models.retrieval.earlier_items import earlier_items
from rec_models.retrieval.export_measuring import EvaluationItems
from rec_models.retrieval.exported import ITEM_VECTORS, TowerExport
from rec_models.retrieval.measurement import VectorMeasurement
from rec_models.retrieval.network import MatchNetwork, catalogue_vectors
from rec_models.retrieval.parsers import TowerParser
from rec_models.retrieval.sampling import require_cut_histories, sampling_parser
from rec_models.retrieval.several_items import item_by_item
from rec_models.retrieval.sides import (
    check_seen_delimiter,
    check_towers,
    history_of,
    item_histories,
    seen_delimiters,
    sides_of,
)

logger = logging.getLogger(__name__)


class RetrievalTask(CatalogueTask, NetworkTask):
    """Learns a vector for each user and each item, and recommends by their dot product."""

    network_class = MatchNetwork

    exports_catalogue = True
    """Weights that were trained elsewhere may come without items. Their export only scores pairs."""

    _earlier: pa.Table | None = None
    """The items of a resumed run or of a warm start, which keep their order."""

    @cached_property
    def sides(self) -> dict[str, Side]:
        """The tower of each feature."""
        return sides_of(self.job)

    @property
    def towers(self) -> TowerParser:
        """The parsers of users and of items, without labels."""
        towers = self.parser("predict")
        assert isinstance(towers, TowerParser)
        return towers

    @cached_property
    def seen_delimiter(self) -> str:
        of_features = (
            None if self.config.has_own_delimiter else next(iter(seen_delimiters(self.job).values()), None)
        )
        return of_features or self.config.item_id_delim

    @property
    def learned_history(self) -> str | None:
        return self.job.model.history[0] if issubclass(self.job.model.component, SequentialModel) else None

    def learned_history_columns(self) -> dict[str, str] | None:
        if not self.learned_history:  # Other models predict only a row's own item.
            return None
        return item_histories(self.job, self.sides) if self.job.data.fg_mode in ("dag", "normal") else {}

    def validate(self) -> None:
        super().validate()
        check_towers(self.job, self.towers, self.layout)
        check_seen_delimiter(self.job)
        if self.job.export.network:
            what = "a retrieval model has no portable network"
            raise RecError(what, where="export.network", remedy="Remove it. Use the export's item vectors.")
        if self.learned_history and not getattr(self.config, "mask_own_item", True):
            what = "a sequential model always masks the item that it predicts"
            raise RecError(what, where="retrieval.mask_own_item", remedy="Remove it.")
        if self.create_targets()[0].loss.grouping_key:
            what = "a retrieval loss compares a row's item with its negatives, and not with other rows"
            raise RecError(what, where="loss", remedy="Remove its grouping_key.")

    def read_catalogue(self) -> Catalogue:
        return self.load_catalogue(
            self.config, self.towers.item_columns, self.towers.number_columns, self._earlier
        )

    def restore(self, read: Callable[[str], bytes | None]) -> None:
        super().restore(read)
        needs_items = isinstance(self.job, Job) and not self.config.items and "catalogue" not in vars(self)
        if needs_items and (saved := read(ITEMS)):
            self._earlier = load_items(saved)

    def start_from(self, source: WarmSource) -> None:
        self._earlier = earlier_items(self, source)

    def create_parser(self, **options: Any) -> TowerParser:
        return TowerParser(self.job.features, self.sides, **parser_options(self.job, self.fitted), **options)

    def create_layout(self, specs: Sequence[FeatureSpec], **options: Any) -> Layout:
        options |= {"history": history_of(self.job), "item_groups": self.job.model.component.item_groups}
        return super().create_layout(specs, sides=self.sides, **options)

    def loader_parser(self, rows: Rows, weight_fields: Sequence[str]) -> DataParser:
        if rows == "train":
            require_cut_histories(self)
            return sampling_parser(self)
        towers = super().loader_parser(rows, weight_fields)
        assert isinstance(towers, TowerParser)
        return towers.users

    def blank_batch(self) -> Batch:
        return self.towers.blank

    def first_rows(
        self, source: ReaderConfig, columns: Sequence[str], limit: int | None, as_text: Collection[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        return super().first_rows(source, columns, limit, [*as_text, self.config.item_id_field])

    def training_rows(self, columns: Sequence[str], limit: int | None) -> Iterator[pa.RecordBatch]:
        """The columns of a row's item come from where training takes them."""
        if self.config.own_item_features == "row":
            of_items = [name for name in columns if name in self.towers.item_columns]
            if of_items and self.config.several_items:
                read = list(dict.fromkeys([*columns, self.config.item_id_field]))
                for listed in self.first_rows(self.job.data.train, read, limit, of_items):
                    yield item_by_item(listed, self.config, of_items)
            else:
                yield from super().training_rows(columns, limit)
            return
        items = self.catalogue
        own = [name for name in columns if name not in items.rows.column_names]
        for listed in super().training_rows([*own, items.id_field], limit):
            rows = item_by_item(listed, self.config)
            found = items.take(items.index.find(rows[items.id_field]))
            yield pa.record_batch({name: (rows if name in own else found)[name] for name in columns})

    def shared_scales(self, specs: Sequence[FeatureSpec]) -> dict[str, str]:
        """A history's items are compared with the catalogue's, so both need one scale."""
        if not self.learned_history:
            return {}
        return dict(zip(self.job.model.history, self.create_layout(specs).groups["item"], strict=True))

    def feature_rows(self, limit: int) -> dict[str, FeatureRows]:
        towers, items = self.create_parser(), self.catalogue.rows.slice(0, limit)
        found = self.rows_by_source(towers.sides.needed_by(list(self.sides)), towers.users.features, limit)
        return found | {"the catalogue": FeatureRows(towers.items.features, lambda _: items.to_batches())}

    def check_encoding(self, reader: BaseReader, columns: Collection[str] | None = None) -> None:
        if not (items := self.config.items) or self.job.data.fg_mode not in ("none", "bucketize"):
            super().check_encoding(reader, columns)
            return
        # A row's item id only finds the item in the catalogue.
        super().check_encoding(reader, {*reader.columns} - {self.config.item_id_field})
        names = self.catalogue.rows.column_names
        super().check_encoding(items.component(items, columns=names, text_columns=names), names)

    def create_measurement(self, network: Network, device: torch.device, step: int) -> Measurement:
        assert isinstance(network, MatchNetwork)
        items = catalogue_vectors(network, self.towers.items, self.catalogue.rows, device)
        return VectorMeasurement(self, self._popularity_if_readable(), step, items)

    def _popularity_if_readable(self) -> Floats | None:
        """With a table of items, `rec eval` and `rec export` work without the training rows."""
        try:
            return self.popularity
        except RecError as error:
            logger.warning("The most popular items are not measured, as data.train cannot be read: %s", error)
            return None

    def export(self, checkpoint: Checkpoint, folder: Path) -> Mapping[str, Any]:
        """The items' vectors come from the tables as they were just written, in their precision."""
        entries, cpu = super().export(checkpoint, folder), torch.device("cpu")
        if not self.exports_catalogue:
            return entries
        network, items = open_network(self, folder, entries["tables"], cpu), self.catalogue
        assert isinstance(network, MatchNetwork)
        vectors = catalogue_vectors(network, self.towers.items, items.rows, cpu)
        if len(broken := (~vectors.isfinite().all(1)).nonzero()):
            item = items.rows[items.id_field][int(broken[0])].as_py()
            raise RecError(
                f"the vector of the item {item!r} is NaN or infinite",
                remedy="Look for extreme values among its features, or train with a lower rate.",
            )
        save_tensors({"vectors": vectors}, folder / ITEM_VECTORS)
        self.item_table.save(folder)
        EvaluationItems(self._popularity_if_readable(), self.eval_sample).save(folder)
        return entries

    def prepared_files(self) -> dict[str, bytes]:
        return super().prepared_files() if self.exports_catalogue else NetworkTask.prepared_files(self)

    def open(self, export: Export) -> ExportedModel:
        return TowerExport(self, export)
