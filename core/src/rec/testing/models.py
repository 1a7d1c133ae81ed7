"""What training, checkpoints and exports rely on in a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rec.config.base import configure
from rec.model.base import BaseModel, MultiTaskRank
from rec.model.match import SequentialModel
from rec.nn.jagged import Jagged
from rec.plugins.registry import Plugins
from rec.testing.bench import ROWS, Bench
from rec.testing.subject import Subject, configured, require, surviving

_MOST_STEPS = 300


def check_model(model: Subject, *, feature_groups: Mapping[str, Sequence[str]] | None = None) -> None:
    """Check that a model scores rows independently, trains every weight, survives a checkpoint, and learns.

    Its options and `feature_groups` may name the features `user`, `item`, `tags` (ids), `price` (a number)
    and `history` (a sequence of items). A model that `reads` them also has `numbers` (one for each item of
    the history) and `candidates` (a sequence with the row's item alone).
    """
    config = configured("rec.models", model)
    if issubclass(config.component, MultiTaskRank) and not config.tasks:
        config = configure(config.component, dict(config) | {"tasks": ["clicked", "bought"]}, Plugins())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if "classes" in config.component.kinds:
            wider = Bench(config, feature_groups or {}, outputs=3)
            _check_outputs(wider, wider.new_model())
        bench = Bench(config, feature_groups or {}, outputs=1)
        subject = bench.new_model()
        _check_outputs(bench, subject)
        _check_restoring(bench, subject)
        _check_gradients(bench, subject)
        _check_learning(bench, subject)
        _check_rows_apart(bench, subject)
        if isinstance(subject, SequentialModel):
            _check_causality(bench, subject)


def _check_outputs(bench: Bench, model: BaseModel) -> None:
    remedy = "It must return its result, read only the groups that `groups` names, and fit their widths."
    with surviving("`predict`", remedy):
        outputs, rows = bench.predict(model), ROWS.num_rows
    shapes = [list(each.shape) for each in outputs]
    if bench.is_match:
        users, items = shapes
        require(
            len(users) <= 3 and [users[0], users[-1]] == items and items[0] == rows,
            f"the towers gave shapes {users} and {items} for {rows} rows",
            "Give [rows, dim] from both, or [rows, interests, dim] for users.",
        )
    else:
        wanted = [[rows, bench.outputs]] * len(getattr(bench.config, "tasks", [None]))
        require(
            shapes == wanted,
            f"`predict` gave shapes {shapes}, not {wanted}",
            "Give a tensor for each task, and size its last layer by the constructor's `outputs`.",
        )
    require(
        all(each.isfinite().all() for each in outputs),
        "an output is not finite",
        "A row may have no ids and an empty history: look for a division by zero, or an empty softmax.",
    )
    with surviving("training on one row", "A last batch may be so small. rec.nn.MLP's batch norm allows it."):
        bench.predict(model, bench.parse(ROWS[-1:]))


@torch.no_grad()
def _check_restoring(bench: Bench, model: BaseModel) -> None:
    outputs = bench.predict(model.eval())
    require(
        _close(bench.predict(model), outputs),
        "the same rows get other scores each time in evaluation",
        "Draw at random only if self.training, as nn.Dropout does.",
    )
    restored = bench.new_model().eval()
    restored.load_state_dict(model.state_dict())
    require(
        _close(bench.predict(restored), outputs),
        "a model restored from its state_dict gives other scores",
        "Keep layers in an nn.ModuleList, not a list, and tensors as an nn.Parameter or a buffer.",
    )


def _check_gradients(bench: Bench, model: BaseModel) -> None:
    with surviving("`loss_terms`", "It is given the features with their labels, and what `predict` gave."):
        terms = dict(bench.loss_terms(model.train()))
    for name, term in terms.items():
        require(
            isinstance(term, Tensor) and term.shape in ((), (ROWS.num_rows,)) and term.isfinite().all(),
            f"the loss term {name!r} is not a tensor of finite numbers, of shape [rows] or []",
            "Give one number for each row, or their mean. A row may have no ids.",
        )
    sum((term.mean() for term in terms.values()), _loss(bench, bench.predict(model))).backward()
    weights: dict[str, Tensor] = {name: x for name, x in model.named_parameters() if x.requires_grad}
    weights |= {f"the table {name}": table for name, table in bench.tables.items()}
    idle = [name for name, weight in weights.items() if weight.grad is None]
    require(
        not idle,
        f"no gradient reaches {', '.join(idle)}",
        "Use or remove it, and detach nothing on the way: several ranks wait for every gradient.",
    )
    broken = [name for name, x in weights.items() if x.grad is not None and not x.grad.isfinite().all()]
    require(
        not broken,
        f"the gradient of {', '.join(broken)} is not finite",
        "An empty feature's vector is all zeros: look for a root, a norm or a logarithm of it.",
    )


def _check_learning(bench: Bench, model: BaseModel) -> None:
    groups: list[dict[str, Any]] = [
        {"params": model.parameters()},
        {"params": bench.tables.values(), "lr": 0.05},
    ]
    optimizer = torch.optim.Adam(groups, lr=0.003)
    for _ in range(_MOST_STEPS):
        loss = _loss(bench, bench.predict(model))
        if loss < 0.3:
            return
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    require(
        False,
        f"{ROWS.num_rows} rows were not learned in {_MOST_STEPS} steps: the loss is still {loss:.2f}",
        "End in a linear layer, with no sigmoid, softmax or ReLU after it: the loss applies its own.",
    )


@torch.no_grad()
def _check_rows_apart(bench: Bench, model: BaseModel) -> None:
    together = bench.predict(model.eval())
    for row in range(ROWS.num_rows):
        require(
            _close(
                bench.predict(model, bench.parse(ROWS.slice(row, 1))), [x[row : row + 1] for x in together]
            ),
            f"row {row} gets another score alone than in its batch",
            "Reduce over features and never over rows, which are dim 0, and mask any padding.",
        )


@torch.no_grad()
def _check_causality(bench: Bench, model: SequentialModel) -> None:
    history = bench.embed(model, bench.batch).history(model.history)
    is_older = history.positions > 0
    changed = torch.where(is_older.unsqueeze(1), history.values, torch.randn_like(history.values))
    require(
        _close([model.states(Jagged(changed, history.lengths))[is_older]], [model.states(history)[is_older]]),
        "the state after an item depends on a newer item, which is what it must predict",
        "A history has its newest item first: let each item see only itself and those after it.",
    )


def _loss(bench: Bench, outputs: list[Tensor]) -> Tensor:
    rows = torch.arange(ROWS.num_rows)
    if bench.is_match:
        users, items = outputs
        scores = (users.reshape(len(rows), -1, items.shape[1]) @ items.T).amax(1)
        # The last user has nothing to be told apart by. Vectors may have a length of 1, hence the factor.
        return functional.cross_entropy(5 * scores[:-1], rows[:-1])
    logits = torch.cat(outputs, dim=1)
    return functional.binary_cross_entropy_with_logits(logits, (rows % 2.0).unsqueeze(1).expand_as(logits))


def _close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4)
        for a, b in zip(found, expected, strict=True)
    )
