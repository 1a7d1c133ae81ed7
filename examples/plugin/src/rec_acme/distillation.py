"""A task of our own: ranking in which a student also learns a teacher's scores (Hinton et al., 2015)."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from pydantic import Field

import rec
from rec.task import Target
from rec_acme.model import BiInteraction


class Student(BiInteraction):
    """A `bi_interaction` model that is trained by distillation."""

    task = "distillation"


class Distillation(rec.JobBlock):
    """What a student learns besides the labels. Its export leaves this out, and so needs no teacher."""

    teacher: rec.Location
    """The export of a ranking model. It may read columns that the student does not."""
    share: float = Field(0.5, gt=0, le=1)
    """The share of the loss that is measured against the teacher's scores. The rest is against the labels."""

    def check_job(self, job):
        if job.model.component.task != "distillation":
            raise rec.RecError(f"{job.model.type} learns from no teacher", remedy="Use the model `student`.")


@dataclass(frozen=True, kw_only=True)
class TaughtTarget(Target):
    """The job's loss, taken once with the labels and once with the teacher's scores in their place."""

    teacher_scores: Callable[[rec.Batch], torch.Tensor]
    share: float

    def total_loss(self, outputs, batch):
        scores = self.teacher_scores(batch).to(outputs.device)
        taught = super().total_loss(outputs, replace(batch, labels=batch.labels | {self.label: scores}))
        return self.share * taught + (1 - self.share) * super().total_loss(outputs, batch)


class DistillationTask(rec.RankingTask):
    """Ranking, with a teacher that scores each training batch."""

    requires = (*rec.RankingTask.requires, "distillation")
    resume_keys = ("distillation.teacher", "distillation.share")

    def validate(self):
        super().validate()
        (target,) = self.create_targets()
        if target.loss.kind == "classes" or target.loss.grouping_key:
            remedy = "Use one that takes any number as a label, such as binary_cross_entropy."
            raise rec.RecError("this loss cannot take a teacher's score", where="loss", remedy=remedy)

    def create_targets(self):
        (target,) = super().create_targets()
        if self.job.distillation is None:  # This is the job of an export.
            return [target]
        plain = {field.name: getattr(target, field.name) for field in fields(target)}
        return [TaughtTarget(**plain, teacher_scores=self._scores, share=self.job.distillation.share)]

    def kept_columns(self, rows):
        own = super().kept_columns(rows)
        return [*own, *self._teacher.inputs] if rows == "train" else own

    @cached_property
    def _teacher(self):
        """It is opened only for training, so evaluating or exporting a student needs no teacher."""
        teacher = rec.load_model(self.job.distillation.teacher)
        kind = self.create_targets()[0].loss.kind
        if [target.loss.kind for target in teacher.targets] != [kind]:
            raise rec.RecError(
                f"the teacher does not predict one {kind}, as the student does",
                where="distillation.teacher",
                remedy="Train both with the same kind of loss.",
            )
        return teacher

    def _scores(self, batch):
        return torch.tensor(self._teacher.predict(batch.kept_columns)["score"].to_numpy())
