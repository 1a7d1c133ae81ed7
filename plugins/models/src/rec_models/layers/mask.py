"""The instance-guided masks of MaskNet (Wang et al., 2021)."""

from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from rec.nn import MLP, Linear, MLPConfig


class MaskNetConfig(MLPConfig):
    """Mask blocks, and the options of the MLP that follows them."""

    hidden_units: list[PositiveInt] = [128, 64]
    """The width of each layer after the blocks."""
    structure: Literal["parallel", "serial"] = "parallel"
    """With `parallel`, every block masks the features. With `serial`, each masks the output of the previous
    block."""
    blocks: PositiveInt = 3
    """How many mask blocks there are."""
    block_units: PositiveInt = 64
    """The width of a block's output."""
    block_bias: bool = False
    """Whether a block's layer has a bias before its normalization. In the paper it has none."""
    mask_units: PositiveInt | None = None
    """The width of the hidden layer that computes a mask."""
    mask_ratio: PositiveFloat | None = None
    """Sets `mask_units` as a multiple of the width that is masked. If neither is set, the ratio is 1."""

    @model_validator(mode="after")
    def _check_mask_width(self) -> Self:
        if self.mask_units and self.mask_ratio:
            raise ValueError("set mask_units or mask_ratio, not both")
        return self


class MaskBlock(nn.Module):
    """Scales each of its values by a mask computed from the features, then applies one layer."""

    def __init__(self, width: int, features_width: int, config: MaskNetConfig) -> None:
        super().__init__()
        units = config.mask_units or max(1, int(width * (config.mask_ratio or 1)))
        self.mask = nn.Sequential(Linear(features_width, units), nn.ReLU(), Linear(units, width))
        self.hidden = nn.Sequential(
            Linear(width, config.block_units, bias=config.block_bias),
            nn.LayerNorm(config.block_units),
            nn.ReLU(),
        )

    def forward(self, values: Tensor, features: Tensor) -> Tensor:
        """[rows, width] and [rows, features_width] to [rows, block_units]."""
        hidden: Tensor = self.hidden(values * self.mask(features))
        return hidden


class MaskBlocks(nn.Module):
    """[rows, width] to [rows, self.width]: a layer norm, the blocks, and an MLP."""

    def __init__(self, width: int, config: MaskNetConfig) -> None:
        super().__init__()
        self.serial = config.structure == "serial"
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            MaskBlock(config.block_units if self.serial and index else width, width, config)
            for index in range(config.blocks)
        )
        self.top = MLP(config.block_units * (1 if self.serial else config.blocks), config)
        self.width = self.top.width

    def forward(self, features: Tensor) -> Tensor:
        values = self.norm(features)
        if self.serial:
            for block in self.blocks:
                values = block(values, features)
        else:
            values = torch.cat([block(values, features) for block in self.blocks], dim=1)
        top: Tensor = self.top(values)
        return top
