"""A reader and a parser, joined."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rec.io.reader import ALL_COLUMNS, BaseReader, ReaderConfig
from rec.loading.long_histories import HistoryShortener
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.runtime.world import World


class BaseDataset(IterableDataset[Batch]):
    """Batches from one source. A subclass usually sets only `reader_cls`."""

    reader_cls: ClassVar[type[BaseReader]]

    def __init__(
        self,
        source: ReaderConfig,
        parser: DataParser,
        *,
        batch_size: int,
        keep: Sequence[str] | Literal["ALL_COLUMNS"] = (),
        world: World = World(),  # noqa: B008
    ) -> None:
        """`keep` names the input columns that batches carry along as they were read."""
        self.parser = parser
        self.batch_size = batch_size
        self.world = world
        self._keep = None if keep == ALL_COLUMNS else list(dict.fromkeys(keep))
        reader_cls: type[BaseReader] = getattr(self, "reader_cls", None) or source.component
        # Told the job's names, a reader lists the columns under them, however its header spells them.
        kept = (
            reader_cls(source, text_columns=parser.columns).schema.names if self._keep is None else self._keep
        )
        # A kept column goes to the output as it was written, so a format without types must not guess one.
        text = {*parser.text_columns, *set(kept).difference(parser.label_fields, parser.sample_weight_fields)}
        columns = [*kept, *parser.columns] if self._keep is None else [*parser.columns, *kept]
        numbers = {name: pa.string() if name in kept else pa.float64() for name in parser.number_columns}
        self.reader = reader_cls(
            source, columns=list(dict.fromkeys(columns)), text_columns=text, number_columns=numbers
        )
        # A subclass's own parsing may need all of a history.
        if type(self).parse is BaseDataset.parse:
            whole = [*kept, *parser.label_fields, *parser.sample_weight_fields]
            self.reader.shorten = HistoryShortener(parser.features, parser.engine.fg_mode, whole)

    def get_worker_info(self) -> tuple[int, int]:
        """This reader's index and the number of readers, over ranks and a torch DataLoader's workers."""
        worker = get_worker_info()
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        return self.world.rank * count + index, self.world.size * count

    def parse(self, rows: pa.RecordBatch) -> dict[str, torch.Tensor]:
        """Rows to tensors. A loader calls this from several threads, or in its worker processes."""
        return self.parser.parse(rows)

    def to_batch(self, rows: pa.RecordBatch, tensors: dict[str, torch.Tensor]) -> Batch:
        batch = self.parser.to_batch(tensors)
        if self._keep is None:
            batch.kept_columns = rows
        elif self._keep:
            batch.kept_columns = rows.select(self._keep)
        return batch

    def __iter__(self) -> Iterator[Batch]:
        """This reader's share, in source order."""
        for rows in self.reader.to_batches(self.batch_size, world=World(*self.get_worker_info())):
            yield self.to_batch(rows, self.parse(rows))
