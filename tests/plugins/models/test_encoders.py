"""Each sequence encoder against a loop over rows, and the jagged operations that they use."""

import pytest
import torch
from toy import HISTORY, JOB, Project

from rec import RecError
from rec.config.base import configure
from rec.nn import MLP, Jagged
from rec.plugins.registry import Plugins

NAMES = Plugins().names("rec.encoders")
LENGTHS = [3, 0, 1, 7, 2, 0]


def build(name, query_width=4, **options):
    torch.manual_seed(0)
    component = Plugins().load("rec.encoders", name)
    config = configure(component, options, Plugins())
    encoder = component(config, query_width, 4)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return encoder, config


def inputs(lengths=LENGTHS, query_width=4):
    values = torch.randn(sum(lengths), 4, requires_grad=True)
    return torch.randn(len(lengths), query_width), Jagged(values, torch.tensor(lengths, dtype=torch.int32))


def rows_of(history):
    return history.values.split(history.lengths.tolist())


def assert_matches(encoder, one_row, query, history):
    """In values, and in the items' gradient."""
    actual = encoder(query, history)
    expected = torch.stack([one_row(*row) for row in zip(query, rows_of(history), strict=True)])
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(each, history.values, direction) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)


def concatenating_attention(encoder, config):
    """DIN as its paper draws it, with the encoder's weights."""
    scorer = torch.nn.Sequential(MLP(16, config), torch.nn.Linear(config.hidden_units[-1], 1, bias=False))
    weights = encoder.attention.state_dict().values()
    scorer.eval().load_state_dict(dict(zip(scorer.state_dict(), weights, strict=True)))

    def attend(query, items):
        query = encoder.query(query).expand_as(items)
        return scorer(torch.cat([query, items, query - items, query * items], dim=1))[:, 0].softmax(0) @ items

    return attend


@pytest.mark.parametrize("query_width", [2, 4, 7])
@pytest.mark.parametrize(
    "options", [{}, {"hidden_units": [5], "activation": "dice", "bias": False}, {"norm": "batch"}], ids=str
)
def test_din_equals_an_mlp_over_the_concatenation(query_width, options):
    encoder, config = build("din", query_width, **options)
    attend = concatenating_attention(encoder, config)
    assert_matches(encoder.eval(), attend, *inputs(query_width=query_width))


def test_multi_window_din_attends_within_each_window():
    encoder, config = build("multi_window_din", windows=[2, 1, 3])
    attend = concatenating_attention(encoder, config)

    def one_row(query, items):
        return torch.cat([attend(query, window) for window in (items[:2], items[2:3], items[3:6])])

    assert_matches(encoder, one_row, *inputs())


@pytest.mark.parametrize("query_width", [2, 4, 7])
def test_simple_attention_weighs_by_dot_products(query_width):
    encoder, _ = build("simple_attention", query_width)

    def one_row(query, items):
        projected = query if query_width == 4 else encoder.query.weight @ query
        return (items @ projected).softmax(0) @ items

    assert_matches(encoder, one_row, *inputs(query_width=query_width))


@pytest.mark.parametrize(
    ("method", "reduce"), [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)]
)
def test_pooling_reduces_each_row(method, reduce):
    encoder, _ = build("pooling", method=method)
    assert_matches(encoder, lambda _, items: reduce(items, 0) if len(items) else torch.zeros(4), *inputs())


def test_self_attention_is_the_mean_of_each_heads_attention():
    encoder, _ = build("self_attention", attention_dim=6, num_heads=3)

    def one_row(_, items):
        queries, keys, values = ((items @ part.T).chunk(3, 1) for part in encoder.projections.weight.chunk(3))
        heads = [(q @ k.T / 2**0.5).softmax(1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
        return (torch.cat(heads, 1) @ encoder.output.weight.T).sum(0) / max(len(items), 1)

    assert_matches(encoder, one_row, *inputs())


@pytest.mark.parametrize("name", ["din", "self_attention"])
def test_dropout_acts_only_in_training(name):
    dropping, plain, batch = build(name, dropout=0.5)[0], build(name)[0], inputs()
    assert not torch.allclose(dropping(*batch), plain(*batch))
    assert torch.equal(dropping.eval()(*batch), plain(*batch))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("self_attention", {"num_heads": 5}, "5 heads do not divide"),
        ("din", {"hidden_units": []}, "hidden_units"),
        ("multi_window_din", {"windows": []}, "windows"),
    ],
)
def test_options_that_cannot_work_are_refused(name, options, message):
    with pytest.raises(RecError, match=message):
        build(name, **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lengths", [LENGTHS, [0, 0], [0], [1]], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("pooling", {"method": "max"}),
        ("din", {"norm": "batch", "activation": "dice"}),
    ],
    ids=str,
)
def test_an_empty_history_gives_zeros_and_finite_gradients(name, options, lengths, dtype):
    encoder, config = build(name, **options)
    query, history = inputs(lengths)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        encoded = encoder(query, history)
    assert encoded.shape == (len(lengths), encoder.width(config, 4, 4))
    of_history = encoded[:, :-4] if "window_attention" in name else encoded  # The query follows the windows.
    assert not of_history[history.lengths == 0].any()
    # Ranks wait for one another's gradients, so none may be missing.
    gradients = torch.autograd.grad(encoded.sum(), [history.values, *encoder.parameters()])
    assert all(each.isfinite().all() for each in (encoded, *gradients, *encoder.buffers()))


@pytest.mark.parametrize("name", NAMES)
def test_a_row_is_encoded_alike_alone_and_beside_longer_ones(name):
    encoder, _ = build(name)

    def alone(query, items):
        return encoder(query[None], Jagged(items, torch.tensor([len(items)])))[0]

    assert_matches(encoder, alone, *inputs([*LENGTHS, 60]))


@pytest.mark.parametrize("name", NAMES)
def test_a_job_trains_with_it(name, tmp_path):
    query = ["item", "user"] if Plugins().load("rec.encoders", name).takes_query else []
    project = Project(tmp_path)
    sequences = [{"history": ["history"], "query": query, "encoder": name}]
    project.define(features=[*JOB["features"], HISTORY], model=JOB["model"] | {"sequences": sequences})
    assert project.run("train.num_epochs=3").metrics["auc"] > 0.7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_rows_and_large_scores_survive_half_precision(dtype):
    history = Jagged(torch.full((4096, 1), 32.0, dtype=dtype), torch.tensor([4096, 0]))
    weights = history.softmax(torch.full((4096,), 60000.0, dtype=dtype))
    assert weights.unique().tolist() == [1 / 4096]
    for reduced in (history.mean(), history.sum(weights), history.max()):
        assert (reduced.dtype, reduced.tolist()) == (dtype, [[32], [0]])


def test_padding_follows_each_rows_items():
    padded, is_item = Jagged(torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([1, 0, 2])).padded()
    assert padded.squeeze(2).tolist() == [[1, 0], [0, 0], [2, 3]]
    assert is_item.tolist() == [[True, False], [False, False], [True, True]]


@pytest.fixture
def din_by_kernels(monkeypatch):
    """A DIN in training, and its twin in double precision, which the kernels do not take."""
    monkeypatch.setattr("rec_models.encoders.din._FEWEST_ITEMS_FOR_KERNELS", 0)

    def both(hidden_units):
        encoder, _ = build("din", hidden_units=hidden_units)
        return encoder, build("din", hidden_units=hidden_units)[0].double()

    return both


def din_gradients(encoder, query, history, order=1):
    kind = next(encoder.parameters()).dtype
    query, items = (each.detach().to(kind).requires_grad_() for each in (query, history.values))
    outputs = encoder(query, Jagged(items, history.lengths))
    assert ("Attend" in outputs.grad_fn.name()) == (kind == torch.float32)
    loss = outputs.sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, items, create_graph=True)[0].square().sum()
    return [outputs, *torch.autograd.grad(loss, [query, items, *encoder.parameters()])]


@pytest.mark.parametrize(
    ("hidden_units", "lengths", "order"),
    [([64, 32], LENGTHS * 50, 1), ([43, 9], [90, *LENGTHS], 1), ([1, 1], [0, 0], 1), ([8, 4], LENGTHS, 2)],
)
def test_dins_kernels_give_the_values_and_gradients_of_torch(din_by_kernels, hidden_units, lengths, order):
    encoders, batch = din_by_kernels(hidden_units), inputs(lengths)
    results = [din_gradients(each, *batch, order) for each in encoders]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_dins_kernels_give_the_same_bits_on_any_number_of_threads(din_by_kernels, monkeypatch):
    (encoder, _), batch, results = din_by_kernels([64, 32]), inputs(LENGTHS * 100), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(din_gradients(encoder, *batch))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_first_item_of_an_empty_row_is_zeros():
    history = Jagged(torch.arange(1.0, 6).unsqueeze(1), torch.tensor([0, 3, 0, 2, 0]))
    assert history.first().flatten().tolist() == [0, 1, 0, 4, 0]
