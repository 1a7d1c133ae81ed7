"""The parameter and embedding personalized network (Chang et al., 2023)."""

from collections.abc import Mapping

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from rec import Config, Embedded, GroupKind, Layout, MultiTaskRank, RecError
from rec.nn import MLP, MLPConfig
from rec_models.multi_task.towers import TowerTask, tower


class GateUnitConfig(Config):
    """Two layers that give a factor for each of another layer's units."""

    hidden_dim: PositiveInt | None = 64
    """The width of the gate's hidden layer. With `null`, it is as wide as the vector that the gate scales."""
    gamma: PositiveFloat = 2.0
    """The largest factor by which the gate can scale a unit."""


class PEPNet(MultiTaskRank):
    """A multi-task, multi-domain model whose gates adapt it to each row.

    The EPNet gate scales the features according to the domain. The PPNet gates scale each task's layers
    according to the user and the item.

    Feature groups: `deep`, `domain` (the input of EPNet), `prior` (the input of PPNet, such as the ids of
    user, item and author), and `domain_index` if there are several domains.
    """

    class Config(MLPConfig, MultiTaskRank.Config):
        """The options of each task's gated MLP, and of the gates."""

        hidden_units: list[PositiveInt] = [256, 128]
        """The width of each layer that PPNet gates."""
        epnet: GateUnitConfig | None = GateUnitConfig()
        """The gate on the features. `null` removes it, and the group `domain` with it."""
        ppnet: GateUnitConfig | None = GateUnitConfig()
        """The gate on each layer. `null` removes these gates, and the group `prior` with them."""
        num_domains: PositiveInt = 1
        """The number of domains. Each task has a tower for each domain, and the single number in the group
        `domain_index` selects the tower for a row."""
        tasks: list[TowerTask] = []  # type: ignore[assignment]
        """The tasks that the model predicts. By default, one for each of `data.label_fields`."""

    @classmethod
    def groups(cls, config: Config) -> dict[str, GroupKind]:
        groups = {"deep": GroupKind.FLAT}
        if config.epnet:
            groups["domain"] = GroupKind.FLAT
        if config.ppnet:
            groups["prior"] = GroupKind.FLAT
        if config.num_domains > 1:
            groups["domain_index"] = GroupKind.DENSE
        return groups

    def __init__(self, config: Config, inputs: Layout, outputs: Mapping[str, int]) -> None:
        super().__init__(config, inputs, outputs)
        _check(config, inputs)
        width = inputs.width("deep")
        self.same_as_shared = {
            group
            for group, names in inputs.groups.items()
            if names == inputs.groups["deep"] and not inputs.is_listed(group)
        }
        self.num_domains, self.has_prior = config.num_domains, config.ppnet is not None
        self.epnet = GateUnit(inputs.width("domain") + width, width, config.epnet) if config.epnet else None
        prior_width = inputs.width("prior") + width if config.ppnet else 0
        self.branches = nn.ModuleList(
            Branch(width, prior_width, config, task, outputs[task.name]) for task in config.tasks
        )

    def predict(self, features: Embedded) -> list[Tensor]:
        # The gates see the shared features, but do not train them.
        shared = features["deep"]
        if self.epnet:
            shared = shared * self.epnet(
                torch.cat([self._context(features, "domain"), shared.detach()], dim=1)
            )
        prior = (
            torch.cat([self._context(features, "prior"), shared.detach()], dim=1) if self.has_prior else None
        )
        domains = self._domains(features["domain_index"][:, :1]) if self.num_domains > 1 else None
        return [branch(shared, prior, domains) for branch in self.branches]

    def _context(self, features: Embedded, group: str) -> Tensor:
        """A group that the job leaves out is the shared features again."""
        return features[group].detach() if group in self.same_as_shared else features[group]

    def _domains(self, numbers: Tensor) -> Tensor:
        """[rows, 1] to [rows, domains], true at each row's."""
        domains = numbers == torch.arange(self.num_domains, device=numbers.device)
        if (strays := numbers[~domains.any(dim=1)]).numel():
            raise RecError(
                f"a row's domain is {strays[0].item():g}, and num_domains is {self.num_domains}",
                where="feature_groups.domain_index",
                remedy="Number the domains from 0, in a raw feature with no normalizer.",
            )
        return domains


class Branch(nn.Module):
    """One task: an MLP whose layers PPNet gates, then a tower for each domain."""

    def __init__(
        self, width: int, prior_width: int, config: PEPNet.Config, task: TowerTask, outputs: int
    ) -> None:
        super().__init__()
        self.layers = MLP(width, config)
        self.gates = nn.ModuleList(
            GateUnit(prior_width, units, config.ppnet) for units in config.hidden_units if config.ppnet
        )
        self.towers = nn.ModuleList(
            tower(self.layers.width, task.tower, outputs) for _ in range(config.num_domains)
        )

    def forward(self, hidden: Tensor, prior: Tensor | None, domains: Tensor | None) -> Tensor:
        """[rows, width], [rows, prior_width] and [rows, domains] to [rows, outputs]."""
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden) if prior is None else layer(hidden) * self.gates[depth](prior)
        # Every tower sees every row, so that each has a gradient on every rank, whatever its batch holds.
        by_domain = torch.stack([tower(hidden) for tower in self.towers], dim=1)
        return by_domain.squeeze(1) if domains is None else (by_domain * domains.unsqueeze(2)).sum(dim=1)


class GateUnit(nn.Module):
    """[rows, width] to [rows, units], between 0 and gamma."""

    def __init__(self, width: int, units: int, config: GateUnitConfig) -> None:
        super().__init__()
        self.gamma = config.gamma
        hidden = config.hidden_dim or units
        self.layers = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, units))

    def forward(self, values: Tensor) -> Tensor:
        return self.gamma * torch.sigmoid(self.layers(values))


def _check(config: PEPNet.Config, inputs: Layout) -> None:
    if config.ppnet and not config.hidden_units:
        remedy = "Give it a layer, or set ppnet: null."
        raise RecError("ppnet has no layer to gate", where="hidden_units", remedy=remedy)
    names = inputs.groups.get("domain_index", [])
    width = sum(inputs.specs[name].value_dim if name in inputs.specs else inputs.dim(name) for name in names)
    if config.num_domains > 1 and width != 1:
        raise RecError(
            f"the group 'domain_index' must hold one number, not {width}",
            where="num_domains",
            remedy="List the raw feature that numbers the domains under feature_groups.domain_index.",
        )
