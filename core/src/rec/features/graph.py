"""From the `features` of a job to the operators that an engine runs."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from rec.config.base import ComponentConfig
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.config import Conventions, FeatureConfig
from rec.features.fitted import Fitted, apply_fitted


@runtime_checkable
class _GroupConfig(Protocol):
    """The options of a type that stands for several features, as `sequence` does."""

    def members(self) -> list[FeatureConfig]: ...


def flatten(configs: Iterable[ComponentConfig]) -> list[FeatureConfig]:
    """Each feature's options, with a group replaced by its members."""
    flat: list[FeatureConfig] = []
    for config in configs:
        if isinstance(config, FeatureConfig):
            flat.append(config)
        elif isinstance(config, _GroupConfig):
            flat += config.members()
        else:
            remedy = "Derive it from rec.FeatureConfig."
            raise RecError(f"the Config of the type {config.type!r} is not a feature's", remedy=remedy)
    return flat


def build_features(
    configs: Iterable[ComponentConfig], fitted: Fitted | None = None, conventions: Conventions = "rec"
) -> list[BaseFeature]:
    """Build the features in the job's order, stubs included, and give each its state from `fitted`."""
    features = []
    for config in flatten(configs):
        try:
            feature: BaseFeature = config.component(config.with_conventions(conventions))
        except RecError as error:
            raise error.within(f"feature {config.name!r}") from None
        if fitted and config.name in fitted:
            apply_fitted(feature, fitted[config.name])
        features.append(feature)
    return features
