"""rec's own kernels for one CPU process, against TorchRec and against plain torch."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from toy import HISTORY, JOB, exported_weights

import rec
from rec.embedding.cpu_tables import CpuTables
from rec.embedding.tables import Table
from rec.features.spec import EmbeddingSpec, FeatureSpec
from rec.parsing.containers import KeyedLists

TORCHREC = "train.sharding={'*': table_wise}"
IDS = {"type": "id", "hash_bucket_size": 200, "embedding_dim": 4}
PAIRS = {"expression": "pairs", "weighted": True, "separator": ","}
EVERY_KIND = [
    *JOB["features"],
    HISTORY,
    {"name": "weighted", **PAIRS, **IDS},
    {"name": "weighted_items", "embedding_name": "item", "pooling": "mean", **PAIRS, **IDS},
    {"name": "frozen", "expression": "item", "trainable": False, **IDS},
    {"name": "bags", "expression": "history", "sequence_length": 3, "value_dim": 0, "separator": "1", **IDS},
    {"name": "mapped", "type": "id", "expression": "item", "embedding_dim": 4,
     "zch": {"zch_size": 12, "eviction_interval": 2}},
]  # fmt: skip


@pytest.fixture
def varied(project):
    for name in ("train", "eval"):
        users = getattr(project, f"{name}_rows")["user"].to_pylist()
        project.replace(name, "pairs", [f"a{user}:{user / 4},b:2" if user else None for user in users])
    project.define(features=EVERY_KIND)
    return project


@pytest.mark.parametrize(
    "optimizer",
    [
        "sgd",
        "adagrad, initial_accumulator_value: 0.001",
        "adagrad, eps: 0.001, lookup_decay: 0.01",
        "rowwise_adagrad, eps: 0.001",
        "rowwise_adagrad, eps: 0.001, lookup_decay: 0.01",
        "lazy_adam, eps: 0.001, beta2: 0.9, lookup_decay: 0.1",
    ],
)
def test_a_run_that_changes_engines_twice_ends_as_one_that_does_not(varied, optimizer):
    same = [f"train.sparse_optimizer={{lr: 0.1, type: {optimizer}}}", "train.max_table_gradient=0.003"]
    same += ["train.gradient_accumulation_steps=2", "data.eval=null"]
    own = exported_weights(varied.run_in("own", "train.num_steps=6", *same).export_dir)
    for more in (["train.num_steps=1"], ["train.num_steps=4", TORCHREC], ["train.num_steps=6"]):
        mixed = varied.run(*more, *same)
    torch.testing.assert_close(exported_weights(mixed.export_dir), own, atol=2e-6, rtol=1e-4)


def test_resuming_gives_the_same_bits_after_an_epoch_whose_last_step_is_short(varied):
    same = ["train.sparse_optimizer={type: lazy_adam, lr: 0.1}", "train.gradient_accumulation_steps=4"]
    unbroken = exported_weights(varied.run_in("unbroken", "train.num_steps=6", *same).export_dir)
    for steps in (4, 6):
        resumed = varied.run(f"train.num_steps={steps}", *same)
    torch.testing.assert_close(exported_weights(resumed.export_dir), unbroken, atol=0, rtol=0)


def test_one_process_on_a_cpu_trains_without_importing_torchrec(project):
    program = "import rec, sys; rec.run(rec.load_job(sys.argv[1])); print('torchrec' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, project.job_file], text=True)
    assert printed.split()[-1] == str(torch.cuda.is_available())


def bags_of(rows, sizes):
    """A table for each size, and a batch with up to three ids of each in a row."""
    random = torch.Generator().manual_seed(0)
    specs = [FeatureSpec(f"f{size}", EmbeddingSpec(f"f{size}", size, 6)) for size in sizes]
    tables = CpuTables([Table(spec.name, spec.embedding.rows, 6, 1, (spec,)) for spec in specs])
    for weights in tables.weights.values():
        weights.normal_(generator=random)
    lengths = torch.randint(4, (len(sizes), rows), generator=random, dtype=torch.int32)
    counts = lengths.sum(1).tolist()
    ids = [torch.randint(size, (count,), generator=random) for size, count in zip(sizes, counts, strict=True)]
    keyed = KeyedLists(
        [spec.name for spec in specs],
        torch.cat(ids),
        lengths=lengths.flatten(),
        stride=rows,
        length_per_key=counts,
    )
    return tables, rec.Batch(rows, sparse_features={rec.BASE_DATA_GROUP: keyed})


def test_sums_and_gradients_are_torchs_and_have_the_same_bits_on_any_number_of_threads():
    tables, batch = bags_of(7001, [3, 500, 100_000])
    gradient = torch.randn(7001, 3, 7, generator=torch.Generator().manual_seed(1))

    def learn(threads):
        dense = {key: torch.zeros_like(weights) for key, weights in tables.weights.items()}

        def update(table, rows, sums):
            dense[table.key][rows] = torch.from_numpy(sums).view(len(rows), -1)

        tables.update = update
        torch.set_num_threads(threads)
        (block,) = tables(batch)
        (sums := torch.cat([block.vectors, block.first_order], dim=2)).backward(gradient)
        return sums.detach(), dense

    before = torch.get_num_threads()
    try:
        alone, together = learn(1), learn(3)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(together, alone, atol=0, rtol=0)
    for index, (key, weights) in enumerate(tables.weights.items()):
        ids, weights = batch.sparse_features[rec.BASE_DATA_GROUP][key[7:]], weights.clone().requires_grad_()
        sums = functional.embedding_bag(ids.values(), weights, ids.offsets()[:-1].long(), mode="sum")[:, :7]
        sums.backward(gradient[:, index])
        torch.testing.assert_close(alone[0][:, index], sums)
        torch.testing.assert_close(alone[1][key], weights.grad, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("stray", [-1, 9])
def test_an_id_outside_its_table_is_refused(stray):
    tables, batch = bags_of(20, [5, 9])
    batch.sparse_features[rec.BASE_DATA_GROUP].values()[-1] = stray
    with pytest.raises(rec.RecError, match=r"features\.f9.*outside its table of 9 rows"):
        tables(batch)
