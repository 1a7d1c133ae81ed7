"""Each ranking model against its paper's equations, written out one row and one pair at a time."""

from itertools import combinations, product

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toy import HISTORY, JOB, Project

import rec
from rec import GroupKind, RankModel, RecError
from rec.plugins.registry import Plugins
from rec_models.layers.pairwise import pairwise_products

ROWS = 3
IDS = JOB["features"][:3]
SEQUENCES = [{"history": ["history"], "query": ["item"]}]
NAMES = [
    name
    for name in Plugins().names("rec.models")
    if issubclass(Plugins().load("rec.models", name), RankModel) and name != "tdm"  # It needs a tree.
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("rank"))


@pytest.fixture
def build(project):
    """Gives a model of the toy job (three ids of width 4 and a number), and random values for its groups."""

    def build(name, outputs=1, job=None, **options):
        loss = {"type": "softmax_cross_entropy", "num_classes": outputs} if outputs > 1 else "l2"
        project.define(model={"type": name, **options}, loss=loss, **job or {})
        loaded = project.job("data.conventions=pyfg")  # The number then has no flag, and is one wide.
        layout = rec.create_task(loaded).layout
        torch.manual_seed(0)
        model = rec.create_task(loaded).create_model(layout).double()
        for parameter in model.parameters():
            # A bias of zero or a gain of one would hide its place in the equations.
            parameter.data += 0.1 * torch.randn_like(parameter)

        def shape(group):
            if layout.kinds[group] is GroupKind.FIRST_ORDER:
                return len(layout.groups[group]), outputs
            return layout.fields(group) if layout.kinds[group] is GroupKind.FIELDS else (layout.width(group),)

        return model, {group: torch.randn(ROWS, *shape(group)).double() for group in layout.groups}

    return build


def assert_each_row(model, features, equation):
    expected = [equation(**{group: values[row] for group, values in features.items()}) for row in range(ROWS)]
    assert_close(model.predict(features), torch.stack(expected))


def sizes(module):
    """The widths into and out of each linear layer."""
    return [(each.in_features, each.out_features) for each in module.modules() if isinstance(each, nn.Linear)]


def normalized(values, norm):
    return (values - values.mean()) / (values.var(correction=0) + 1e-5).sqrt() * norm.weight + norm.bias


def pair_products(fields):
    return sum(first * second for first, second in combinations(fields, 2))


def cin_sums(cin, fields):
    maps, sums = fields, []
    for layer in cin.layers:
        pairs = [before * field for before, field in product(maps, fields)]
        maps = [sum(w * pair for w, pair in zip(weights, pairs, strict=True)) for weights in layer.weight]
        sums += [each.sum() for each in maps]
    return torch.stack(sums)


# Rocket Launching's large network learns through its loss terms, which test_every_model.py covers.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"din", "rocket_launching"}))
@pytest.mark.parametrize(
    ("features", "outputs"), [(IDS, 1), (JOB["features"], 3)], ids=["only ids", "three classes"]
)
def test_defaults_leave_no_weight_without_a_gradient(build, name, features, outputs):
    model, values = build(name, outputs, {"features": features})
    logits = model.predict(values)
    assert logits.shape == (ROWS, outputs)
    (logits.log_softmax(1)[:, 0] if outputs > 1 else logits).sum().backward()
    assert [key for key, each in model.named_parameters() if each.grad.abs().max() < 1e-12] == []


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"din"}))
def test_mixed_precision_gives_nearly_the_same_logits(build, name):
    model, values = build(name)
    exact = model.predict(values)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model.float().predict({group: each.float() for group, each in values.items()})
    assert_close(rough.double(), exact, rtol=0.1, atol=0.3)


def test_wide_and_deep_adds_its_parts(build):
    model, features = build("wide_and_deep", hidden_units=[5])
    assert sizes(model) == [(13, 5), (5, 1)]
    assert_each_row(model, features, lambda wide, deep: sum(wide) + model.output(model.deep(deep)))


def test_deepfm_adds_the_dot_product_of_every_pair(build):
    model, features = build("deepfm", hidden_units=[5])
    assert set(model.state_dict()) == {"deep.0.0.weight", "deep.0.0.bias", "output.weight", "output.bias"}
    assert_each_row(
        model,
        features,
        lambda wide, fm, deep: sum(wide) + pair_products(fm).sum() + model.output(model.deep(deep)),
    )


def test_pairwise_products_have_the_derivatives_that_finite_differences_give():
    fields = torch.randn(3, 4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(pairwise_products, fields.requires_grad_())
    assert torch.autograd.gradgradcheck(pairwise_products, fields)
    slopes = torch.func.grad(lambda fields: pairwise_products(fields).sum())(fields)
    assert_close(slopes, fields.sum(dim=1, keepdim=True) - fields)


def test_deepfm_pairs_change_the_probabilities_of_classes(build):
    model, features = build("deepfm", outputs=3)
    without_pairs = model.predict(features | {"fm": torch.zeros_like(features["fm"])})
    pairs = torch.stack([pair_products(fields) @ model.pair_weights for fields in features["fm"]])
    assert_close(model.predict(features), without_pairs + pairs)
    assert not torch.allclose(model.predict(features).softmax(1), without_pairs.softmax(1), atol=0.01)


@pytest.mark.parametrize(
    ("name", "interactions", "width"),
    [
        ("wide_and_deep", lambda model: [], 0),
        ("deepfm", lambda model, fm: [pair_products(fm)], 4),
        ("xdeepfm", lambda model, cin: [cin_sums(model.cin, cin)], 32),
    ],
)
def test_a_final_mlp_takes_the_parts_side_by_side(build, name, interactions, width):
    model, features = build(name, outputs=3, hidden_units=[5], final={"hidden_units": [7]})

    def equation(wide, deep, **fields):
        parts = [sum(wide), *interactions(model, **fields), model.deep(deep)]
        return model.output(model.final(torch.cat(parts)))

    assert sizes(model.final) == [(3 + width + 5, 7)]
    assert_each_row(model, features, equation)


@pytest.mark.parametrize("maps", [[2], [5, 2, 4]])
def test_xdeepfm_compresses_the_products_of_maps_and_fields(build, maps):
    model, features = build("xdeepfm", cin_layers=maps)

    def equation(wide, cin, deep):
        return sum(wide) + model.output(torch.cat([cin_sums(model.cin, cin), model.deep(deep)]))

    assert [width for _, width in sizes(model.cin)] == maps
    assert_each_row(model, features, equation)


def test_dcn_crosses_by_an_outer_product(build):
    model, features = build("dcn", hidden_units=[5], cross_layers=2, final={"hidden_units": [7]})

    def equation(deep):
        crossed = deep
        for weight, bias in zip(model.cross.weights, model.cross.biases, strict=True):
            crossed = torch.outer(deep, crossed) @ weight.weight[0] + bias + crossed
        return model.output(model.final(torch.cat([crossed, model.deep(deep)])))

    assert sizes(model) == [(13, 1), (13, 1), (13, 5), (18, 7), (7, 1)]
    assert_each_row(model, features, equation)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, [(13, 13), (13, 13), (13, 5), (18, 1)]),
        ({"low_rank": 2}, [(13, 2), (2, 13), (13, 2), (2, 13), (13, 5), (18, 1)]),
        ({"structure": "stacked"}, [(13, 13), (13, 13), (13, 5), (5, 1)]),
        ({"final": {"hidden_units": [7]}}, [(13, 13), (13, 13), (13, 5), (18, 7), (7, 1)]),
        ({"backbone": {"hidden_units": [6]}}, [(13, 6), (6, 6), (6, 6), (13, 5), (11, 1)]),
        (
            {"backbone": {"hidden_units": [6]}, "structure": "stacked"},
            [(13, 6), (6, 6), (6, 6), (6, 5), (5, 1)],
        ),
    ],
)
def test_dcn_v2_crosses_by_a_matrix(build, options, layers):
    model, features = build("dcn_v2", hidden_units=[5], cross_layers=2, **options)

    def equation(deep):
        crossed = first = model.backbone(deep)
        for layer in model.cross.layers:
            if "low_rank" in options:
                matrix, bias = layer[1].weight @ layer[0].weight, layer[1].bias
            else:
                matrix, bias = layer.weight, layer.bias
            crossed = first * (matrix @ crossed + bias) + crossed
        joined = model.deep(crossed) if "structure" in options else torch.cat([crossed, model.deep(deep)])
        return model.output(model.final(joined))

    assert sizes(model) == layers
    assert_each_row(model, features, equation)


@pytest.mark.parametrize("keep_fields", [True, False])
@pytest.mark.parametrize(("units", "layers"), [([4], [(1, 4)]), ([6], [(1, 6), (6, 4)]), (None, [])])
def test_dlrm_takes_each_dot_product_once(build, keep_fields, units, layers):
    options = {"dense_mlp": {"hidden_units": units}} if units else {"job": {"features": IDS}}
    model, features = build("dlrm", hidden_units=[5], keep_fields=keep_fields, **options)

    def equation(sparse, dense):
        numbers = [model.dense.projection(model.dense.mlp(dense))] if units else []
        dots = torch.stack([first @ second for first, second in combinations([*sparse, *numbers], 2)])
        return model.output(model.top(torch.cat([dots, *(sparse if keep_fields else []), *numbers])))

    assert sizes(model)[:-2] == layers
    assert_each_row(model, features, equation)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, [(13, 13), (13, 13), (13, 6)] * 2),
        ({"mask_units": 3}, [(13, 3), (3, 13), (13, 6)] * 2),
        ({"structure": "serial", "mask_ratio": 2}, [(13, 26), (26, 13), (13, 6), (13, 12), (12, 6), (6, 6)]),
    ],
)
def test_masknet_masks_by_the_unnormalized_features(build, options, blocks):
    model, features = build("masknet", blocks=2, block_units=6, hidden_units=[5], **options)
    first, second = model.masked.blocks

    def masked(block, values, deep):
        mask = block.mask[2](block.mask[0](deep).relu())
        return normalized(block.hidden[0].weight @ (mask * values), block.hidden[1]).relu()

    def equation(deep):
        values = normalized(deep, model.masked.norm)
        if "structure" in options:
            joined = masked(second, masked(first, values, deep), deep)
        else:
            joined = torch.cat([masked(first, values, deep), masked(second, values, deep)])
        return model.output(model.masked.top(joined))

    assert sizes(model.masked.blocks) == blocks
    assert_each_row(model, features, equation)


@pytest.mark.parametrize(("gated", "heads", "outputs"), [(True, 2, 3), (False, 1, 1)])
def test_final_mlp_fuses_matching_heads_of_gated_streams(build, gated, heads, outputs):
    contexts = {"first_context": ["user"], "second_context": ["item", "price"]} if gated else {}
    options = {"second": {"hidden_units": [4]}, "gate": {"hidden_units": [3]} if gated else None}
    job = {"feature_groups": contexts}
    model, features = build("final_mlp", outputs, job, hidden_units=[6], heads=heads, **options)

    def stream(layers, deep, context):
        return layers.mlp(2 * layers.gate[1](layers.gate[0](context)).sigmoid() * deep if gated else deep)

    def equation(deep, first_context=None, second_context=None):
        x, y = stream(model.first, deep, first_context), stream(model.second, deep, second_context)
        matrices = [torch.block_diag(*model.fusion.bilinear[..., output]) for output in range(outputs)]
        return model.fusion.linear(torch.cat([x, y])) + torch.stack([x @ each @ y for each in matrices])

    assert sizes(model.first) == [(13, 6), *[(4, 3), (3, 13)] * gated]
    assert sizes(model.second) == [(13, 4), *[(5, 3), (3, 13)] * gated]
    assert len(model.fusion.bilinear) == heads
    assert_each_row(model, features, equation)


def test_wukong_stacks_factorization_machines(build):
    layer = {"fm_fields": 2, "linear_fields": 3, "rank": 2, "hidden_units": [7]}
    model, features = build(
        "wukong", layers=[layer, layer], dense_mlp={"hidden_units": [4]}, hidden_units=[5]
    )

    def equation(sparse, dense):
        fields = torch.stack([*sparse, model.dense.mlp(dense)])
        for each in model.layers:
            norm, mlp, linear, _ = each.fm
            dots = (fields @ fields.T) @ each.mixtures.weight.T
            fm = linear(mlp(normalized(dots.flatten(), norm))).reshape(2, 4)
            residual = fields if len(fields) == 5 else each.residual.weight @ fields
            summed = torch.cat([fm, each.linear.weight @ fields]) + residual
            fields = torch.stack([normalized(field, each.norm) for field in summed])
        return model.output(model.top(fields.flatten()))

    assert sizes(model.dense) == [(1, 4)]
    assert sizes(model.layers[0]) == [(4, 2), (8, 7), (7, 8), (4, 3), (4, 5)]
    assert sizes(model.layers[1]) == [(5, 2), (10, 7), (7, 8), (5, 3)]
    assert_each_row(model, features, equation)


def test_multi_tower_joins_towers_and_histories(build):
    groups = {"user": ["user"], "items": ["item", "tags", "price"]}
    job = {"features": [*JOB["features"], HISTORY], "feature_groups": groups}
    towers = {"user": {"hidden_units": [3]}, "items": {"hidden_units": [6]}}
    model, features = build("multi_tower", job=job, towers=towers, sequences=SEQUENCES, hidden_units=[5])

    def equation(user, items, encoded):
        return model.output(model.top(torch.cat([model.towers[0](items), model.towers[1](user), encoded])))

    assert sizes(model.towers) + sizes(model.top) == [(9, 6), (4, 3), (6 + 3 + 4, 5)]
    assert_each_row(model, features, equation)


def test_multi_tower_is_by_default_one_tower_over_everything(build):
    model, _ = build("multi_tower")
    assert sizes(model) == [(13, 256), (256, 128), (128, 64), (64, 1)]


def test_din_takes_the_encoded_history_beside_the_features(build):
    job = {"features": [*JOB["features"], HISTORY]}
    model, features = build("din", job=job, sequences=SEQUENCES, hidden_units=[5])
    assert sizes(model.deep) == [(13 + 4, 5)]
    assert_each_row(model, features, lambda deep: model.output(model.deep(deep)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("din", {}, "sequences: din needs a history"),
        ("dlrm", {"keep_fields": False, "job": {"features": IDS[:1]}}, "keep_fields: one field alone"),
        ("final_mlp", {"heads": 5}, "heads: the streams end at widths 64 and 64"),
        ("masknet", {"mask_units": 4, "mask_ratio": 2}, "mask_units or mask_ratio, not both"),
        ("multi_tower", {"towers": {"a": {}, "b": {}}}, "'a' and 'b' have the same features"),
        ("multi_tower", {"towers": {"encoded": {}}}, "cannot name a tower"),
        ("wukong", {"job": {"features": [IDS[0] | {"embedding_dim": 1}]}}, "embedding_dim above 1"),
        ("xdeepfm", {"cin_layers": []}, "cin_layers"),
    ],
)
def test_what_cannot_work_is_refused(build, name, options, message):
    with pytest.raises(RecError, match=message):
        build(name, **options)
