"""The floor of training on `clicks`, its MLP alone in plain fp32 torch: bare_mlp.py STEPS."""

import sys
import time

import torch
from torch import nn

BATCH_SIZE = 8192
WIDTH = 26 * 16 + 13


def main(steps: int) -> None:
    layers = [nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    # Tables would need the gradient of the input.
    inputs, labels = torch.randn(BATCH_SIZE, WIDTH, requires_grad=True), torch.rand(BATCH_SIZE, 1).round()

    def train(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            inputs.grad = None
            nn.functional.binary_cross_entropy_with_logits(model(inputs), labels).backward()
            optimizer.step()
        return steps * BATCH_SIZE / (time.perf_counter() - start)

    train(3)
    print(f"{train(steps):.0f} rows/s")


if __name__ == "__main__":
    main(int(sys.argv[1]))
