import math
from math import exp, log

import pytest
import torch

from rec import LabelRange, RecError
from rec.config.base import configure
from rec.plugins.registry import Plugins

LOGITS = [[log(4)], [log(4)]]  # A probability of 0.8.


def loss(name, **options):
    plugins = Plugins()
    config = configure(plugins.load("rec.losses", name), {"type": name, **options}, plugins)
    return config.component(config)


def per_row(name, outputs, labels, **options):
    return loss(name, **options).per_row(torch.tensor(outputs), torch.tensor(labels)).tolist()


def test_binary_cross_entropy_and_its_smoothing():
    assert per_row("binary_cross_entropy", LOGITS, [1, 0]) == pytest.approx([-log(0.8), -log(0.2)])
    assert per_row("binary_cross_entropy", LOGITS, [1, 0], label_smoothing=0.2) == pytest.approx(
        [-0.9 * log(0.8) - 0.1 * log(0.2), -0.1 * log(0.8) - 0.9 * log(0.2)]
    )


def test_softmax_cross_entropy_and_its_smoothing():
    name, logits = "softmax_cross_entropy", [[log(1), log(2), log(7)]]
    assert per_row(name, logits, [1.0], num_classes=3) == pytest.approx([-log(0.2)])
    assert per_row(name, logits, [2], num_classes=3, label_smoothing=0.3) == pytest.approx(
        [-0.1 * log(0.1) - 0.1 * log(0.2) - 0.8 * log(0.7)]
    )
    softmax = loss(name, num_classes=3)
    assert (softmax.outputs, softmax.label_range) == (3, LabelRange(0, 2, whole=True))
    assert softmax.predictions(torch.tensor(logits))[0].tolist() == pytest.approx([0.1, 0.2, 0.7])


def test_focal_discounts_easy_rows_and_weighs_classes():
    assert per_row("focal", LOGITS, [1, 0]) == pytest.approx(
        [-0.5 * 0.2**2 * log(0.8), -0.5 * 0.8**2 * log(0.2)]
    )
    assert per_row("focal", LOGITS, [1, 0], gamma=1, alpha=0.25) == pytest.approx(
        [-0.25 * 0.2 * log(0.8), -0.75 * 0.8 * log(0.2)]
    )
    assert loss("focal").predictions(torch.tensor(LOGITS)).tolist() == pytest.approx([0.8, 0.8])


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_has_a_gradient_at_saturated_logits(gamma):
    logits = torch.tensor([[200.0], [-200.0], [200.0], [-200.0]], requires_grad=True)
    loss("focal", gamma=gamma).per_row(logits, torch.tensor([1, 1, 0, 0])).sum().backward()
    assert logits.grad[:, 0].tolist() == pytest.approx([0, -0.5, 0.5, 0])


def test_l2_is_the_squared_error():
    assert per_row("l2", [[1.5], [-2.0]], [1, 1]) == [0.25, 9]


def jrc(logits, labels, groups, **options):
    joint = loss("jrc", grouping_key="session", **options)
    return joint.per_row_in_groups(logits, torch.as_tensor(labels), torch.as_tensor(groups))


def test_jrc_by_hand():
    logits = torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    assert jrc(logits, [1, 0], [0, 0]).tolist() == pytest.approx([-log(3 / 4), -log(4 / 5)])
    assert loss("jrc", grouping_key="session").predictions(logits).tolist() == pytest.approx([0.75, 0.2])


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_jrc_equals_a_loop_over_rows(alpha):
    logits = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
    # Two mixed groups, one of a single class, and one of a single row.
    labels, groups = [1, 0, 0, 1, 1, 0, 1, 1], [0, 1, 0, 1, 2, 3, 2, 0]
    rows, expected = logits.tolist(), []
    for row, label, group in zip(rows, labels, groups, strict=True):
        others = zip(rows, labels, groups, strict=True)
        own = exp(row[label])
        rivals = own + sum(exp(other[label]) for other, its, at in others if at == group and its != label)
        expected.append(-alpha * log(own / sum(map(exp, row))) - (1 - alpha) * log(own / rivals))
    assert jrc(logits, labels, groups, alpha=alpha).tolist() == pytest.approx(expected, abs=1e-6)


def test_jrc_is_finite_at_extreme_logits():
    logits = torch.tensor([[0.0, 500.0], [0.0, -500.0], [-500.0, 0.0]], requires_grad=True)
    losses = jrc(logits, [0, 1, 0], [0, 0, 1])
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([250 + log(2) / 2, 750, 250])
    assert logits.grad.flatten().tolist() == pytest.approx([-0.75, 1, 0.75, -1, -0.5, 0.5])


def test_jrc_takes_a_batch_whose_square_would_not_fit_in_memory():
    rows = torch.arange(400_000)
    losses = jrc(torch.zeros(len(rows), 2), rows % 2, rows // 8)
    torch.testing.assert_close(losses, torch.full_like(losses, (log(2) + log(5)) / 2))


def test_a_sum_adds_its_losses_and_scores_as_the_first():
    options = {"losses": ["binary_cross_entropy", "l2"], "weights": [2, 0.5]}
    expected = [-2 * log(0.8) + (log(4) - 1) ** 2 / 2, -2 * log(0.2) + log(4) ** 2 / 2]
    assert per_row("sum", LOGITS, [1, 0], **options) == pytest.approx(expected)
    both = loss("sum", **options)
    assert both.predictions(torch.tensor(LOGITS)).tolist() == pytest.approx([0.8, 0.8])
    assert (both.kind, both.label_range, both.scales_labels) == ("probability", LabelRange(0, 1), False)


def test_a_sum_hands_groups_to_the_loss_that_compares_them():
    losses = [{"type": "softmax_cross_entropy", "num_classes": 2}, {"type": "jrc", "grouping_key": "s"}]
    both, logits = loss("sum", losses=losses), torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    found = both.per_row_in_groups(logits, torch.tensor([1, 0]), torch.tensor([0, 0]))
    assert both.grouping_key == "s"
    assert found.tolist() == pytest.approx([-2 * log(3 / 4), -2 * log(4 / 5)])


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("sum", {"losses": ["l2", "focal"], "weights": [1]}, "1 values for 2 losses"),
        ("sum", {"losses": ["l2", {"type": "jrc", "grouping_key": "s"}]}, "same number of outputs"),
        ("sum", {"losses": [{"type": "jrc", "grouping_key": x} for x in "ab"]}, "same grouping_key"),
        ("binary_cross_entropy", {"label_smoothing": 1}, "label_smoothing"),
        ("softmax_cross_entropy", {}, "num_classes"),
        ("softmax_cross_entropy", {"num_classes": 1}, "num_classes"),
        ("focal", {"gamma": math.inf}, "gamma"),
        ("focal", {"alpha": 1}, "alpha"),
        ("jrc", {}, "grouping_key"),
    ],
)
def test_senseless_options_are_refused(name, options, key):
    with pytest.raises(RecError, match=key):
        loss(name, **options)
