"""A parser of only some of a job's features, for a task whose batches have several data groups."""

from collections.abc import Sequence
from typing import Any

import torch

from rec.features.engine.wiring import Sides
from rec.parsing.parser import Columns, DataParser


class PartialParser(DataParser):
    """Parses the features `names` into one data group, from only the columns that they need."""

    def __init__(self, sides: Sides, names: Sequence[str], group: str, **options: Any) -> None:
        super().__init__([feature.config for feature in sides.needed_by(names)], **options)
        # These features may read others, which must be generated and then left out.
        self._hidden = tuple(f"{spec.name}." for spec in self.specs if spec.name not in names)
        self.specs = [spec for spec in self.specs if spec.name in names]
        self._collator = self._collator.narrowed(self.specs, group)

    def parse(self, columns: Columns) -> dict[str, torch.Tensor]:
        return {
            key: value for key, value in super().parse(columns).items() if not key.startswith(self._hidden)
        }
