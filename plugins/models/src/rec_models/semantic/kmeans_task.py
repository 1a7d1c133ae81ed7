"""Fitting RQ-KMeans on a sample of the training rows."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file
from torch import Tensor

from rec import Batch, Checkpoint, Embedded, Evaluation, Export, Layout, RecError, Run, World
from rec.task import Target, save_tensors, usable_memory
from rec_models.semantic.codebooks import GROUP, vectors_of, width_of
from rec_models.semantic.exported import CodeExport
from rec_models.semantic.kmeans import RQKMeans, fit_codebooks
from rec_models.semantic.quality import CodeMeasurement
from rec_models.semantic.task import CodeTask

logger = logging.getLogger("rec.models")

PART, _FILE = "codebooks", "codebooks.safetensors"
_COPIES_OF_THE_SAMPLE = 5


def save_codebooks(codebooks: Sequence[Tensor], folder: Path) -> None:
    """Fill the folder of the task's one saved part."""
    save_tensors({str(level): each.contiguous() for level, each in enumerate(codebooks)}, folder / _FILE)


class KMeansTask(CodeTask):
    """Fits `rq_kmeans`. It reads the training rows once, and keeps only a sample of them in memory."""

    takes = ("features", "feature_groups")

    def validate(self) -> None:
        super().validate()
        job = self.job
        for key in (key for key in ("shuffle", "drop_remainder") if getattr(job.data, key)):
            raise RecError(
                f"this has no effect on {job.model.type}", where=f"data.{key}", remedy="Remove it."
            )
        for spec in (spec for spec in self.parser("predict").specs if spec.number_vector):
            where, remedy = f"features.{spec.name}.number_vector", "Remove it, or use rq_vae."
            raise RecError("k-means learns no vectors for numbers", where=where, remedy=remedy)
        if not self.width:
            remedy = "Give it a raw feature, such as a content embedding. Only rq_vae learns vectors for ids."
            raise RecError("k-means needs numbers, and there are none", where="features", remedy=remedy)
        if self._sample_size < max(job.model.codebook):
            what = f"a codebook of {max(job.model.codebook):,} entries needs at least as many rows"
            raise RecError(what, where="model.sample_size", remedy="Raise it.")

    def create_targets(self) -> list[Target]:
        return []

    @property
    def shuffles(self) -> bool:
        return False

    @property
    def layout(self) -> Layout:
        groups = RQKMeans.groups(self.job.model)
        return Layout(self.parser("predict").specs, groups, self.job.feature_groups, 1)

    @property
    def width(self) -> int:
        """The width of an item's vector."""
        return width_of(layout := self.layout, layout.groups[GROUP])

    def fit(self, run: Run) -> None:
        # Encoded rows go with what was fitted when they were encoded. Raw ones may have changed since.
        self.prepare(save=True, anew=self.job.data.fg_mode in ("dag", "normal"))
        if unused := self.layout.unused:
            logger.warning("The model does not use these features: %s", ", ".join(unused))
        run.part(PART, self._fit_into)

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        model, loader = self._load(checkpoint.part(PART) / _FILE), self.loader(rows, world)
        measurement = CodeMeasurement(self.job, checkpoint.step)
        with closing(loader.batches()) as batches:
            for batch in batches:
                codes = model.encode(vectors := self._vectors(batch)).codes
                measurement.add(batch, [codes, vectors, model.decode(codes)])
        return measurement.result(rows, loader)

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        shutil.copyfile(checkpoint.part(PART) / _FILE, folder / _FILE)

    def open(self, export: Export) -> CodeExport:
        return CodeExport(self, export, self.parser("predict"), self._load(export.file(_FILE)), self._vectors)

    @property
    def _sample_size(self) -> int:
        model = self.job.model
        return int(model.sample_size or model.rows_per_entry * max(model.codebook))

    def _vectors(self, batch: Batch) -> Tensor:
        layout = self.layout
        return vectors_of(Embedded(layout, batch, []), layout, layout.groups[GROUP])

    def _load(self, file: Path) -> RQKMeans:
        tensors = load_file(file)
        return RQKMeans(self.job.model, [tensors[str(level)] for level in range(len(tensors))])

    def _fit_into(self, folder: Path) -> None:
        model, generator = self.job.model, torch.Generator().manual_seed(self.job.seed)
        if len(sample := self._sample(generator)) < max(model.codebook):
            raise RecError(
                f"{len(sample):,} rows are too few for a codebook of {max(model.codebook):,} entries",
                where="data.train",
                remedy="Make model.codebook smaller.",
            )
        logger.info("Fitting %d codebook(s) on %s rows.", len(model.codebook), f"{len(sample):,}")
        save_codebooks(fit_codebooks(sample, model, model, generator), folder)

    def _sample(self, generator: torch.Generator) -> Tensor:
        """Each row draws a number, and those with the highest are a fair sample."""
        size, room = self._sample_size, usable_memory() // (4 * self.width * _COPIES_OF_THE_SAMPLE)
        blocks, draws, held = [torch.empty(0, self.width)], [torch.empty(0, dtype=torch.float64)], 0

        def keep_highest() -> None:
            kept = torch.cat(draws).topk(min(size, held))
            blocks[:], draws[:] = [torch.cat(blocks)[kept.indices]], [kept.values]

        with closing(self.loader("train").batches()) as batches:
            for batch in batches:
                blocks.append(self._vectors(batch))
                draws.append(torch.rand(batch.size, generator=generator, dtype=torch.float64))
                if min(size, held := held + batch.size) > room:
                    what = f"this machine's memory has room for a sample of {room:,} rows"
                    raise RecError(what, where="model.sample_size", remedy="Set it to that, or lower.")
                if held >= 2 * size:
                    keep_highest()
                    held = size
        keep_highest()
        return blocks[0]
