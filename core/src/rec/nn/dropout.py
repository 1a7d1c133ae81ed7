"""Dropout that draws its random numbers quickly on a CPU."""

import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """On a CPU, one draw of 64 bits decides four units, so the share dropped is a multiple of 1 / 65,536."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        is_ours = self.training and input.is_cpu and 0 < dropped < _LEVELS
        if not is_ours or self.inplace or torch.compiler.is_compiling():
            return super().forward(input)
        words = torch.empty((input.numel() + 3) // 4, dtype=torch.int64, device=input.device)
        draws = words.random_(-(1 << 63), None).view(torch.int16)[: input.numel()].view(input.shape)
        scales = draws.float().ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
        return (input * scales).to(input.dtype)
