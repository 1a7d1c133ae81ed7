"""Each retrieval model against its equations, written out one history and one item at a time."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, layer_norm, silu
from torch.testing import assert_close
from toy import HISTORY, JOB, Project

import rec
from rec import RecError
from rec.nn import Jagged

LENGTHS = [3, 0, 9, 1, 4, 5, 17, 8, 2]
USER, ITEM = JOB["features"][:2]
TAGS = HISTORY | {"name": "tags", "expression": "user:tags", "embedding_name": "tags"}
WITH_HISTORY = ["mind", "sasrec", "hstu"]


class Features(dict):
    def history(self, names):
        return Jagged(torch.cat(self["histories"]), torch.tensor([len(each) for each in self["histories"]]))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("match"))


@pytest.fixture
def build(project):
    """Gives a model over ids of width 4, and random values for its inputs."""

    def build(name, lengths=LENGTHS, extra=(), **options):
        if name != "dssm":
            options["history"] = [each["name"] for each in (HISTORY, *extra)]
        user = [USER] if name == "dssm" or "user_mlp" in options else []
        project.define(
            data={"train": "train.parquet"},
            retrieval={"item_id_field": "item"},
            features=[*user, ITEM, HISTORY, *extra],
            model={"type": name, **options},
        )
        job = project.job()
        torch.manual_seed(0)
        model = rec.create_task(job).create_model(rec.create_task(job).layout).double().eval()
        for parameter in model.parameters():
            # A bias of zero or a gain of one would hide its place in the equations.
            parameter.data += 0.1 * torch.randn_like(parameter)
        torch.manual_seed(1)
        histories = [torch.randn(length, 4 + 4 * len(extra)).double() for length in lengths]
        users = torch.randn(len(lengths), 8 if name == "dssm" else 4).double()
        return model, Features(user=users, histories=histories)

    return build


def linears(module):
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


def through(module, values, *widths, last_is_linear=True):
    """Its linear layers, which must have these widths, with ReLUs between."""
    layers = linears(module)
    assert [layer.out_features for layer in layers] == list(widths)
    for layer in layers:
        values = layer(values) if last_is_linear and layer is layers[-1] else layer(values).relu()
    return values


def normed(values, norm):
    return layer_norm(values, values.shape[-1:], norm.weight, norm.bias, norm.eps)


def test_dssm_is_two_towers(build):
    towers = {"user_tower": {"hidden_units": [7, 6]}, "item_tower": {"hidden_units": [5]}}
    model, features = build("dssm", output_dim=3, **towers)
    items = torch.randn(2, 4).double()
    assert_close(model.user_vectors(features), through(model.user_tower, features["user"], 7, 6, 3))
    assert_close(model.item_vectors(items), through(model.item_tower, items, 5, 3))


def test_dssms_last_layer_may_have_a_bias_or_be_left_out(build):
    towers = {"user_tower": {"hidden_units": [5]}, "item_tower": {"hidden_units": [5]}}
    model, _ = build("dssm", output_bias=True, **towers)
    assert all(linears(tower)[-1].bias.shape == (64,) for tower in (model.user_tower, model.item_tower))
    model, features = build("dssm", output_dim=None, **towers)
    expected = through(model.user_tower, features["user"], 5, last_is_linear=False)
    assert_close(model.user_vectors(features), expected)


def routed(items, logits, rounds, scale, power):
    for _ in range(rounds):
        interests = logits.softmax(1).T @ items
        cosines = torch.cosine_similarity(items.detach()[:, None], interests.detach()[None], dim=2)
        logits = logits + scale * cosines
    return [each / each.norm() * (each @ each / (1 + each @ each)) ** power for each in interests]


@pytest.mark.parametrize(
    ("capsules", "counts"),
    [
        ({"max_k": 3}, [1, 0, 3, 1, 2, 2, 3, 3, 1]),
        ({"max_seq_len": 7, "num_iters": 2, "routing_logits_scale": 3}, [1, 0, 2, 1, 2, 2, 2, 2, 1]),
        ({"max_k": 2, "const_caps_num": True, "squash_pow": 0.5}, [2, 0, 2, 2, 2, 2, 2, 2, 2]),
    ],
)
def test_mind_routes_each_history_to_its_interests(build, capsules, counts):
    widths = {"hist_seq_mlp": 9, "user_mlp": 5, "concat_mlp": 16, "item_tower": 8}
    mlps = {name: {"hidden_units": [width]} for name, width in widths.items()}
    model, features = build("mind", capsules=capsules | {"high_dim": 6}, output_dim=3, **mlps)
    routing = {"num_iters": 3, "routing_logits_scale": 20, "squash_pow": 1}
    expected = []
    for history, user, count in zip(features["histories"], features["user"], counts, strict=True):
        items = through(model.history_mlp, history[: capsules.get("max_seq_len")], 9, last_is_linear=False)
        items = through(model.capsules, items, 6)
        logits = model.capsules.first_logits[: len(items), :count]
        interests = routed(items, logits, *(capsules.get(*option) for option in routing.items()))
        interests = interests or [torch.zeros(6)]
        interests += interests[:1] * (capsules.get("max_k", 5) - len(interests))
        user = through(model.user_mlp, user, 5, last_is_linear=False)
        joined = torch.stack([torch.cat([interest, user]) for interest in interests])
        expected.append(through(model.user_tower, joined, 16, 3))

    vectors, expected, weight = (
        model.user_vectors(features),
        torch.stack(expected),
        model.capsules.bilinear.weight,
    )
    assert_close(vectors, expected)
    assert_close(*(torch.autograd.grad(each.sum(), weight) for each in (vectors, expected)))
    assert_close(model.item_vectors(features["user"]), through(model.item_tower, features["user"], 8, 3))


@pytest.mark.parametrize(
    ("capsules", "spread"),
    [({}, 1), ({"routing_logits_stddev": 3}, 3), ({"routing_init_method": "zeros"}, 0)],
)
def test_minds_first_logits_have_the_spread_asked_for(build, capsules, spread):
    model, _ = build("mind", capsules=capsules)
    assert model.capsules.first_logits.std().item() == pytest.approx(spread, rel=0.15)


def test_mind_sums_or_joins_the_features_of_a_history(build):
    model, features = build("mind", extra=[TAGS])
    plain, _ = build("mind")
    summed = Features(histories=[each[:, :4] + each[:, 4:] for each in features["histories"]])
    assert_close(model.user_vectors(features), plain.user_vectors(summed))

    model, features = build("mind", extra=[TAGS], user_seq_combine="concat")
    assert model.capsules.bilinear.in_features == 8
    assert model.user_vectors(features).shape == (len(LENGTHS), 5, 64)


@pytest.mark.parametrize("power", [0, 2])
def test_mind_trains_on_interests_weighed_by_the_item_and_counts_a_repeat_once(build, power):
    model, _ = build("mind", simi_pow=power)
    first = math.exp(0.6 * power) / (math.exp(0.6 * power) + math.exp(0.8 * power))
    attended = model.attend(torch.tensor([[[1.0, 0], [0, 1], [1, 0]]]), torch.tensor([[0.6, 0.8]]))
    assert_close(attended, torch.tensor([[first, 1 - first]]))


def attended(projected, bias, weigh):
    """Item 0 is the newest, so item i looks at i, i + 1 and so on."""
    queries, keys, values = projected.unflatten(1, (3, len(bias), -1)).unbind(1)

    def head(item, head):
        logits = keys[item:, head] @ queries[item, head] / math.sqrt(keys.shape[2])
        distances = [min(distance, bias.shape[1] - 1) for distance in range(len(logits))]
        return weigh(logits + bias[head, distances]) @ values[item:, head]

    return torch.stack([torch.cat([head(i, h) for h in range(len(bias))]) for i in range(len(projected))])


def sasrec_block(block, states):
    norm, projections = block.projections
    projected = projections(normed(states, norm))
    states = states + block.output(attended(projected, block.attention.distance_bias, lambda x: x.softmax(0)))
    norm, first, _, second = block.feed_forward
    assert first.out_features == 7
    return states + second(gelu(first(normed(states, norm))))


def hstu_block(block, states):
    norm, projections, _ = block.projections
    gates, projected = silu(projections(normed(states, norm))).tensor_split([states.shape[1]], dim=1)
    pooled = attended(projected, block.attention.distance_bias, silu)
    return states + block.output(gates * normed(pooled, block.norm))


@pytest.mark.parametrize(
    ("name", "equation", "options"),
    [("sasrec", sasrec_block, {"feed_forward_dim": 7}), ("hstu", hstu_block, {})],
)
def test_sequential_models_follow_their_equations(build, name, equation, options):
    model, features = build(name, output_dim=6, num_layers=3, num_heads=3, max_distance=5, **options)
    assert [block.attention.distance_bias.shape for block in model.blocks] == [(3, 6)] * 3
    expected = []
    for history in filter(len, features["histories"]):
        states = through(model.projection, history, 6)
        assert_close(model.item_vectors(history), states)
        states = normed(states, model.input_norm)
        for block in model.blocks:
            states = equation(block, states)
        expected.append(normed(states, model.output_norm))
    assert_close(model.states(features.history([])), torch.cat(expected))


@pytest.mark.parametrize("name", ["sasrec", "hstu"])
def test_a_state_is_the_vector_that_the_user_had_before_any_newer_item(build, name):
    model, features = build(name, lengths=[20], max_distance=5)
    (history,) = features["histories"]
    earlier = Features(histories=[history[start:] for start in range(20)])
    assert_close(model.states(features.history([])), model.user_vectors(earlier))


@pytest.mark.parametrize("name", ["sasrec", "hstu"])
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_dropout_acts_in_training(build, name, dropout):
    model, features = build(name, dropout=dropout)
    evaluated = model.user_vectors(features)
    assert torch.equal(model.train().user_vectors(features), evaluated) == (dropout == 0)


@pytest.mark.parametrize("name", WITH_HISTORY)
def test_a_row_is_the_same_alone(build, name):
    model, features = build(name)
    alone = [model.user_vectors(Features(histories=[each])) for each in features["histories"]]
    assert_close(torch.cat(alone), model.user_vectors(features))


@pytest.mark.parametrize("name", WITH_HISTORY)
@pytest.mark.parametrize("lengths", [[0, 0], [0, 3]])
def test_empty_histories_give_every_weight_a_finite_gradient(build, name, lengths):
    model, features = build(name, lengths=lengths, output_dim=4)
    total = model.train().user_vectors(features).sum() + model.item_vectors(features["user"]).sum()
    gradients = torch.autograd.grad(total, list(model.parameters()))
    assert all(each.isfinite().all() for each in (total, *gradients))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dssm", {"output_dim": None, "output_bias": True}, "no effect without an output_dim"),
        ("sasrec", {"num_heads": 3}, "3 heads do not divide the width 4"),
        ("mind", {"extra": [TAGS | {"embedding_dim": 8}]}, r"widths are \[4, 8\]"),
        ("mind", {"capsules": {"num_iters": 1, "routing_logits_scale": 2}}, "no effect with one round"),
        ("mind", {"capsules": {"routing_init_method": "zeros", "routing_logits_stddev": 2}}, "no effect"),
    ],
)
def test_mistakes_are_refused(build, name, options, message):
    with pytest.raises(RecError, match=message):
        build(name, **options)
