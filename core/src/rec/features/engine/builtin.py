"""The engine that runs each feature's own operator."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import pyarrow as pa

from rec.columns.column import ArrowColumn
from rec.columns.ragged import Ragged
from rec.columns.rows import RowCells
from rec.columns.text import Mask
from rec.columns.values import Values
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.engine.base import BaseEngine, FeatureData, Generated, feature_data
from rec.features.engine.shortcuts import Shortcut, decoding_shortcut, generating_shortcut
from rec.features.engine.steps import Decode, Generate, Workspace

T = TypeVar("T")


class BuiltinEngine(BaseEngine):
    """Computes features with NumPy and compiled kernels, each once and after those that it depends on."""

    applies_default_scaling = True

    def __init__(self, config: Any, features: Sequence[BaseFeature], **options: Any) -> None:
        super().__init__(config, features, **options)
        sources = self._wiring.sources
        self._steps: dict[str, Decode | Generate] = {}
        for feature in self.features:
            if (name := feature.config.name) in sources:
                try:
                    self._steps[name] = self._step(feature)
                except RecError as error:
                    raise error.within(f"feature {name!r}") from None
        self._stages = self._wiring.stages(spec.name for spec in self.specs)
        readers = Counter(source.name for inputs in sources.values() for source in inputs)
        self._shared = {name for name, count in readers.items() if count > 1}
        self._scalings = {feature.config.name: feature.default_scaling for feature in self.features}
        self._shortcuts = self._find_shortcuts()

    def run(self, columns: Mapping[str, ArrowColumn], mask: Mask | None = None) -> Generated:
        done = self._take_shortcuts(columns)
        if len(done) == len(self.specs):
            return Generated(done, {})
        workspace = Workspace(columns, mask, self._shared, self.conventions)
        stages = [[name for name in stage if name not in done] for stage in self._stages]
        out_of_range = self._finish(stages, workspace)
        outputs = workspace.outputs
        return Generated(
            {
                spec.name: done.get(spec.name)
                or feature_data(spec, *outputs[spec.name], self._scalings[spec.name])
                for spec in self.specs
            },
            out_of_range,
            workspace.unknown,
        )

    def unscaled(self, columns: Mapping[str, ArrowColumn], names: Sequence[str]) -> dict[str, RowCells]:
        workspace = Workspace(columns, None, self._shared, self.conventions)
        self._finish(self._wiring.stages(names), workspace)
        return {name: workspace.outputs[name] for name in names}

    def operate(self, columns: Mapping[str, ArrowColumn]) -> dict[str, RowCells]:
        names = [spec.name for spec in self.specs]
        return self._unfinished(columns, names, normalize=True)

    def raw_values(
        self, columns: Mapping[str, ArrowColumn], names: Iterable[str]
    ) -> dict[str, Ragged[Values]]:
        """What these features' normalizers and bucketizers are given. Only what they need is run."""
        found = self._unfinished(columns, list(names), normalize=False)
        return {name: cells for name, (cells, _) in found.items()}

    def columns_of(self, names: Iterable[str]) -> list[str]:
        """The columns that these features read, directly or through others."""
        return self._wiring.columns_of(names)

    def _step(self, feature: BaseFeature) -> Decode | Generate:
        if self.fg_mode == "none":
            return Decode(feature, self.multival_sep)
        sources = self._wiring.sources[feature.config.name]
        return Generate(feature, sources, operates=self.fg_mode != "bucketize", training=self.training)

    def _find_shortcuts(self) -> dict[str, tuple[str, Shortcut]]:
        """Find each feature's column and shortcut. A feature that another reads must run in full."""
        sources, found = self._wiring.sources, {}
        read = {source.name for inputs in sources.values() for source in inputs if source.kind == "feature"}
        for feature in self.features:
            if (name := feature.config.name) in read or feature.config.stub_type:
                continue
            if feature.default_scaling:
                continue
            if sources[name][0].name in self._shared:  # Steps cut such a column once for all its readers.
                continue
            if isinstance(step := self._steps[name], Decode):
                shortcut = decoding_shortcut(feature, step.decoder, self.multival_sep)
            else:
                shortcut = generating_shortcut(feature, step.encoder, sources[name][0])
            if shortcut:
                found[name] = sources[name][0].name, shortcut
        return found

    def _take_shortcuts(self, columns: Mapping[str, ArrowColumn]) -> dict[str, FeatureData]:
        def take(name: str) -> FeatureData | None:
            column, shortcut = self._shortcuts[name]
            array = columns[column]
            if isinstance(array, pa.ChunkedArray) and array.num_chunks == 1:
                array = array.chunk(0)
            return shortcut(array) if isinstance(array, pa.Array) and len(array) else None

        results = self._map(take, list(self._shortcuts))
        return {name: data for name, data in zip(self._shortcuts, results, strict=True) if data}

    def _finish(self, stages: list[list[str]], workspace: Workspace) -> dict[str, int]:
        """Put these features' outputs in `workspace`, and count their ids outside a table."""

        def run(step: Decode | Generate) -> tuple[RowCells, int]:
            output, count = step.run(workspace)
            workspace.count(output)
            return output, count

        out_of_range = {}
        for stage in stages:
            for name, (output, count) in self._each(stage, run).items():
                workspace.outputs[name] = output
                if count:
                    out_of_range[name] = count
        return out_of_range

    def _unfinished(
        self, columns: Mapping[str, ArrowColumn], names: list[str], *, normalize: bool
    ) -> dict[str, RowCells]:
        if self.fg_mode == "none":
            raise RecError("fg_mode: none reads ids, not the values behind them", remedy="Set fg_mode: dag.")
        workspace = Workspace(columns, None, self._shared, self.conventions)
        inputs = (source for name in names for source in self._wiring.sources[name])
        self._finish(self._wiring.stages(s.name for s in inputs if s.kind == "feature"), workspace)

        def prepare(step: Generate) -> RowCells:
            values, items = step.operate(workspace)
            values = step.encoder.cut(values)
            return RowCells(step.encoder.normalize(values) if normalize else values, items)

        return self._each(names, prepare)

    def _each(self, names: list[str], work: Callable[[Any], T]) -> dict[str, T]:
        """Do `work` on each feature's step. If several fail, the first in `names` raises its error."""
        return dict(zip(names, self._map(partial(self._with_feature_in_errors, work), names), strict=True))

    def _map(self, work: Callable[[str], T], names: list[str]) -> Iterable[T]:
        spread = _pool(os.getpid(), self.threads).map if self.threads > 1 and len(names) > 1 else map
        return spread(work, names)

    def _with_feature_in_errors(self, work: Callable[[Any], T], name: str) -> T:
        try:
            return work(self._steps[name])
        except RecError as error:
            where = f"feature {name!r}"
            if columns := self._wiring.columns_of([name]):
                where += f", column {' or '.join(map(repr, columns))}"
            raise error.within(where) from None


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Each process gets its own pool, since a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix=f"rec-fg-{process}")
