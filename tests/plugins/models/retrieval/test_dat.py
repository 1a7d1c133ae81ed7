"""DAT's mimic losses, and what they teach its augment vectors."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from plugins.models.retrieval.shop import ITEM, ITEMS, ROWS, USER, VECTORS, Shop
from torch.nn.functional import normalize
from toy import exported_weights

import rec
from rec.testing import check_task

GROUPS = {"user": ["user"], "user_augment": ["user_extra"], "item": ["item"], "item_augment": ["item_extra"]}
LINEAR = {"user_tower": {"hidden_units": []}, "item_tower": {"hidden_units": []}}


def define(shop, features, **model):
    user, item = features
    extras = [user | {"name": "user_extra", "expression": "user:user"}]
    extras.append(item | {"name": "item_extra", "expression": "item:item"})
    model = {"type": "dat", "similarity": "cosine", **LINEAR, **model}
    shop.define(plugins=[], features=[user, item, *extras], feature_groups=GROUPS, model=model)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_mimic_losses_move_only_the_augment_vectors_of_rows_that_count(tmp_path, reduction):
    shop = Shop(tmp_path)
    define(shop, [USER, ITEM], output_dim=4, amm_reduction=reduction)
    usual = [
        "data.sample_weight_fields=[weight]",
        "data.label_fields=[label]",
        "train.dense_optimizer.lr=1e-9",
    ]

    def after_a_step(of_users, of_items):
        shares = [f"model.amm_u_weight={of_users}", f"model.amm_i_weight={of_items}"]
        return exported_weights(shop.run_in(str(of_users), *usual, *shares).export_dir)

    without, found = after_a_step(0, 0), after_a_step(0.7, 0.2)
    tables = {side: torch.tensor(vectors, requires_grad=True) for side, vectors in VECTORS.items()}
    total, count = 0, 0
    for user, item, weight, label in zip(
        *(ROWS[x] for x in ("user", "item", "weight", "label")), strict=True
    ):
        if label and item in ITEMS:
            own = {"user": tables["user"][user], "item": tables["item"][2 + ITEMS.index(item)]}
            for side, other, share in [("user", "item", 0.7), ("item", "user", 0.2)]:
                output = found[f"model.{other}_tower.1.weight"] @ own[other].detach().repeat(2)
                total += (
                    weight * share * (normalize(own[side], dim=0) - output / output.norm()).square().sum()
                )
            count += weight
    (total / (count if reduction == "mean" else 1)).backward()
    for side, table in tables.items():
        moved = (without[f"tables.{side}_extra"] - found[f"tables.{side}_extra"])[: len(table)]
        torch.testing.assert_close(moved, table.grad, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(without[f"tables.{side}"], found[f"tables.{side}"])


def test_only_with_the_mimic_loss_does_a_users_augment_vector_find_the_users_item(tmp_path):
    shop, users = Shop(tmp_path), np.arange(48)
    shop.write("train", pa.table({"user": users, "item": [ITEMS[user % 12] for user in users]}))
    fresh = {"pretrained": None, "embedding_dim": 8}
    define(shop, [USER | fresh | {"num_buckets": 48}, ITEM | fresh], output_dim=8, temperature=0.2)
    usual = [
        "data.eval=null",
        "data.batch_size=48",
        "train.num_steps=60",
        "train.checkpoint.every_epochs=null",
    ]
    usual += [f"train.{key}_optimizer={{type: adam, lr: 0.005}}" for key in ("sparse", "dense")]

    def share_found(weight):
        export = shop.run_in(str(weight), *usual, f"model.amm_u_weight={weight}").export_dir
        scores = (
            exported_weights(export)["tables.user_extra"][:48].numpy()
            @ rec.load_model(export).item_vectors().T
        )
        return np.mean(scores.argmax(1) == users % 12)

    assert share_found(0.5) > 0.9
    assert share_found(0) < 0.4


def test_it_resumes_exports_and_is_measured_as_any_task_must(tmp_path):
    shop = Shop(tmp_path)
    define(shop, [USER, ITEM], output_dim=6)
    check_task(shop.job_file, "data.batch_size=4")
