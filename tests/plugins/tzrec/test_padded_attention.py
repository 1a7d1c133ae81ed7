"""The encoders that attend as TorchEasyRec's do, against the same layers over padded histories."""

import pytest
import torch
from torch.nn import functional

from rec.config.base import configure
from rec.nn import MLP, Jagged
from rec.plugins.registry import Plugins

LENGTHS = torch.tensor([3, 0, 1, 5])
IS_ITEM = torch.arange(5) < LENGTHS[:, None]
WITH_STATISTICS = pytest.mark.parametrize("options", [{"norm": "batch"}, {"activation": "dice"}], ids=str)


def encode(name, **options):
    """An encoder in training, its options, a narrow query, padded items, and what it makes of them."""
    torch.manual_seed(0)
    component = Plugins().load("rec.encoders", name)
    config = configure(component, options, Plugins())
    encoder = component(config, 3, 4)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    query, items = torch.randn(4, 3), torch.randn(4, 5, 4) * IS_ITEM[..., None]
    encoded = encoder(query, Jagged(items[IS_ITEM], LENGTHS))
    return encoder, config, functional.pad(query, (0, 1))[:, None].expand_as(items), items, encoded


@WITH_STATISTICS
def test_dins_statistics_count_the_padding(options):
    encoder, config, query, items, encoded = encode("tzrec_din", hidden_units=[6], **options)
    scorer = torch.nn.Sequential(MLP(16, config), torch.nn.Linear(6, 1, bias=False))
    scorer.load_state_dict(dict(zip(scorer.state_dict(), encoder.state_dict().values(), strict=True)))
    scores = scorer(torch.cat([query, items, query - items, query * items], 2).flatten(0, 1)).view(4, 5)
    weights = scores.masked_fill(~IS_ITEM, -1e9).softmax(1)
    torch.testing.assert_close(encoded, (weights[..., None] * items).sum(1))


@WITH_STATISTICS
def test_the_windows_statistics_count_the_padding_and_the_items_after_them(options):
    encoder, _, query, items, encoded = encode("tzrec_window_attention", windows=[1, 3], **options)
    hidden = encoder.mlp(torch.cat([items, items * query, query], 2).flatten(0, 1))
    weighted = encoder.activation(encoder.linear(hidden)).view(4, 5, 1) * items
    later = weighted[:, 1:4].sum(1) / torch.tensor([[2], [1], [1], [3]])
    torch.testing.assert_close(encoded, torch.cat([weighted[:, 0], later, query[:, 0]], 1))


def test_self_attention_is_torchs_after_a_projection():
    encoder, _, _, items, encoded = encode("tzrec_self_attention", attention_dim=6, num_heads=3)
    attention, projections = torch.nn.MultiheadAttention(6, 3), encoder.projections
    attention.in_proj_weight, attention.in_proj_bias = projections.weight, projections.bias
    attention.out_proj = encoder.output
    for row, length in enumerate(LENGTHS):
        inputs = projections.first(items[row, :length]).chunk(3, 1)
        torch.testing.assert_close(encoded[row], attention(*inputs)[0].mean(0) if length else torch.zeros(6))
