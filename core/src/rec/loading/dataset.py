"""A reader and a parser, joined."""

import multiprocessing
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, get_worker_info

from rec.errors import RecError
from rec.io.reader import ALL_COLUMNS, BaseReader, ReaderConfig
from rec.io.stream.position import Position
from rec.loading.long_histories import HistoryShortener
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser
from rec.runtime.world import World

_IN_WORKERS = "Use torchdata's StatefulDataLoader, which keeps each worker's state, or num_workers=0."


class BaseDataset(IterableDataset[Batch]):
    """A torch `IterableDataset` that reads one source and yields a `Batch` at a time.

    A subclass usually sets only `reader_cls`. Without one, the dataset uses the reader that the source names.

    Examples:
        >>> from pathlib import Path
        >>> import rec
        >>> _ = Path("items.csv").write_text("item\\n3\\n7\\n5\\n")
        >>> parser = rec.DataParser.from_config([{"name": "item", "type": "id", "num_buckets": 10}])
        >>> dataset = rec.BaseDataset(rec.open_reader("items.csv").config, parser, batch_size=2)
        >>> [batch.size for batch in dataset]
        [2, 1]
    """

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
        self._loaded_by: int | None = None
        """The process that last loaded a state."""
        self._is_read_by_workers = multiprocessing.RawValue("b", False)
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
        """This reader's share, in source order: from its start, or from a state that was just loaded."""
        if not self.reader.will_resume:
            self.reader.load_state_dict({})  # Until the first batch, the state must not be the last pass's.
        elif self._loaded_by not in (None, os.getpid()):  # Its copy would resume anew in every epoch.
            raise RecError("a DataLoader's worker cannot take over the dataset's state", remedy=_IN_WORKERS)
        self._is_read_by_workers.value = get_worker_info() is not None
        batches = self.reader.to_batches(self.batch_size, world=World(*self.get_worker_info()))
        return (self.to_batch(rows, self.parse(rows)) for rows in batches)

    def state_dict(self) -> dict[str, Any]:
        """This reader's place after the last batch that it gave, as values that JSON can hold."""
        if self._is_read_by_workers.value and not get_worker_info():
            raise RecError("only the DataLoader's workers know how far they have read", remedy=_IN_WORKERS)
        return {"reader": list(self.get_worker_info()), "position": self.reader.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> None:
        """Make the next pass give just the rows that were left. A source that has changed is refused.

        `state` is this reader's own. With a list of the states of all readers, their number may change.
        """
        states = [] if not state else [state] if isinstance(state, Mapping) else list(state)
        if not all(isinstance(each, Mapping) and each.keys() == {"reader", "position"} for each in states):
            raise RecError("this is not the state of a dataset", remedy="Give what state_dict returned.")
        readers = sorted(tuple(each["reader"]) for each in states)
        if readers not in ([self.get_worker_info()], [(index, len(states)) for index in range(len(states))]):
            saved = ", ".join(f"{index} of {count}" for index, count in readers)
            raise RecError(
                "the state is that of reader {}, and this is reader {} of {}".format(
                    saved, *self.get_worker_info()
                ),
                remedy="Give each reader its own state, or a list of the states of all.",
            )
        positions = [Position.from_json(each["position"]) for each in states if each["position"]]
        if any(each.plan != positions[0].plan for each in positions):
            raise RecError("these states are of different sources", remedy="Give the states of one pass.")
        self.reader.load_state_dict(Position.merge(positions).to_json() if positions else {})
        self._loaded_by, self._is_read_by_workers.value = os.getpid(), False
