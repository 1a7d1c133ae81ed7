"""Each check of models and losses fails on a component with that one fault."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rec
from rec.testing import check_loss, check_model


def model_with(fault):
    class Linear(rec.RankModel):
        def __init__(self, config, inputs, outputs):
            super().__init__(config, inputs, outputs)
            width = inputs.width("deep")
            self.norm = nn.BatchNorm1d(width) if fault == "batch norm" else nn.Identity()
            layers = [nn.Linear(width, 1 if fault == "one output" else outputs)]
            self.layers = layers if fault == "list" else nn.ModuleList(layers)
            self.spare = nn.Linear(1, 1) if fault == "spare" else None

        def predict(self, features):
            deep, tags = self.norm(features["deep"]), features.flat(["tags"])
            deep = {
                "group": lambda: features["wide"],
                "nan": lambda: deep / tags.sum(1, keepdim=True),
                "dropout": lambda: functional.dropout(deep),
                "detached": lambda: deep.detach(),
                "root": lambda: deep + (tags * self.layers[0].bias[0]).square().sum(1, keepdim=True).sqrt(),
                "mixes rows": lambda: deep - deep.mean(0),
            }.get(fault, lambda: deep)()
            outputs = self.layers[0](deep)
            return outputs.sigmoid() if fault == "sigmoid" else outputs

        def loss_terms(self, features, outputs):
            return {"wide": features["deep"]} if fault == "term" else {}

    return Linear


def sequential_with(fault):
    class Last(rec.SequentialModel):
        def states(self, history):
            return history.spread(history.sum()) if fault == "peeks" else history.values

        def item_vectors(self, items):
            return items[:, :4] if fault == "widths" else items

    return {"type": Last, "history": ["history"]}


def loss_with(fault):
    class Logistic(rec.BaseLoss):
        kind = "chance" if fault == "kind" else "probability"
        label_range = rec.LabelRange() if fault == "any label" else rec.LabelRange(0, 1)
        default_metrics = ("recall@5",) if fault == "metrics" else ("auc",)

        def predictions(self, outputs):
            logits = outputs[:, 0]
            wrong = {"column": outputs.sigmoid(), "logits": logits, "flipped": (-logits).sigmoid()}
            return wrong.get(fault, logits.sigmoid())

        def per_row(self, outputs, labels):
            logits, labels = outputs[:, 0], labels if fault == "floats only" else labels.float()
            losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
            return {
                "reduced": losses.mean(),
                "averaged": losses / len(losses),
                "detached": losses.detach(),
                "naive": -labels * logits.sigmoid().log() - (1 - labels) * (1 - logits.sigmoid()).log(),
            }.get(fault, losses)

    return Logistic


def test_without_a_fault_they_pass_and_leave_the_seed_alone():
    state = torch.get_rng_state()
    check_model(model_with(None))
    check_model(sequential_with(None))
    check_loss(loss_with(None))
    assert torch.equal(torch.get_rng_state(), state)


def test_feature_groups_choose_the_tables():
    with pytest.raises(AssertionError, match="no gradient reaches the table tags\n"):
        check_model(model_with("detached"), feature_groups={"deep": ["tags"]})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_with("one output"), r"shapes \[\[6, 1\]\], not \[\[6, 3\]\].*constructor's `outputs`"),
        (model_with("group"), "`predict` raised KeyError: 'wide'.*that `groups` names"),
        (model_with("nan"), "an output is not finite.*division by zero"),
        (model_with("batch norm"), "training on one row raised.*rec.nn.MLP"),
        (model_with("dropout"), "other scores each time.*self.training"),
        (model_with("list"), "restored from its state_dict.*nn.ModuleList"),
        (model_with("term"), "the loss term 'wide' is not a tensor of finite numbers"),
        (model_with("spare"), "no gradient reaches spare.weight, spare.bias"),
        (model_with("detached"), "no gradient reaches the table user"),
        (model_with("root"), "is not finite.*a root"),
        (model_with("sigmoid"), "not learned.*no sigmoid"),
        (model_with("mixes rows"), "row 0 gets another score alone.*dim 0"),
        (sequential_with("widths"), r"towers gave shapes \[6, 8\] and \[6, 4\]"),
        (sequential_with("peeks"), "depends on a newer item"),
    ],
)
def test_a_faulty_model(model, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_model(model)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kind", "`kind` is 'chance'.*probability"),
        ("any label", "`label_range` admits.*rec.LabelRange"),
        ("metrics", "`default_metrics`.*suit `kind`"),
        ("column", r"`predictions` gave shape \[8, 1\]"),
        ("logits", "not probabilities.*sigmoid"),
        ("reduced", r"`per_row` gave shape \[\].*unreduced"),
        ("averaged", "depends on the rest of its batch.*averaging to the core"),
        ("floats only", "labels of torch.int64 raised.*cast them"),
        ("detached", "no gradient"),
        ("naive", "not finite.*Work in logs"),
        ("flipped", "minimising it predicts.*Check the sign"),
    ],
)
def test_a_faulty_loss(fault, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_loss(loss_with(fault))
