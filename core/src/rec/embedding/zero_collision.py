"""Zero-collision tables: TorchRec's maps from hashed ids to rows of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rec.embedding.tables import Table
from rec.features.spec import ZchConfig
from rec.parsing.batch import Batch
from rec.parsing.containers import KeyedLists, Lists
from rec.runtime.installation import require_torchrec
from rec.runtime.world import World

ID_MAPS = "id_maps."
"""The prefix of their state among saved tensors."""


class IdMap:
    """One table's map. Every rank holds it whole, so its rows mean the same under any sharding."""

    def __init__(self, table: Table, config: ZchConfig, device: torch.device) -> None:
        self.table = table
        self._config, self._interval, self._device = config, config.eviction_interval, device
        # TorchRec's own history is never saved, and drops what exceeds a size guessed from the first batch.
        self._pending: list[Tensor] = []

    @cached_property
    def _module(self) -> Any:
        """Made when first used, since a network is also built to learn whether its tables would fit."""
        with torch.inference_mode(False):  # An evaluation may come before training.
            require_torchrec()
            from torchrec.modules import mc_modules

            return mc_modules.MCHManagedCollisionModule(
                self._config.zch_size, self._device, _policy(self._config), self._interval
            )

    def rows_of(self, ids: Tensor) -> Tensor:
        """What TorchRec's `remap` gives, but without its masks, which wait for a GPU."""
        known, rows = self._module._mch_sorted_raw_ids, self._module._mch_remapped_ids_mapping
        ids = ids.to(self._device)
        places = torch.searchsorted(known[:-1], ids)
        return torch.where(known[places] == ids, rows[places], self._config.zch_size - 1)

    def observe(self, ids: Tensor) -> Tensor | None:
        """Note one step's ids. When an interval ends, admit new ids, and give the rows that changed hands."""
        self._pending.append(ids.to(self._device, non_blocking=True))
        if len(self._pending) < self._interval:
            return None
        self._module._init_history_buffers(_one_bag(max(self._pending, key=len)))
        # Admission may be random, and every rank's copy must admit the same ids.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(int(self._module._current_iter_tensor))
            for step in self._pending:
                self._module.profile(_one_bag(step))
        self._pending = []
        evicted: Tensor | None = self._module.evict()
        return evicted

    def state(self) -> dict[str, Tensor]:
        sizes = torch.tensor([len(step) for step in self._pending], dtype=torch.int64)
        pending = torch.cat([torch.empty(0, dtype=torch.int64, device=self._device), *self._pending])
        return {**self._module.state_dict(), "pending_ids": pending, "pending_sizes": sizes}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self._module.load_state_dict({name: state[name] for name in self._module.state_dict()})
        sizes = state["pending_sizes"].tolist()
        self._pending = list(state["pending_ids"].to(self._device).split(sizes)) if sizes else []


class IdMaps:
    """The maps of all of a model's zero-collision tables."""

    def __init__(self, tables: Sequence[Table], device: torch.device) -> None:
        self.by_table = {table.name: IdMap(table, table.zch, device) for table in tables if table.zch}
        self._by_feature = {
            spec.name: each for each in self.by_table.values() for spec in each.table.features
        }

    def remap(self, batch: Batch) -> Batch:
        if not self.by_table:
            return batch
        return replace(
            batch, sparse_features={key: self._remap(ids) for key, ids in batch.sparse_features.items()}
        )

    def observe(self, batch: Batch, world: World, on_eviction: Callable[[Table, Tensor], None]) -> None:
        """Show each map the ids of all ranks, so that the copies stay equal."""
        for each in self.by_table.values():
            ids = batch.all_ids
            own = torch.cat([ids[feature.name].values() for feature in each.table.features]).cpu()
            if (evicted := each.observe(torch.cat(world.gather(own)))) is not None:
                on_eviction(each.table, evicted)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{ID_MAPS}{name}.{key}": value
            for name, each in self.by_table.items()
            for key, value in each.state().items()
        }

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        for name, each in self.by_table.items():
            each.load_state({key: saved[f"{ID_MAPS}{name}.{key}"] for key in each.state()})

    def _remap(self, ids: KeyedLists) -> KeyedLists:
        values, offsets = ids.values().clone(), ids.offset_per_key()
        for index, name in enumerate(ids.keys()):
            if name in self._by_feature:
                own = slice(offsets[index], offsets[index + 1])
                values[own] = self._by_feature[name].rows_of(values[own])
        return ids.with_values(values)


def _one_bag(ids: Tensor) -> dict[str, Any]:
    return {"ids": Lists(ids, lengths=torch.tensor([len(ids)], device=ids.device)).to_torchrec()}


def _policy(config: ZchConfig) -> Any:
    from torchrec.modules import mc_modules

    parameter = config.admission_parameter
    admit = {
        "all": None,
        "average": mc_modules.average_threshold_filter,
        "dynamic": partial(mc_modules.dynamic_threshold_filter, threshold_skew_multiplier=parameter or 10.0),
        "probabilistic": partial(
            mc_modules.probabilistic_threshold_filter, per_id_probability=parameter or 0.01
        ),
    }[config.admission]
    if config.policy == "lfu":
        return mc_modules.LFU_EvictionPolicy(admit)
    by_age = (
        mc_modules.LRU_EvictionPolicy if config.policy == "lru" else mc_modules.DistanceLFU_EvictionPolicy
    )
    return by_age(config.decay_exponent, admit)
