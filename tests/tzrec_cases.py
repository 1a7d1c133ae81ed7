"""TorchEasyRec's reference checkpoints, brought across by the real command and compared with its results."""

import json
import re
import shutil
from contextlib import chdir, closing
from functools import cached_property

import numpy as np
import pyarrow.parquet as pq
import torch

import rec
from rec.cli.main import main
from rec.embedding.plain_lookups import PlainLookups
from rec.runtime.world import World
from rec.train.lockstep import MicroBatch
from rec.train.objective import Criterion
from rec_tzrec.convert.job import convert_config
from rec_tzrec.weights.importing import ImportedWeights
from rec_tzrec.weights.saved import SavedWeights

TOLERANCE = 1e-5


class Case:
    """A copy of one case in `folder`, with its `job.yaml` and its `export`."""

    def __init__(self, source, folder):
        self.folder, self.export = folder, folder / "export"
        shutil.copytree(source, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
        folder.chmod(0o755)
        self.expected = json.loads((folder / "expected.json").read_text())
        self.rows = pq.read_table(folder / "rows.parquet")
        self.run("convert", "pipeline.config", "--checkpoint", "model.ckpt-1", "--export", "export")

    def run(self, *arguments):
        with chdir(self.folder):
            assert main(list(map(str, arguments))) == 0

    @cached_property
    def job(self):
        return rec.load_job(self.folder / "job.yaml", ["data.num_workers=0"])

    @cached_property
    def task(self):
        return rec.create_task(self.job)

    @cached_property
    def model(self):
        return rec.load_model(self.export)

    def predicted(self):
        """The table that `rec predict` writes for the case's rows."""
        self.run("predict", "export", "--input", "rows.parquet", "--output", "scores.parquet")
        return pq.read_table(self.folder / "scores.parquet")

    def batch(self):
        """All the rows, as training reads them."""
        with closing(self.task.loader("train", shuffle=False).batches()) as batches:
            return next(batches)

    def network(self):
        """A new network with the checkpoint's weights, in evaluation mode. Its tables are in `.tables`."""
        layout, weights = self.task.layout, self._weights
        tables = {table.key: weights[table.key].requires_grad_() for table in layout.tables}
        lookups = PlainLookups(layout.tables, {table.name: tables[table.key] for table in layout.tables})
        network = self.task.create_network(lookups, torch.device("cpu")).eval()
        network.load_layer_state({name: weights[name] for name in weights if name not in tables}, "case")
        network.tables = tables
        return network

    def loss(self, network, batch=None):
        """What a training step minimises. The model's own terms count in either mode."""
        batch = batch or self.batch()
        totals = [target.total_weight(batch) for target in network.targets]
        criterion = Criterion(network.head, World())
        return criterion(network(batch), MicroBatch(batch, False, 0, 0, batch.size, totals))[0]

    @staticmethod
    def close(actual, expected, name=""):
        """Numbers, or lists of them, which may differ in length."""
        if isinstance(expected, list) and expected and isinstance(expected[0], list):
            for one, other in zip(actual, expected, strict=True):
                Case.close(one, other, name)
            return
        actual = np.asarray(actual.detach() if isinstance(actual, torch.Tensor) else actual, float)
        np.testing.assert_allclose(
            actual, np.asarray(expected, float), 0, TOLERANCE, err_msg=name, strict=True
        )

    def check(self):
        self.check_outputs()
        self.check_losses()
        self.check_gradients()

    def check_outputs(self, names=None):
        """`names` gives rec's column for each output that is compared. Unset, every score has its own."""
        table, outputs = self.predicted(), self.expected["outputs"]
        if names is None:
            names = {name: re.sub(r"^(probs|y)(?=_|$)", "score", name) for name in outputs}
            names = {name: column for name, column in names.items() if column in table.column_names}
            assert {*names.values()} == {name for name in table.column_names if name.startswith("score")}
        assert names
        for name, column in names.items():
            self.close(table[column].to_pylist(), outputs[name], name)

    def check_losses(self, loss=None, batch=None):
        """The sum of the recorded losses, in evaluation mode. `loss` gives it from a network."""
        network = self.network()
        total = loss(network) if loss else self.loss(network, batch)
        self.close(total, sum(self.expected["losses"].values()), "loss")

    def check_gradients(self, loss=None, batch=None):
        """The sum of the losses in training mode, and the norm of its gradient for each of their weights."""
        network, recorded = self.network().train(), self.expected["training"]
        total = loss(network) if loss else self.loss(network, batch)
        self.close(total, sum(recorded["losses"].values()), "loss in training")
        total.backward()
        gradients = self._as_theirs(
            dict(network.head.named_parameters(remove_duplicate=False)) | network.tables
        )
        norms = recorded["gradient_norms"]
        found = {
            key: float(gradients.get(key.removeprefix("model."), torch.zeros(1)).norm()) for key in norms
        }
        wrong = {
            key: (found[key], norm)
            for key, norm in norms.items()
            if not abs(found[key] - norm) <= TOLERANCE * max(1, norm)
        }
        assert not wrong, wrong

    @cached_property
    def _weights(self):
        with chdir(self.folder):
            conversion = convert_config(self.folder / "pipeline.config", self.folder)
        return ImportedWeights(conversion, self.task, SavedWeights(self.folder / "model.ckpt-1"))

    def _as_theirs(self, parameters):
        """Our gradients, taken back through the transforms that made our weights from theirs."""
        plan, theirs = self._weights.plan, {}
        for name, parameter in parameters.items():
            keys, make = plan.recipes[name]
            if keys and parameter.grad is not None:
                inputs = [theirs.setdefault(key, plan.saved.read(key).requires_grad_()) for key in keys]
                make(*inputs).backward(parameter.grad)
        return {key: tensor.grad for key, tensor in theirs.items() if tensor.grad is not None}
