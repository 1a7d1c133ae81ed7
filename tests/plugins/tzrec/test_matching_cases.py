"""TorchEasyRec's two-tower checkpoints give its vectors, scores, losses and gradients."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from safetensors.torch import load_file

import rec
from rec_models.retrieval.samplers.negative import NegativeSampler
from rec_serve.version import Source, load_version
from rec_tzrec.models.mind import Routing, RoutingConfig
from rec_tzrec.weights.saved import SavedWeights


def check_vectors(case, model):
    """Past a user's own interests, TorchEasyRec has zeros where rec repeats the first."""
    outputs, found = case.expected["outputs"], {}
    for side in ("user", "item"):
        query = model.embedding(side)
        batch = query.parser.to_batch(query.parser.parse(case.rows))
        vectors = query.answer(batch, case.rows)[1]["vector"].to_pylist()
        found[side] = np.reshape(vectors, np.shape(outputs[f"{side}_vector"]))
    for row, count in enumerate(outputs.get("interest_count", ())):
        assert (found["user"][row, count:] == found["user"][row, 0]).all()
        found["user"][row, count:] = 0
    for side, vectors in found.items():
        case.close(vectors, outputs[f"{side}_vector"], side)


@pytest.mark.parametrize("name", ["dssm", "dat", "mind"])
def test_with_in_batch_negatives(case, name):
    case = case(name)
    case.check()
    check_vectors(case, case.model)


def test_with_sampled_negatives_and_their_table_of_items(case, monkeypatch):
    case = case("dssm_negatives")
    recorded = pa.array(case.expected["negative_items"])
    monkeypatch.setattr(
        NegativeSampler, "sample", lambda self, *_: rec.Negatives(self.catalogue.index.find(recorded))
    )
    case.check()
    check_vectors(case, case.model)

    scores = np.array(case.expected["outputs"]["user_vector"]) @ case.model.item_vectors().T
    assert case.model.recommend(case.rows, k=1)["item_id"].to_pylist() == scores.argmax(1).tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dssm_v2_has_one_set_of_tables_and_its_training_rows_need_not_be_there(case):
    case = case("dssm_negatives")
    saved, config = SavedWeights(case.folder / "model.ckpt-1"), case.folder / "pipeline.config"
    tensors = {
        "model." + re.sub(r"^\w+\.(?=embedding_group)", "", key): saved.read(key) for key in saved.keys
    }
    checkpoint.save(tensors, checkpoint_id=case.folder / "model.ckpt-2/model", no_dist=True)
    config.write_text(
        config.read_text().replace("dssm {", "dssm_v2 {").replace("rows.parquet", "gone.parquet")
    )
    case.run("convert", config, "--output", "v2.yaml", "--checkpoint", "model.ckpt-2", "--export", "v2")
    model = rec.load_model(case.folder / "v2")
    case.close(model.predict(case.rows)["score"], case.expected["outputs"]["score"])
    assert model.recommend(case.rows).equals(case.model.recommend(case.rows))


def test_mind_with_given_first_logits(case, monkeypatch):
    case = case("mind_routed")
    logits = torch.tensor(case.expected["routing_logits"])
    monkeypatch.setattr(
        Routing, "starting_logits", lambda _, rows, length: logits[:length].expand(rows, -1, -1)
    )
    case.check()
    check_vectors(case, case.model)


def test_an_export_without_items_recommends_once_it_is_given_them_and_can_be_trained_on(case):
    case = case("dssm")
    with pytest.raises(rec.RecError, match="came without a table of items"):
        case.model.recommend(case.rows)

    firsts = np.unique(case.rows["item_id"], return_index=True)[1]
    pq.write_table(
        case.rows.take(firsts).select(["price", "category", "item_id"]), case.folder / "items.parquet"
    )
    flags = ["--input", "rows.parquet", "--output", "top.parquet", "--items", "items.parquet", "-k", 1]
    case.run("recommend", "export", *flags)
    users, items = (np.array(case.expected["outputs"][f"{side}_vector"]) for side in ("user", "item"))
    case.close(pq.read_table(case.folder / "top.parquet")["score"], (users @ items[firsts].T).max(1))

    served = load_version(Source(case.export, str(case.folder / "items.parquet")), case.model)
    assert len(served.model.item_ids) == len(firsts)

    overrides = [f"train.warm_start={case.export}", "data.num_workers=0", "train.dense_optimizer.lr=1e-9"]
    overrides += ["train.report=false", "train.tensorboard=false"]
    trained = rec.run(rec.load_job(case.folder / "job.yaml", overrides)).export_dir
    assert len(rec.load_model(trained).item_ids) == len(firsts)
    before, after = (load_file(each / "layers.safetensors") for each in (case.export, trained))
    torch.testing.assert_close(after["model.item_tower.1.weight"], before["model.item_tower.1.weight"])


@pytest.mark.parametrize(("is_constant", "counts"), [(False, [1, 1, 2, 3]), (True, [4, 4, 4, 4])])
def test_routing_follows_its_equations_and_draws_only_in_training(is_constant, counts):
    torch.manual_seed(0)
    options = {"num_iters": 2, "routing_logits_scale": 3, "squash_pow": 0.5, "const_caps_num": is_constant}
    routing = Routing(3, RoutingConfig(max_k=4, max_seq_len=4, high_dim=2, **options)).eval()
    lengths, items = torch.tensor([0, 2, 3, 5]), torch.randn(4, 5, 3)
    inputs = items, torch.arange(5) < lengths.unsqueeze(1), routing.are_used(lengths)
    found = routing(*inputs)
    for row, count in enumerate(counts):
        own = items[row, : min(lengths[row], 4)] @ routing.bilinear
        shares = (3 * routing.first_logits[: len(own), :count]).softmax(1)
        shares = (3 * (shares + own / own.norm(dim=1, keepdim=True) @ own.T @ shares)).softmax(1)
        sums = shares.T @ own
        torch.testing.assert_close(found[row, :count], sums / (1 + sums.square().sum(1, keepdim=True)).sqrt())
        assert not found[row, count:].any()
    assert not torch.equal(routing.train()(*inputs), routing(*inputs))
