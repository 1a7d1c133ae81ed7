"""The layers that turn dense features into vectors."""

from urllib.parse import quote

from torch import Tensor, nn
from torch.nn import functional

from rec.features.spec import FeatureSpec
from rec.features.vectors import NumberVectorConfig


class AutoDis(nn.Module):
    """A soft choice among learned buckets, each with a vector (Guo et al., 2021)."""

    def __init__(self, width: int, dim: int, config: NumberVectorConfig) -> None:
        super().__init__()
        self._config = config
        self.hidden = nn.Linear(width, config.buckets, bias=False)
        self.logits = nn.Linear(config.buckets, config.buckets, bias=False)
        self.vectors = nn.Linear(config.buckets, dim, bias=False)
        nn.init.xavier_normal_(self.hidden.weight)
        nn.init.xavier_normal_(self.logits.weight)
        nn.init.normal_(self.vectors.weight)

    def forward(self, numbers: Tensor) -> Tensor:
        hidden = functional.leaky_relu(self.hidden(numbers))
        logits = self.logits(hidden) + self._config.residual * hidden
        vectors: Tensor = self.vectors((logits / self._config.temperature).softmax(1))
        return vectors


def layer_for(spec: FeatureSpec) -> nn.Module:
    """The flag of a missing number is one more input, so a missing number learns a vector of its own."""
    assert spec.number_vector is not None
    config, dim = spec.number_vector
    if config.type == "autodis":
        return AutoDis(spec.dense_width, dim, config)
    layer = nn.Linear(spec.dense_width, dim, bias=False)
    nn.init.xavier_normal_(layer.weight)
    return layer


def layer_name(name: str) -> str:
    """A module's name for a feature or a group, whose own may hold a dot or be that of a method."""
    return f"of_{quote(name, safe='').replace('.', '%2E')}"
