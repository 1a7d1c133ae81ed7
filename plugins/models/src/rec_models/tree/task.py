"""The task of a model that scores a user against the nodes of a tree."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from rec import (
    BaseModel,
    Batch,
    Catalogue,
    Checkpoint,
    DataParser,
    Embedded,
    Evaluation,
    Export,
    ExportedModel,
    FeatureSpec,
    Job,
    Layout,
    NetworkTask,
    RecError,
    World,
)
from rec.task import (
    Floats,
    Int64s,
    Measurement,
    Network,
    Rows,
    SetRows,
    Side,
    Sides,
    Target,
    build_features,
    parser_options,
)
from rec_models.retrieval.config import RetrievalColumns
from rec_models.retrieval.export_measuring import EvaluationItems
from rec_models.retrieval.item_table import ItemTable
from rec_models.retrieval.measurement import ListMeasurement
from rec_models.retrieval.sampling import report_lacking_items, require_cut_histories
from rec_models.retrieval.search import ItemLists
from rec_models.retrieval.sides import check_seen_delimiter
from rec_models.retrieval.towers import RetrievalTask
from rec_models.tree.building import balanced_tree, clustered_order, given_tree, sorted_order
from rec_models.tree.config import TreeConfig
from rec_models.tree.exported import PairExport, TreeExport
from rec_models.tree.pairs import Nodes, users_of
from rec_models.tree.sampling import LABEL, PairParser, PairTarget
from rec_models.tree.search import Beam, scorer
from rec_models.tree.tree import TREE, Tree

logger = logging.getLogger(__name__)

_ITEMS_AT_A_TIME = 16384
_TAKEN = {*RetrievalColumns.model_fields, "items", "attr_fields", "attr_delimiter", "softmax"}
"""The keys of `retrieval` that a tree takes. The others are about the negatives of two towers."""


class TreeNetwork(Network):
    def for_metrics(self, batch: Batch) -> list[Tensor]:
        """Evaluation rows hold only users. Their pairs are made and scored during the search."""
        return []


class TreeMeasurement(ListMeasurement):
    def __init__(
        self, task: "TreeTask", popularity: Floats | None, step: int, network: Network, device: torch.device
    ) -> None:
        super().__init__(task, popularity, step)
        self._beam = Beam.of(task.tree, task.job.tree.beam, self.selection.allowed)
        self._network, self._device, self._nodes = network, device, task.nodes

    def best(
        self, batch: Batch, predictions: Sequence[Tensor], seen: ItemLists | None, own: Int64s | None
    ) -> Int64s:
        search = self._beam.search(scorer(self._network, self._device, self._nodes, batch), seen)
        return self.selection.best(search, batch.size, min(self.depth, self._beam.tree.item_count))[0]


class TreeTask(RetrievalTask):
    """Learns at each level of a tree which node leads to a user's item, and recommends by beam search.

    The tree may be rebuilt before an epoch, so each checkpoint holds the tree that belongs to its weights.
    """

    # Users and items are parsed separately, as for two towers, and then paired.

    network_class = TreeNetwork  # type: ignore[assignment]
    resume_keys: ClassVar = (*RetrievalTask.resume_keys, "tree.branching", "tree.sort_by", "tree.edges")
    measuring_keys: ClassVar = (*RetrievalTask.measuring_keys, "tree.beam")
    saved_names: ClassVar = (*RetrievalTask.saved_names, TREE)

    _tree: Tree | None = None

    @classmethod
    def completed(cls, job: Any) -> Any:
        super().completed(job)  # The job keeps its default loss, which is one for pairs.
        return job if job.tree else job.model_copy(update={"tree": TreeConfig()})

    @cached_property
    def sides(self) -> dict[str, Side]:
        """Whether each feature is the user's, or a node's."""
        config, features = self.config, build_features(self.job.features)
        sides, found = Sides(features, self.job.data.fg_mode), dict[str, Side]()
        of_items = self._tree.rows.column_names if self._tree else getattr(config, "attr_fields", ())
        for name in (feature.config.name for feature in features if not feature.config.stub_type):
            # A bare column counts as the item's, unless it cannot be.
            columns = {*sides.columns([name], "item")} - {config.user_id_field, config.seen_field}
            is_users = columns.isdisjoint([config.item_id_field, *(of_items or columns)])
            found[name] = "user" if is_users else sides.of(name)
        return found

    def validate(self) -> None:
        NetworkTask.validate(self)
        check_seen_delimiter(self.job)
        job, config, loss = self.job, self.config, self.create_targets()[0].loss
        for name in (name for name, side in self.sides.items() if side == "cross"):
            remedy = "Remove it. Crosses belong in a ranking model."
            raise RecError("this reads both the user and the item", where=f"features.{name}", remedy=remedy)
        if config.item_id_field in self.towers.users.columns:
            what = f"a feature of the user reads {config.item_id_field!r}, which is what must be predicted"
            raise RecError(what, where="features", remedy=f"Let it read item:{config.item_id_field}.")
        if not any(spec.embedding for spec in self._item_specs):
            remedy = f"Add an id feature that reads item:{config.item_id_field}."
            raise RecError(
                "the model reads no feature that gives an item a vector", where="features", remedy=remedy
            )
        if loss.grouping_key or loss.outputs != {"probability": 1, "classes": 2}.get(loss.kind):
            remedy = "Remove it, or choose one for two classes without a grouping_key."
            raise RecError("each pair of a user and a node is labelled 0 or 1", where="loss", remedy=remedy)
        unused = {
            f"retrieval.{key}": getattr(config, key) != field.default
            for key, field in type(config).model_fields.items()
            if key not in _TAKEN
        } | {"retrieval.softmax": config.softmax == "full", "export.network": job.export.network}
        for feature in self.towers.items.features:
            unused[f"features.{feature.config.name}.use_mask"] = (
                feature.config.use_mask and job.data.sample_mask_prob
            )
        for key in (key for key, is_set in unused.items() if is_set):
            raise RecError(f"{job.model.type} does not take this", where=key, remedy="Remove it.")
        if job.tree.edges and not config.items:
            remedy = "Set retrieval.items to a table with a row for each node."
            raise RecError("the nodes of these edges are not listed", where="tree.edges", remedy=remedy)
        for spec in self._item_specs:
            if spec.embedding and spec.embedding.zch and not job.tree.edges and self._reads_only_id(spec):
                what = "a zero-collision table has no lasting rows for the tree's inner nodes"
                raise RecError(what, where=f"features.{spec.name}.zch", remedy="Use a vocabulary.")

    def check_machine(self, world: World) -> None:
        self._require_one_process(world)
        super().check_machine(world)

    def evaluate(self, checkpoint: Checkpoint, rows: Literal["eval", "test"], world: World) -> Evaluation:
        self._require_one_process(world)
        return super().evaluate(checkpoint, rows, world)

    @property
    def tree(self) -> Tree:
        """The present tree. Unless one has been restored, the first is made here."""
        if self._tree is None:
            self.catalogue  # noqa: B018 (Reading it makes a given tree.)
        if self._tree is None:
            columns = self.job.tree.sort_by
            items = self.item_table if columns else ItemTable(self.catalogue.rows)
            try:
                self._use_tree(self._balanced(sorted_order(items, columns, self.job.seed)))
            except RecError as error:
                raise error.within("tree.sort_by") from None
        assert self._tree is not None
        return self._tree

    @cached_property
    def nodes(self) -> Nodes:
        """The features of the present tree's nodes."""
        tree, parser = self.tree, self.towers.items
        try:
            batch = parser.to_batch(parser.parse(tree.rows))
        except RecError as error:
            raise error.within("retrieval.items") from None
        first_rows = self._first_inner_rows(parser.specs)
        for name in sorted(batch.out_of_range.keys() - first_rows.keys()) if tree.is_given else ():
            what = f"{batch.out_of_range[name]:,} ids of the tree's nodes lie outside this feature's table"
            raise RecError(what, where=f"features.{name}", remedy="Size it for the inner nodes too.")
        return Nodes(batch, tree.item_count, first_rows)

    def read_catalogue(self) -> Catalogue:
        if self._tree is None:
            listed = super().read_catalogue()
            if not self.job.tree.edges:
                return listed
            if self.config.attr_fields and np.ptp(listed.weights):
                logger.warning("The nodes' weights have no effect, as a level's negatives are drawn evenly.")
            self._use_tree(given_tree(listed, self.job.tree.edges))
        assert self._tree is not None
        items, data = self._tree.rows.slice(0, self._tree.item_count), self.job.data
        counts = data.train.up_to_now() if isinstance(self.job, Job) else None
        return Catalogue(self.config.item_id_field, items, counts=counts, conventions=data.conventions)

    def prepare(self, world: World = World(), **options: Any) -> None:  # noqa: B008
        levels, counts = self.tree.levels, self.job.tree.negatives
        if isinstance(counts, list) and len(counts) != len(levels):
            what = f"it has {len(counts)} numbers, and the tree has {len(levels)} levels below its root"
            raise RecError(what, where="tree.negatives", remedy="Give one for each level, or one for all.")
        super().prepare(world, **options)

    def prepared_files(self) -> dict[str, bytes]:
        return super().prepared_files() | ({TREE: self.tree.dump()} if self.exports_catalogue else {})

    def restore(self, read: Callable[[str], bytes | None]) -> None:
        super().restore(read)
        if content := read(TREE):
            self._use_tree(Tree.load(content))

    def create_targets(self) -> list[Target]:
        data, loss = self.job.data, self.job.loss
        label, weight = (next(iter(names), None) for names in (data.label_fields, data.sample_weight_fields))
        return [PairTarget("", label or LABEL, loss.component(loss), weight, space=label)]

    def create_layout(self, specs: Sequence[FeatureSpec], **options: Any) -> Layout:
        """A table of item ids gains a row for each inner node."""
        first_rows = self._first_inner_rows(specs) if self._tree else {}
        grown = {spec.embedding.table for spec in specs if spec.embedding and spec.name in first_rows}

        def with_nodes(spec: FeatureSpec) -> FeatureSpec:
            if not (table := spec.embedding) or table.table not in grown:
                return spec
            more = self.tree.inner_count
            spare = table.spare_rows + (more if table.pretrained else 0)
            return replace(spec, embedding=replace(table, rows=table.rows + more, spare_rows=spare))

        return NetworkTask.create_layout(self, [with_nodes(spec) for spec in specs], **options)

    def create_model(self, layout: Layout) -> BaseModel:
        model: BaseModel = self.job.model.component(
            self.job.model, layout, self.create_targets()[0].loss.outputs
        )
        return model

    def loader_parser(self, rows: Rows, weight_fields: Sequence[str]) -> DataParser:
        if rows != "train":
            return super().loader_parser(rows, weight_fields)
        require_cut_histories(self)
        report_lacking_items(self.catalogue, self.survey)
        self.nodes  # noqa: B018 (A fault in the items shows before training does.)
        return PairParser(self, **parser_options(self.job, self.fitted), **self.options_for("train"))

    def begin_epoch(self, done: int, network: Network, device: torch.device, set_rows: SetRows) -> None:
        """Cluster the items if that is due. Each inner node starts again, from the mean of its items."""
        job, tree = self.job, self.tree
        is_due = done in job.tree.cluster_after or (not done and job.train.warm_start)
        will_cluster = any(each < (job.train.epoch_limit or math.inf) for each in job.tree.cluster_after)
        if not (done or is_due or will_cluster or tree.is_given or job.tree.sort_by):
            logger.warning(
                "The tree stays in a random order, which beam search follows badly. "
                "Train for more epochs than the first of tree.cluster_after, or set tree.sort_by."
            )
        if tree.is_given or not is_due or tree.clustered_after >= done:
            return
        vectors = self._item_vectors(network, device)
        order = clustered_order(torch.cat(list(vectors.values()), dim=1), job.tree.branching, job.seed + done)
        self._use_tree(tree := self._balanced(order, done))
        tables = {spec.name: table for table in self.layout.tables for spec in table.features}
        for name, first in self._first_inner_rows(self.towers.items.specs).items():
            if name in vectors:
                set_rows(
                    tables[name], first + torch.arange(tree.inner_count), _inner_means(tree, vectors[name])
                )
        self.nodes  # noqa: B018 (They are parsed before the loader's threads and workers start.)
        logger.info("Clustered the items into a new tree of %d levels.", len(tree.levels))

    def create_measurement(self, network: Network, device: torch.device, step: int) -> Measurement:
        return TreeMeasurement(self, self._popularity_if_readable(), step, network, device)

    def export(self, checkpoint: Checkpoint, folder: Path) -> Mapping[str, Any]:
        if self.exports_catalogue:
            self.item_table.save(folder)
            EvaluationItems(self._popularity_if_readable()).save(folder)
        return NetworkTask.export(self, checkpoint, folder)

    def open(self, export: Export) -> ExportedModel:
        return (TreeExport if TREE in export.names else PairExport)(self, export)

    @property
    def _item_specs(self) -> list[FeatureSpec]:
        return [spec for spec in self.towers.items.specs if spec.name not in self.layout.unused]

    def _require_one_process(self, world: World) -> None:
        """Ranks that share their tables would have to search in step."""
        if world.size > 1:
            what = f"a job of {self.job.model.type} runs in one process"
            raise RecError(what, remedy="Leave out --nproc. Its export can be used by several.")

    def _use_tree(self, tree: Tree) -> None:
        self._tree, self._layout = tree, None
        vars(self).pop("nodes", None)

    def _balanced(self, order: Int64s, clustered_after: int = -1) -> Tree:
        items = self.catalogue.rows
        numbers = self.towers.number_columns.intersection(items.column_names[1:])
        return balanced_tree(items, order, self.job.tree.branching, numbers, clustered_after)

    def _reads_only_id(self, spec: FeatureSpec) -> bool:
        reads = self.towers.sides.columns([spec.name], "item")
        return (
            self.sides[spec.name] == "item" and not spec.is_sequence and reads == [self.config.item_id_field]
        )

    def _first_inner_rows(self, specs: Sequence[FeatureSpec]) -> dict[str, int]:
        """The features in which each inner node gets a row of its own, each with the first of those rows.

        A given tree's inner nodes have ids, which serve unless the feature learns a vocabulary.
        """
        learned = self.fitted or {}
        return {
            spec.name: spec.embedding.rows
            for spec in specs
            if spec.embedding
            and self._reads_only_id(spec)
            and (not self.tree.is_given or spec.name in learned)
        }

    @torch.no_grad()
    def _item_vectors(self, network: Network, device: torch.device) -> dict[str, Tensor]:
        """[items, dim] for each of the items' features that has a table."""
        names, head = [spec.name for spec in self._item_specs if spec.embedding], network.head.eval()
        nobody, count, parts = users_of(self.blank_batch()), self.tree.item_count, []
        for items in np.split(np.arange(count), range(_ITEMS_AT_A_TIME, count, _ITEMS_AT_A_TIME)):
            batch = network.id_maps.remap(self.nodes.paired(items, nobody, np.zeros_like(items)).to(device))
            features = Embedded(head.layout, batch, head.arrived(network.lookups(batch)), head.model)
            parts.append([features.flat([name]).float().cpu() for name in names])
        return dict(zip(names, map(torch.cat, zip(*parts, strict=True)), strict=True))


def _inner_means(tree: Tree, vectors: Tensor) -> Tensor:
    """[inner nodes, dim]: the mean of the vectors of each one's items."""
    sums, counts = vectors.new_zeros(len(tree.parents), vectors.shape[1]), np.zeros(len(tree.parents))
    for level, path in zip(tree.levels[:-1], tree.paths(np.arange(tree.item_count)), strict=False):
        sums.index_add_(0, torch.from_numpy(level.nodes[path]), vectors)
        counts += np.bincount(level.nodes[path], minlength=len(counts))
    return sums[tree.item_count :] / torch.from_numpy(counts[tree.item_count :]).float().unsqueeze(1)
