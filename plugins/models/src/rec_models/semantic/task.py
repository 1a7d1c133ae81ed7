"""What the tasks of semantic ids share: rows without labels, each of which must have a vector."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from rec import DataParser, FeatureTask, RecError
from rec.task import Columns, Sides, parser_options
from rec_models.semantic.codebooks import GROUP
from rec_models.semantic.quality import directions


class CodeTask(FeatureTask):
    @classmethod
    def completed(cls, job: Any) -> Any:
        return job if "loss" in job.model_fields_set else job.model_copy(update={"loss": None})

    def validate(self) -> None:
        job = self.job
        for key, value in {
            "metrics": job.metrics,
            "train.metrics": job.train.metrics,
            "data.label_fields": job.data.label_fields,
            "data.sample_weight_fields": job.data.sample_weight_fields,
        }.items():
            if value:
                raise RecError(f"this has no effect on {job.model.type}", where=key, remedy="Remove it.")
        if job.data.train.is_endless:
            remedy = "Read the source only up to its current end."
            raise RecError("the codes would never stop changing", where="data.train", remedy=remedy)
        super().validate()

    @property
    def metric_directions(self) -> Mapping[str, bool | None]:
        return directions(len(self.job.model.codebook))

    def unscaled_features(self) -> list[str]:
        """Scaling would change which vectors are near each other."""
        return [spec.name for spec in self.parser("predict").specs]

    def create_parser(self, **options: Any) -> DataParser:
        return self._parser_of(self.job.features, options)

    def parser_without(self, names: Collection[str]) -> DataParser:
        """A parser that does not need the columns of these features, unless other features do."""
        whole = self.parser("predict")
        wanted = [spec.name for spec in whole.specs if spec.name not in names]
        needed = Sides(whole.features, self.job.data.fg_mode).needed_by(wanted)
        return self._parser_of([feature.config for feature in needed], {}) if names else whole

    def _parser_of(self, features: Sequence[Any], options: Mapping[str, Any]) -> DataParser:
        parser = _VectorParser(features, **parser_options(self.job, self.fitted), **options)
        parser.pairs = pairs = getattr(self.job.model, "contrastive", None)
        others = [*pairs.partner, pairs.flag] if pairs else []
        unlisted = [spec.name for spec in parser.specs if spec.name not in others]
        parser.coded = self.job.feature_groups.get(GROUP, unlisted)
        return parser


class _VectorParser(DataParser):
    """Refuses a missing vector, which would otherwise get the codes of a vector of zeros."""

    coded: Sequence[str] = ()
    pairs: Any = None

    def parse(self, columns: Columns) -> dict[str, Tensor]:
        tensors = super().parse(columns)
        flags = tensors.get(f"{self.pairs.flag}.values") if self.pairs else None
        for spec in (spec for spec in self.specs if spec.embedding is None and not spec.is_sequence):
            is_bad = ~tensors[f"{spec.name}.values"].isfinite()
            if spec.name not in self.coded:
                if flags is None or spec.name not in self.pairs.partner:
                    continue
                is_bad = is_bad & (flags > 0.5)  # Only a pair needs a partner.
            if is_bad.any():
                raise RecError(
                    "a row's vector is missing or not finite, so it has no codes",
                    where=f"feature {spec.name!r}",
                    remedy="Leave such rows out, or give the feature a default_value.",
                )
        return tensors
