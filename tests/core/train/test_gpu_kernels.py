"""What rec owes the kernels of a GPU, as far as FBGEMM's modules on a CPU can show it."""

from itertools import pairwise

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from toy import JOB

import rec

SHARDED = "train.sharding={'*': table_wise}"


@pytest.fixture
def on_forward():
    """Has a function called after the forward pass of each module of some class."""
    handles = []

    def register(kind, function):
        def hook(module, inputs, output):
            if isinstance(module, kind):
                function(module)

        handles.append(torch.nn.modules.module.register_module_forward_hook(hook))

    yield register
    for handle in handles:
        handle.remove()


def test_the_kernels_count_only_training_batches_and_only_those_use_tf32(project, on_forward):
    """FBGEMM counts for row-wise Adagrad as it does for Adam, which has no kernel on a CPU."""
    seen, matmul = [], torch.backends.cuda.matmul
    usual = matmul.fp32_precision
    on_forward(
        SplitTableBatchedEmbeddingBagsCodegen,
        lambda kernel: seen.append((torch.is_grad_enabled(), int(kernel.iter_cpu), matmul.fp32_precision)),
    )
    options = ["train.sparse_optimizer=rowwise_adagrad", "train.eval_every_steps=2", "train.tf32=true"]
    project.run(SHARDED, *options, "train.num_steps=5")
    assert [rest for is_training, *rest in seen if is_training] == [[n, "tf32"] for n in range(1, 6)]
    assert {precision for is_training, _, precision in seen if not is_training} == {usual}
    assert matmul.fp32_precision == usual != "tf32"


def test_a_cache_is_written_back_and_emptied_before_rows_are_reset(project, on_forward, monkeypatch):
    events, kernel = [], SplitTableBatchedEmbeddingBagsCodegen
    on_forward(kernel, lambda _: events.append("look up"))
    monkeypatch.setattr(kernel, "flush", lambda _: events.append("flush"))
    monkeypatch.setattr(kernel, "reset_cache_states", lambda _: events.append("purge"))
    monkeypatch.setattr("rec.train.training_state.fill_rows", lambda *_: events.append("reset"))
    item = {"name": "item", "type": "id", "embedding_dim": 4, "zch": {"zch_size": 12, "eviction_interval": 2}}
    project.define(features=[JOB["features"][0], item])
    project.run(SHARDED, "train.num_steps=4")
    resets = [index for index, event in enumerate(events) if event == "reset"]
    assert resets
    for index in resets:
        last_lookup = max(at for at in range(index) if events[at] == "look up")
        assert ("flush", "purge") in pairwise(events[last_lookup:index])


def test_one_gpu_holds_each_table_whole(project):
    _, *lines = rec.plan_tables(project.job(), gpu_memory_gib=16).splitlines()
    assert [line.split()[4] for line in lines] == ["table_wise"] * 3
