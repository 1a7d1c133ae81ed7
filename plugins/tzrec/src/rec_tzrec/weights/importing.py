"""A checkpoint of TorchEasyRec as the weights of a converted job, and their export."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from rec import BaseTask, NetworkTask, RecError
from rec.task import export_weights
from rec_tzrec.convert.job import Conversion
from rec_tzrec.weights.encoders import ENCODERS
from rec_tzrec.weights.inputs import map_inputs
from rec_tzrec.weights.map import Plan, WeightMap
from rec_tzrec.weights.models import MAPS
from rec_tzrec.weights.saved import SavedWeights
from rec_tzrec.weights.tables import map_tables


class ImportedWeights(Mapping[str, Tensor]):
    """The tensors of an export, by name. The layers are held, and a table is read when it is asked for.

    Making one checks that the checkpoint and the model fit each other.
    """

    def __init__(self, conversion: Conversion, task: BaseTask, saved: SavedWeights) -> None:
        if conversion.model_key not in MAPS:
            raise RecError(f"rec cannot read the weights of {conversion.model_key}", where="--checkpoint")
        self._task, self._saved = task, saved
        self.plan = Plan(saved, {})
        self._table_shapes: dict[str, tuple[int, int]] = {}
        self._map(conversion)
        self._layers: dict[str, Tensor] = {}
        if problems := list(self._problems()):
            raise saved.misfit(problems)

    def __getitem__(self, name: str) -> Tensor:
        return self._layers[name] if name in self._layers else self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.plan.recipes)

    def __len__(self) -> int:
        return len(self.plan.recipes)

    def export(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            parts = {name: Path(scratch, str(index)) for index, name in enumerate(self.plan.parts)}
            for name, write in self.plan.parts.items():
                parts[name].mkdir()
                write(parts[name])
            export_weights(self._task, self, folder, step=self._saved.step, parts=parts)

    def _map(self, conversion: Conversion) -> None:
        task, groups, model = self._task, conversion.draft.groups, None
        if isinstance(task, NetworkTask):
            network = task.create_network(nn.Identity(), torch.device("cpu"))
            self.plan.built, model = network.layer_state() | network.id_maps.state(), network.head.model
        weights = WeightMap(self.plan, task, conversion.draft.model_config, model)
        if isinstance(task, NetworkTask):
            weights.keep("/losses")
            weights.keep("/label_scales")
            self._table_shapes = map_tables(weights, task.layout.tables, groups)
            map_inputs(weights, groups)
            for index, sequence in enumerate(task.job.model.sequences):
                if map_encoder := ENCODERS.get(sequence.encoder.type):
                    map_encoder(weights.under(f"sequence_encoders.{index}", groups.encoder_sources[index]))
        for source in groups.unused_encoders:
            weights.drop(source)
        weights.drop("_train_metric_modules")  # Their running values.
        MAPS[conversion.model_key](weights)

    def _problems(self) -> Iterator[str]:
        plan, keys = self.plan, set(self._saved.keys)
        for name, recipe in plan.recipes.items():
            if missing := [key for key in recipe.keys if key not in keys]:
                yield from (f"it lacks model.{key}" for key in missing)
            elif name.startswith("tables."):
                if self._saved.shape(key := recipe.keys[0]) != self._table_shapes[key]:
                    yield self._misshapen(recipe.keys, f"the config gives {list(self._table_shapes[key])}")
            else:
                yield from self._make_layer(name)
        yield from (f"model.{key} is left over" for key in self._saved.keys if key not in plan.used)
        yield from (f"it has nothing for rec's {name}" for name in plan.built if name not in plan.recipes)

    def _make_layer(self, name: str) -> Iterator[str]:
        keys, built = self.plan.recipes[name].keys, self.plan.built[name]
        try:
            made = self._make(name)
        except (RuntimeError, IndexError, ValueError):  # A transform was given shapes that it cannot take.
            made = None
        if made is None or made.shape != built.shape:
            yield self._misshapen(keys, f"the config gives {list(built.shape)} for rec's {name}")
        else:
            self._layers[name] = made.to(built.dtype).clone(memory_format=torch.contiguous_format)

    def _make(self, name: str) -> Tensor:
        recipe = self.plan.recipes[name]
        return recipe.make(*map(self._saved.read, recipe.keys))

    def _misshapen(self, keys: Sequence[str], wanted: str) -> str:
        shapes = ", ".join(f"model.{key} has shape {list(self._saved.shape(key))}" for key in keys)
        return f"{shapes}, but {wanted}"
