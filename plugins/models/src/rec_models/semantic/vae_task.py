"""Training RQ-VAE in the gradient loop, with the rows' own vectors in place of labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rec import BaseLoss, Batch, Embedded, Export, NetworkTask
from rec.task import Head, Network, NetworkExport, Outputs, Target
from rec_models.semantic.exported import CodeExport
from rec_models.semantic.quality import CodeMeasurement
from rec_models.semantic.task import CodeTask
from rec_models.semantic.vae import RQVAE


class _GivenLoss(BaseLoss):
    """The model's one output is its loss."""

    scales_labels = False

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]

    def per_row(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs[:, 0]


class _Reconstruction(Target):
    def labels(self, batch: Batch) -> Tensor:
        return torch.zeros(batch.size)


class _CodeHead(Head):
    model: RQVAE

    def embed(self, batch: Batch, pending: Sequence[Any]) -> Embedded:
        return Embedded(self.layout, batch, self.arrived(pending), self.model)

    def forward(self, batch: Batch, pending: Sequence[Any]) -> Outputs:
        with self.in_training_precision():
            passes = self.model.predict(features := self.embed(batch, pending))
        losses = self.model.reconstruction_losses(features, passes)
        return Outputs([losses.unsqueeze(1)], features.with_labels(), passes)


class _CodeNetwork(Network):
    head_class = _CodeHead
    head: _CodeHead

    @torch.no_grad()
    def vectors(self, batch: Batch) -> Tensor:
        batch = self.id_maps.remap(batch)
        return self.head.model.vectors(self.head.embed(batch, self.lookups(batch)))

    def for_metrics(self, batch: Batch) -> list[Tensor]:
        codes = self.head.model.encode(vectors := self.vectors(batch)).codes
        return [codes, vectors, self.head.model.decode(codes)]


class VAETask(CodeTask, NetworkTask):
    """Trains `rq_vae` by gradient descent, and gives each item its semantic id."""

    takes = ("features", "feature_groups", "train")
    network_class = _CodeNetwork

    def create_targets(self) -> list[Target]:
        return [_Reconstruction("", "", _GivenLoss(None))]

    def create_measurement(self, network: Network, device: torch.device, step: int) -> CodeMeasurement:
        return CodeMeasurement(self.job, step)

    def open(self, export: Export) -> CodeExport:
        opened = NetworkExport(self, export)
        network, layout = opened.network, self.layout
        assert isinstance(network, _CodeNetwork)
        # Coding an item needs no partner. The look-ups expect the ids of every table, though.
        coded = {name for names in layout.groups.values() for name in names}
        spare = [x for x in RQVAE.reads(self.job.model) if x not in coded and not layout.specs[x].embedding]

        def vectors(batch: Batch) -> Tensor:
            return network.vectors(batch if opened.device.type == "cpu" else batch.to(opened.device))

        model = CodeExport(self, export, self.parser_without(spare), network.head.model, vectors)
        model.count_unknown = opened.count_unknown  # type: ignore[method-assign]
        return model
