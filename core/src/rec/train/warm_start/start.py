"""Starting a new run from the weights of an earlier one."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rec.checkpoint.checkpoint import accessing
from rec.config.base import validate
from rec.embedding.tables import Table
from rec.embedding.zero_collision import ID_MAPS
from rec.errors import RecError
from rec.job.compare import job_record
from rec.model.encoder import SequenceConfig
from rec.model.layout import Layout
from rec.model.number_vectors import layer_name
from rec.runtime.files import write_whole
from rec.runtime.world import World
from rec.train.sharding import fill_rows, local_shards
from rec.train.task_state import carry_task_state
from rec.train.training_state import TrainingState
from rec.train.warm_start.base import WarmSource
from rec.train.warm_start.features import FeatureChanges
from rec.train.warm_start.flags import widened
from rec.train.warm_start.layers import Columns, MarkedFeatures, follow_inputs, layers_of, rearranged
from rec.train.warm_start.source import open_source

if TYPE_CHECKING:
    from rec.task.network import NetworkTask

logger = logging.getLogger(__name__)

SUMMARY = "warm_start.txt"
_KEY = "train.warm_start"
Plan = dict[str, Columns | dict[str, torch.Tensor] | None]
"""For each layer to load: its moved columns, or its widened tensors, or None if it stays as it was."""

_HEADINGS = ("Loaded", "Grown", "Rearranged", "Fresh", "Left behind", "Changed since", "Optimizer state")


class WarmStart:
    """Every rank makes one, and calls `load_into`."""

    def __init__(self, location: str, world: World) -> None:
        self._location, self._world = location, world
        try:
            with accessing(location):
                self.source = open_source(location, world)
        except RecError as error:
            error.remedy = error.remedy or "Restore it from a copy, or name another checkpoint or export."
            raise error.within(_KEY) from None
        self.fitted = self.source.fitted

    def load_into(self, training: TrainingState, task: "NetworkTask") -> None:
        """Replace the initial weights by the source's, wherever those still mean the same."""
        job, path = task.job, self._location.removeprefix("file://")
        if "://" not in path and Path(path).resolve().is_relative_to(Path(job.model_dir).resolve()):
            raise RecError(
                f"{path} lies in this run's own model_dir, whose files the run replaces",
                where=_KEY,
                remedy="Give the new run another model_dir.",
            )
        with accessing(self._location), torch.no_grad(), torch.random.fork_rng(devices=[]):
            summary = _Transfer(self.source, training, task).run()
        self._world.from_leader(lambda: write_whole(Path(job.model_dir, SUMMARY), summary))
        if self._world.is_leader:
            logger.info("%s", summary.rstrip())


class _Transfer:
    """All ranks decide alike, from the two jobs alone, and each fills the shards that it holds."""

    def __init__(self, source: WarmSource, training: TrainingState, task: "NetworkTask") -> None:
        job = task.job
        self._source, self._training, self._task, self._job = source, training, task, job
        self._record = job_record(job)
        self._changes = FeatureChanges(source, job, task.fitted)
        self._specs_before = {spec.name: spec for spec in self._changes.specs_before()}
        self._layout: Layout = training.network.head.layout
        self._outputs = max(task.loss.outputs for task in training.network.targets)
        self._notes: dict[str, list[str]] = {heading: [] for heading in _HEADINGS}

    def run(self) -> str:
        source, notes = self._source, self._notes
        shared = [table for table in self._training.tables if table.key in source.shapes]
        for table in shared:
            self._require_same_ids(table)
        kept = [name for name in self._layout.specs if self._is_kept(name)]
        if not shared and not kept:
            raise RecError(
                f"{source.description} shares no table and no feature with this model",
                where=_KEY,
                remedy="Tables are matched by embedding_name, or else by name. Check the path, or unset it.",
            )
        self._load_tables(shared)
        self._load_id_maps(shared)
        self._load_accumulators(shared)
        self._load_layers(kept)
        notes["Left behind"] += [
            f"feature {name}" for name in self._specs_before if name not in self._layout.specs
        ]
        notes["Changed since"] += [change for name in kept for change in self._changes.of_reading(name)]
        notes["Changed since"] += [
            f"the options of the {key}"
            for key in ("model", "loss")
            if source.job.get(key) != self._record.get(key)
        ]
        lines = [f"Warm start from {source.description}. Steps, schedules and the data start anew."]
        for heading, entries in notes.items():
            lines += [f"{heading}:", *(f"  {entry}" for entry in entries)] if entries else []
        return "\n".join(lines) + "\n"

    def _users_before(self, table: Table) -> dict[str, int | None]:
        """The source's features with a table of this name, and its embedding_dim."""
        return {
            name: spec.embedding.dim
            for name, spec in self._specs_before.items()
            if spec.embedding and spec.embedding.table == table.name
        }

    def _spare_before(self, table: Table) -> int:
        embedding = self._specs_before[next(iter(self._users_before(table)))].embedding
        return embedding.spare_rows if embedding else 0

    def _rows_kept(self, table: Table) -> int:
        """The rows that stay in their place. A spare row is the last one, so it moves if the table grows."""
        rows, spare = self._source.shapes[table.key][0], self._spare_before(table)
        return rows if (rows, spare) == (table.rows, _spare_rows(table)) else rows - spare

    def _require_same_ids(self, table: Table) -> None:
        users, rows = self._users_before(table), self._source.shapes[table.key][0]
        first, dim = next(iter(users.items()))
        names = [feature.name for feature in table.features]
        reasons = [self._changes.of_meaning(name, name if name in users else first) for name in names]
        reasons += [
            "its embedding_dim differs" if dim != table.dim else None,
            "it has shrunk" if table.rows - _spare_rows(table) < rows - self._spare_before(table) else None,
        ]
        if reason := next(filter(None, reasons), None):
            raise RecError(
                f"the table {table.name!r} has {rows:,} rows of {dim} in the source and {table.rows:,} rows "
                f"of {table.dim} here, and its old rows cannot be kept: {reason}",
                where=_KEY,
                remedy=f"Undo that, or give {' and '.join(names)} a new embedding_name to start afresh.",
            )

    def _is_kept(self, name: str) -> bool:
        """Whether the layers will get from a feature what they got in the source."""
        if not (then := self._specs_before.get(name)):
            return False
        now = self._layout.specs[name]
        if then.number_vector != now.number_vector:
            return False
        if now.number_vector and then.dense_width != now.dense_width:
            return False
        if then.embedding and now.embedding:
            table = now.embedding.table
            return then.embedding.table == table and f"tables.{table}" in self._source.shapes
        if reason := self._changes.of_meaning(name, name):
            self._notes["Changed since"].append(f"{reason}, so {name} counts as a new feature")
        return not (reason or then.embedding or now.embedding) and then.value_dim == now.value_dim

    def _load_tables(self, shared: list[Table]) -> None:
        weights, shapes = self._training.weights(), self._source.shapes
        for table in self._training.tables:
            if table not in shared:
                self._notes["Fresh"].append(f"table {table.name}: {table.rows:,} rows")
                continue
            rows, columns = self._rows_kept(table), self._columns_kept(table)
            self._fill(weights[table.key], table.key, rows, columns)
            if (saved := shapes[table.key][0]) < table.rows:
                self._notes["Grown"].append(f"table {table.name}: {saved:,} to {table.rows:,} rows")
            else:
                self._notes["Loaded"].append(f"table {table.name}: {rows:,} rows")
            if rows < saved and _spare_rows(table):
                spare, device = torch.zeros(1, table.width), self._training.device
                self._source.fill(spare[:, :columns], table.key, [saved - 1, 0])
                fill_rows(weights[table.key], torch.tensor([table.rows - 1], device=device), spare.to(device))
            if columns < table.dim + table.first_order:
                self._notes["Fresh"].append(f"the first-order weights of table {table.name}")
        self._notes["Left behind"] += [
            f"table {key.removeprefix('tables.')}"
            for key in sorted(shapes)
            if key.startswith("tables.") and key not in weights
        ]

    def _columns_kept(self, table: Table) -> int:
        """First-order weights belong to a loss's outputs. Where a table had none, it has zero padding."""
        columns = table.dim + table.first_order
        then, now = (job.get("loss", {}) for job in (self._source.job, self._record))  # A job may have none.
        fits = then.get("type") == now.get("type") and (self._outputs == 1 or then == now)
        return columns if fits and columns <= self._source.shapes[table.key][1] else table.dim

    def _fill(self, tensor: Any, name: str, rows: int, columns: int) -> None:
        for shard, offsets in local_shards(tensor):
            ends = (max(end - start, 0) for start, end in zip(offsets, (rows, columns), strict=False))
            if (part := shard[tuple(map(slice, ends))]).numel():
                self._source.fill(part, name, offsets)

    def _load_id_maps(self, shared: list[Table]) -> None:
        for table in filter(lambda table: table.zch, shared):
            id_map, prefix = self._training.network.id_maps.by_table[table.name], f"{ID_MAPS}{table.name}."
            state = id_map.state()
            # Ids that await admission belong to the source's steps. Another policy has other counters.
            for key in state:
                if not key.startswith("pending") and prefix + key in self._source.shapes:
                    state[key] = self._source.read(prefix + key)
            id_map.load_state(state)
            self._notes["Loaded"].append(f"the zero-collision map of table {table.name}")

    def _load_accumulators(self, shared: list[Table]) -> None:
        """Without its sums, Adagrad would move each trained weight by the whole learning rate at once.

        Other state, such as Adam's moments, is bound to the step count, and is soon learned again.
        """
        kind = self._source.job.get("train", {}).get("sparse_optimizer", {}).get("type")
        state, carried = self._training.optimizers.state(), []
        for table in shared if kind == self._job.train.sparse_optimizer.type else ():
            name = f"optimizer.sum.{table.key}"
            if name in self._source.shapes and table.trainable:
                carried.append(table.name)
                if name in state:
                    self._fill(state[name], name, self._rows_kept(table), self._columns_kept(table))
        if carried:
            note = f"{kind}'s accumulators are kept for the old rows of {', '.join(carried)}; all else is new"
        else:
            note = "all is new" if kind else "all is new: an export has none"
        self._notes["Optimizer state"].append(note)

    def _load_layers(self, kept: list[str]) -> None:
        model = self._training.network.head.model
        plan, otherwise = self._plan_layers(kept)
        for layer, names in layers_of(model).items():
            title, module = f"layer {layer or type(model).__name__}", model.get_submodule(layer)
            if layer not in plan:
                is_known = all(f"model.{name}" in self._source.shapes for name in names)
                self._notes["Fresh"].append(f"{title}: {otherwise if is_known else 'it is new'}")
                continue
            tensors = {name.rpartition(".")[2]: self._source.read(f"model.{name}") for name in names}
            if (columns := plan[layer]) is None:
                self._notes["Loaded"].append(title)
            elif isinstance(columns, dict):
                tensors = columns
                self._notes["Rearranged"].append(f"{title}: widened for the flags of missing numbers")
            else:
                tensors, new = rearranged(module, tensors, columns), columns.count(None)
                self._notes["Rearranged"].append(f"{title}: {len(columns) - new} inputs kept, {new} new")
            module.load_state_dict(tensors, strict=False)
        if plan:
            head, source = self._training.network.head, self._source
            self._notes["Loaded"] += carry_task_state(head, self._job, source.job, source.shapes, source.read)
        present = {f"model.{name}" for name in model.state_dict()}
        self._notes["Left behind"] += [
            f"tensor {name.removeprefix('model.')}"
            for name in sorted(self._source.shapes)
            if name.startswith("model.") and name not in present
        ]

    def _plan_layers(self, kept: list[str]) -> tuple[Plan, str]:
        """The layers to load, and why any others start afresh."""
        layout, job, outputs, saved = self._layout, self._job, self._outputs, self._source.job
        if (kind := saved["model"]["type"]) != job.model.type:
            return {}, f"the source is a {kind}"
        then, now = (
            [task["name"] for task in each["model"].get("tasks", ())] for each in (saved, self._record)
        )
        if any(old != new for old, new in zip(then, now, strict=False)):
            return {}, f"the source's tasks are {', '.join(then)}, in that order"
        try:
            groups = {key: names for key, names in saved["feature_groups"].items() if key in layout.kinds}
            sequences = validate(list[SequenceConfig], saved["model"].get("sequences", []), job.registry)
            specs = list(self._specs_before.values())
            before = Layout(specs, layout.kinds, groups, outputs, sequences, layout.sides, layout.history)
            encoders = self._kept_encoders(before, kept)
            kept = [*kept, *encoders]
            as_before = {name for name in kept if before.dim(name) == layout.dim(name)}
            if before.groups == layout.groups and all(
                set(names) <= as_before for names in layout.groups.values()
            ):
                return dict.fromkeys(
                    self._saved_layers(self._training.network.head.model)
                ), "its shape changed"
            former = self._task.create_model(before)
            plan: Plan = {}
            plan |= follow_inputs(
                former,
                MarkedFeatures(before, outputs, kept, "before"),
                self._task.create_model(layout),
                MarkedFeatures(layout, outputs, kept, "now"),
                [layer for layer in self._saved_layers(former) if not layer.startswith("sequence_encoders.")],
            )
            prefixes = (*encoders.values(), *self._kept_input_layers(before, kept))
            plan |= {
                layer: None
                for layer in self._saved_layers(self._training.network.head.model)
                if f"{layer}.".startswith(prefixes)
            }
            is_kept = all(set(names) <= set(kept) for names in layout.groups.values())
            if before.groups == layout.groups and is_kept and not self._keeps_every_layer(plan):
                plan = self._plan_for_flags(before) or plan
        except Exception as error:  # A plugin's model may refuse the former features in any way.
            reason = f"the model could not be run on the source's features ({type(error).__name__}: {error})"
            logger.warning("No layer is warm-started, since %s", reason)
            return {}, reason
        return plan, "its shape or its inputs changed"

    def _keeps_every_layer(self, plan: Plan) -> bool:
        return plan.keys() >= layers_of(self._training.network.head.model).keys()

    def _plan_for_flags(self, before: Layout) -> Plan:
        """Empty unless the flags of missing numbers explain every changed shape."""
        model, source = self._task.create_model(self._layout), self._source
        saved = {
            name: source.read(key) for name in model.state_dict() if (key := f"model.{name}") in source.shapes
        }
        if not (tensors := widened(model, saved, before, self._layout, self._outputs)):
            return {}
        return {
            layer: {name.rpartition(".")[2]: tensors[name] for name in names}
            if any(tensors[name].shape != saved[name].shape for name in names)
            else None
            for layer, names in layers_of(model).items()
        }

    def _kept_encoders(self, before: Layout, kept: list[str]) -> dict[str, str]:
        """The histories that are encoded as they were, each with the prefix of its encoder's layers."""
        return {
            name: f"sequence_encoders.{index}."
            for index, (name, sequence) in enumerate(self._layout.sequences.items())
            if name in before.sequences
            and before.sequences[name].model_dump() == sequence.model_dump()
            and {*sequence.query, *sequence.history} <= set(kept)
            and before.encoder_inputs(sequence) == self._layout.encoder_inputs(sequence)
        }

    def _kept_input_layers(self, before: Layout, kept: list[str]) -> list[str]:
        """The prefixes of the kept features' number vectors, and of the dropout of unchanged groups."""
        groups = [
            group
            for group, names in self._layout.groups.items()
            if names == before.groups[group] and set(names) <= set(kept)
        ]
        vectors = [f"number_vectors.{layer_name(name)}." for name in kept]
        return vectors + [f"group_dropouts.{layer_name(group)}." for group in groups]

    def _saved_layers(self, model: torch.nn.Module) -> list[str]:
        """Those whose every tensor the source has, in the same shape."""
        state = model.state_dict()
        return [
            layer
            for layer, names in layers_of(model).items()
            if all(self._source.shapes.get(f"model.{name}") == tuple(state[name].shape) for name in names)
        ]


def _spare_rows(table: Table) -> int:
    return max(spec.embedding.spare_rows for spec in table.features if spec.embedding)
