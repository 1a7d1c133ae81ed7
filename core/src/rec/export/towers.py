"""What the export of a retrieval model adds: its catalogue, and each tower alone."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import pyarrow as pa
import torch
from safetensors.torch import load_file
from torch import Tensor

from rec.data.retrieval import RetrievalColumns
from rec.data.towers import TowerParser
from rec.errors import RecError
from rec.export.format import ITEM_IDS, ITEM_VECTORS
from rec.features.item_index import ItemIndex
from rec.model.approximate import Clusters
from rec.model.network import Network
from rec.model.towers import MatchNetwork
from rec.parsing.batch import Batch
from rec.parsing.parser import DataParser

Tower = Literal["user", "item"]


class Towers:
    def __init__(
        self,
        folder: Path,
        config: RetrievalColumns,
        parser: DataParser,
        network: Network,
        device: torch.device,
    ) -> None:
        assert isinstance(parser, TowerParser)
        assert isinstance(network, MatchNetwork)
        self.config, self._network, self._device = config, network, device
        self.parsers: dict[Tower, DataParser] = {"user": parser.users, "item": parser.items}
        with pa.OSFile(str(folder / ITEM_IDS)) as file:  # Its other columns serve only a warm start.
            items = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[0]))
            self.item_ids: pa.Array = items.get_batch(0).column(0)
        self.item_vectors = load_file(folder / ITEM_VECTORS)["vectors"].to(device)

    @cached_property
    def places(self) -> ItemIndex:
        return ItemIndex(self.item_ids, self.parsers["item"].conventions)

    @cached_property
    def clusters(self) -> Clusters:
        return Clusters(self.item_vectors)

    @torch.no_grad()
    def vectors(self, tower: Tower, batch: Batch) -> Tensor:
        """[rows, interests, dim], for a batch of that tower's parser. An item has one interest."""
        network, batch = self._network, batch.to(self._device)
        vectors = network.user_vectors(batch) if tower == "user" else network.item_vectors(batch).unsqueeze(1)
        if not vectors.isfinite().all():
            remedy = "Look for extreme values among the numbers in the input."
            raise RecError(f"some {tower}s' vectors are NaN or infinite", remedy=remedy)
        return vectors
