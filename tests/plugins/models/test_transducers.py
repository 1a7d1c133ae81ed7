"""The HSTU models against a token-by-token statement of what they compute, and as users run them."""

import math
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import layer_norm, normalize, silu
from toy import Project

import rec
from rec.embedding.plain_lookups import PlainLookups
from rec_models.transducer import attention

ITEMS = {"type": "id", "num_buckets": 12, "embedding_dim": 8, "embedding_name": "items"}
FEATURES = [
    {"name": "user", "type": "id", "expression": "user:user", "num_buckets": 5, "embedding_dim": 4},
    {"name": "city", "type": "id", "expression": "user:city", "num_buckets": 5, "embedding_dim": 4},
    {"name": "past", "expression": "user:past", "sequence_length": 9, **ITEMS},
    *(
        {"name": name, "type": "raw", "expression": f"user:{name}", "sequence_length": 9}
        for name in ("did", "stayed", "when")
    ),
    {"name": "offer", "sequence_delim": ";", **ITEMS},
    {"name": "shown", "type": "raw", "sequence_delim": ";"},
    {"name": "kind", "expression": "offer", "sequence_delim": ";", **ITEMS, "embedding_name": "kind"},
]
SMALL = {"dim": 16, "num_layers": 1, "value_dim": 8, "attention_dim": 8, "dropout": 0, "input_dropout": 0}
ACTIONS = {"feature": "did", "masks": [1, 2], "projection": {"units": 16}}
HISTORY = SMALL | {"history": ["past"], "actions": ACTIONS, "times": "when", "attention_divisor": 4}
MODEL = HISTORY | {
    "type": "dlrm_hstu",
    "context": "none",
    "candidates": ["offer"],
    "request_time": "shown",
    "projection": {"units": 16},
    "candidate_units": 16,
    "tower": {"hidden_units": [16]},
    "tasks": [
        {"name": "click", "label": "bits", "bitmask": 1},
        {"name": "like", "label": "bits", "bitmask": 4},
    ],
}
TRAIN = {
    "sparse_optimizer": {"type": "adagrad", "lr": 0.05},
    "dense_optimizer": {"type": "adam", "lr": 0.01},
    "tensorboard": False,
    "report": False,
}


@cache
def rows(count, seed):
    """Half of the items are of each kind. A user's actions tell which kind they click, and they like anything
    if they were here lately. Without actions and times, both labels are coin tosses."""
    random, found = np.random.default_rng(seed), []
    for row in range(count):
        kind, is_recent, length = random.integers(2), random.integers(2), random.integers(2, 7)
        past = random.integers(0, 12, length)
        offer, now = random.integers(0, 12, random.integers(0, 4)), 1_000_000 + random.integers(100_000)
        found.append(
            {
                "user": row % 5,
                "city": row % 3,
                "past": past,
                "did": np.where(np.arange(length) % 3 == 2, 3, 1 + kind),
                "stayed": random.integers(0, 60, length),
                "when": now - 50 * np.arange(length) - (100 if is_recent else 6000),
                "offer": offer,
                "shown": now - 7 * np.arange(len(offer)),
                "bits": (offer % 2 == kind) + 2 * random.integers(0, 2, len(offer)) + 4 * is_recent,
                "weight": float(random.integers(1, 4)),
            }
        )
    return pa.Table.from_pylist(found)


def project_in(folder, model=MODEL, **keys):
    project = Project(folder)
    project.write("train", rows(640, 0))
    project.write("eval", rows(100, 1))
    data = {"train": "train.parquet", "eval": "eval.parquet", "label_fields": ["bits"], "batch_size": 32}
    groups = {} if model["context"] == "none" else {"context": ["user", "city"]}
    usual = {"features": FEATURES, "feature_groups": groups, "train": TRAIN}
    project.define(**usual | keys | {"model": model, "data": data | keys.get("data", {})})
    return project


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = project_in(tmp_path_factory.mktemp("hstu"))
    project.run("train.num_epochs=1")
    project.result = project.run("train.num_epochs=3", "train.report=true")
    return project


def test_it_learns_from_actions_and_times_what_items_alone_cannot_tell(trained):
    assert trained.result.eval.metrics["auc_click"] > 0.95
    assert trained.result.eval.metrics["auc_like"] > 0.95
    without = ["model.actions=null", "model.times=null", "model.request_time=null", "train.num_epochs=3"]
    metrics = trained.run_in("blind", *without).eval.metrics
    assert metrics["auc_click"] < 0.65
    assert metrics["auc_like"] < 0.65


def test_scores_are_lists_and_metrics_count_candidates(trained):
    model, table = rec.load_model(trained.export), trained.eval_rows
    scores = model.predict(table.drop_columns("bits"))["score_like"].combine_chunks()
    assert scores.value_lengths() == table["offer"].combine_chunks().value_lengths()
    auc = roc_auc_score(np.asarray(table["bits"].combine_chunks().flatten()) & 4 > 0, scores.flatten())
    assert trained.result.eval.metrics["auc_like"] == pytest.approx(auc)
    assert model.measuring().evaluate(table).metrics == pytest.approx(trained.result.eval.metrics, abs=1e-5)
    assert "several candidates in a row" in (trained.model_dir / "report.html").read_text()


def test_one_users_candidates_may_come_as_rows_and_unknown_ones_are_scored(trained):
    model = rec.load_model(trained.export)
    user = trained.eval_rows.select(["user", "city", "past", "did", "stayed", "when"]).to_pylist()[0]
    together = model.predict({"offer": [[3, 99, 4]], "shown": [[1e6] * 3]}, user=user)["score_click"][0]
    apart = model.predict({"offer": [3, 99, 4], "shown": [1e6] * 3}, user=user)["score_click"]
    np.testing.assert_allclose(apart.to_pylist(), np.array(together.as_py())[:, None], atol=1e-5)
    assert model.predict({"offer": [""], "shown": [""]}, user=user)["score_click"].to_pylist() == [[]]


def network_of(project):
    """With weights that are all random, and that are large enough for each to matter."""
    task = rec.create_task(project.job())
    task.prepare()
    torch.manual_seed(0)
    tables = {table.name: torch.randn(table.rows, table.width) for table in task.layout.tables}
    network = task.create_network(PlainLookups(task.layout.tables, tables), torch.device("cpu")).eval()
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return task, network, tables


def test_the_loss_is_a_weighted_mean_over_candidates(tmp_path):
    tasks = [
        {"name": "click", "label": "bits", "bitmask": 1, "sample_weight": "weight"},
        {"name": "bits", "loss": {"type": "softmax_cross_entropy", "num_classes": 8}},
    ]
    project = project_in(tmp_path, MODEL | {"tasks": tasks}, data={"sample_weight_fields": ["weight"]})
    (task, network, _), table = network_of(project), project.eval_rows
    batch = task.parser("train").to_batch(task.parser("train").parse(table))
    (click, classes), outputs = network.targets, network(batch).per_target
    bits = table["bits"].combine_chunks()
    labels, weights = np.asarray(bits.flatten()), np.repeat(table["weight"], bits.value_lengths())
    losses = np.logaddexp(0, outputs[0].detach().numpy()[:, 0] * (1 - 2 * (labels & 1)))
    found = click.total_loss(outputs[0], batch).item() / click.total_weight(batch)
    assert found == pytest.approx(np.average(losses, weights=weights), rel=1e-5)
    scores = classes.predictions(outputs[1]).detach()
    column = classes.to_column(scores, batch)
    assert column.type == classes.score_type == pa.list_(pa.list_(pa.float32()))
    np.testing.assert_array_equal(classes.from_column(column), scores)


def test_a_regression_starts_from_the_mean_over_candidates(trained):
    overrides = ["model.tasks=[{name: bits, loss: l2}]", "train.metrics={names: [mse_bits], every_steps: 1}"]
    model = rec.load_model(trained.run_in("regression", "train.num_steps=20", *overrides).export_dir)
    labels = np.asarray(trained.train_rows["bits"].combine_chunks().flatten())
    assert float(model.targets[0].label_scale.mean) == pytest.approx(labels.mean())


def projected(module, vector, context):
    if hasattr(module, "block"):
        return module.block(vector)
    summary = module.summary(context)
    return vector @ module.matrix_norm(module.matrix(summary).view(len(vector), -1)) + module.bias(summary)


def tokens_of(model, tables, row):
    """Those of the context, the history and the candidates, each as a vector and a time."""
    config, part = model.config, model.channels[0]
    context = torch.cat([tables[name][row[name]] for name in ("user", "city")])
    pieces = context.view(len(part.context.weight), -1)
    first = [(x @ w + b, 0) for x, w, b in zip(pieces, part.context.weight, part.context.bias, strict=True)]

    def content(item, is_candidate):
        vector = tables["items"][item]
        if is_candidate and "kind" in config.candidates:
            vector = torch.cat([vector, tables["kind"][item]])
        if config.content == "pad":
            vector = vector if is_candidate else torch.cat([vector, part.content.padding])
        elif config.content != "cut":
            vector = (part.content.candidate_mlp if is_candidate else part.content.history_mlp)(vector[None])[
                0
            ]
        return projected(part.content.projection, vector[:8] if config.content == "cut" else vector, context)

    history, events = [], list(zip(row["past"], row["did"], row["stayed"], row["when"], strict=True))
    for item, bits, stayed, time in events if config.order == "oldest_first" else events[::-1]:
        are_set = [bits & 1, bits & 2, *([stayed >= 30] if config.actions.watch_time else [])]
        vector = torch.cat(
            [x * bool(is_set) for x, is_set in zip(part.actions.vectors, are_set, strict=True)]
        )
        pair = [content(item, False), projected(part.actions.projection, vector, context)]
        history += [(each, time) for each in (pair if config.interleave else [sum(pair)])]
    unknown = 0 if config.interleave else projected(part.actions.projection, part.actions.unknown, context)
    return (
        first,
        history,
        [(content(x, True) + unknown, t) for x, t in zip(row["offer"], row["shown"], strict=True)],
    )


def sees(config, context, candidate, query, key):
    if sparse := config.sparse_attention:
        if query == candidate:
            return key < query
        return key <= query and (query - key < sparse.recent or key < max(sparse.first, context))
    if query < context:
        return key < candidate
    return key <= query and query - max(key, context - 1) <= (config.window or math.inf)


def state_of(part, config, before, candidate, now):
    """One candidate's state, with only that candidate after the history."""
    count = len(part.context.weight)
    context, last, tokens = 0 if config.context_as_history else count, len(before), []
    for place, (vector, time) in enumerate([*before, candidate]):
        token = vector * math.sqrt(config.dim) if config.positions else vector
        if ages := config.used_ages:
            bucket = getattr(math, ages.function)(max(now - time, 1e-6) / ages.unit)
            token = token + part.ages[min(max(int(bucket), 0), ages.buckets)]
            position = place if place < count else count + last - place
        else:
            position = place
        tokens.append(
            token + part.positions[min(position, config.positions - 1)] if config.positions else token
        )
    tokens, heads = torch.stack(tokens), config.num_heads
    for index, layer in enumerate(part.layers):
        if config.truncation and index == config.truncation.after_layers:
            tokens = torch.cat([tokens[:context], tokens[context:][-config.truncation.keep - 1 :]])
        places = range(len(tokens))
        mask = torch.tensor([[sees(config, context, places[-1], x, y) for y in places] for x in places])
        u, v, q, k = layer.projection(layer.input_norm(tokens)).view(len(tokens), 4, heads, 8).unbind(1)
        weights = silu(torch.einsum("qhd,khd->hqk", q, k) * (config.attention_scale or 8**-0.5)) * mask
        attended = torch.einsum("hqk,khd->qhd", weights, v).flatten(1) / config.attention_divisor
        norm, gate = layer.output_norm, silu(u.flatten(1))
        if config.norm_by_head:
            normed = torch.group_norm(
                attended.view(-1, heads, 8), heads, norm.weight, norm.bias, 1e-6
            ).flatten(1)
        else:
            normed = layer_norm(attended, [heads * 8], norm.weight, norm.bias, 1e-6)
        tokens = tokens + layer.output(torch.cat([gate, attended, gate * normed], dim=1))
    state = tokens[-1]
    if config.periods:
        angles = [candidate[1] // x.unit % x.units / x.units * config.full_turn for x in config.periods]
        waves = torch.tensor([wave(angle) for angle in angles for wave in (math.cos, math.sin)])
        state = part.time_mixer(torch.cat([state, waves]))
    return normalize(state, dim=0) if config.output_norm == "l2" else part.output_norm(state)


WATCHED = ACTIONS | {"watch_time": {"feature": "stayed", "thresholds": [30], "masks": [8]}}
BY_ROW = {"units": 6, "from_context": True}
HOURS = [{"unit": 3600, "units": 24}, {"unit": 5, "units": 7}]
MLPS = {"history": {"hidden_units": [5]}, "candidates": {"hidden_units": [7, 5]}}


@pytest.mark.parametrize(
    "options",
    [
        {"actions": WATCHED, "periods": HOURS, "positions": 5},
        {"context": "separate", "window": 2, "order": "oldest_first", "norm_by_head": True},
        {"context": "separate", "interleave": True, "truncation": {"after_layers": 1, "keep": 3}},
        {"context": "separate", "sparse_attention": {"recent": 2, "first": 3}, "output_norm": "l2"},
        {"sparse_attention": {"recent": 1}, "ages": {"function": "log", "unit": 7, "buckets": 5}},
        {"context_as_history": True, "window": 3, "truncation": {"after_layers": 1, "keep": 4}},
        {"projection": BY_ROW, "actions": ACTIONS | {"projection": BY_ROW}, "content": MLPS},
        {"ages": None, "periods": HOURS, "full_turn": 6, "positions": 6, "attention_scale": 0.1},
        {"positions": None, "periods": HOURS, "candidates": ["offer", "kind"]},
        {"content": "pad", "candidates": ["offer", "kind"]},
    ],
)
@torch.no_grad()
def test_each_candidate_gets_the_score_of_its_own_sequence(tmp_path, monkeypatch, options):
    monkeypatch.setattr(attention, "_WEIGHTS_AT_A_TIME", 400)
    task, network, tables = network_of(
        project_in(tmp_path, MODEL | {"num_layers": 2, "context": "joined"} | options)
    )
    model, table = network.head.model, rows(7, 2).to_pylist()
    table[0] |= {"past": [], "did": [], "stayed": [], "when": [], "offer": [1], "shown": [1_000_000]}
    expected = []
    for row in table:
        context, history, candidates = tokens_of(model, tables, row)
        for item, candidate in zip(row["offer"], candidates, strict=True):
            now = row["shown"][-(model.config.order == "oldest_first")]
            state = state_of(model.channels[0], model.config, context + history, candidate, now)
            own = torch.cat([tables[name][item] for name in ("items", "kind") if name in tables])
            expected.append(model.output(model.tower((state * model.candidate(own))[None])))
    parser = task.parser("predict")
    found = network(parser.to_batch(parser.parse(pa.Table.from_pylist(table)))).per_target
    torch.testing.assert_close(torch.cat(found, dim=1), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_gradients_are_the_same_in_blocks(trained, monkeypatch):
    task, network, _ = network_of(trained)
    batch = task.parser("eval").to_batch(task.parser("eval").parse(trained.eval_rows[:8]))

    def gradients():
        return torch.autograd.grad(sum(network(batch).per_target).sum(), list(network.parameters()))

    whole = gradients()
    monkeypatch.setattr(attention, "_WEIGHTS_AT_A_TIME", 200)
    torch.testing.assert_close(gradients(), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("features.6.sequence_length=2", "later candidates in 'offer' would get no score"),
        ("model.candidates=[user]", "'user' is not a sequence"),
        ("model.times=past", "'past' does not hold plain numbers"),
        ("model.times=wen", "there is no feature 'wen'"),
        ("model.content=pad", "has 8 numbers, and a candidate has 8"),
        ("export.network=onnx", "has no portable network"),
        ("model.tasks.0.bitmask=null", "out of range"),
        ("model.candidates=[past]", "later candidates in 'past'"),
    ],
)
def test_a_job_that_cannot_work_is_refused(trained, override, message):
    with pytest.raises(rec.RecError, match=message):
        trained.run_in("refused", override)


@pytest.mark.parametrize("labels", [[[1]], [1]])
def test_a_row_needs_a_label_for_each_candidate(trained, labels):
    row = trained.eval_rows[:1].to_pydict() | {"offer": [[1, 2]], "shown": [[5, 5]], "bits": labels}
    with pytest.raises(rec.RecError, match=r"1 label\(s\) and 2 candidate\(s\)"):
        rec.load_model(trained.export).measuring().evaluate(pa.table(row))


def test_ultra_hstu_learns_what_only_one_of_its_histories_tells(tmp_path):
    common = SMALL | {"history": ["past"], "projection": {"units": 16}, "attention_divisor": 4}
    channels = [common, common | {"actions": ACTIONS}]
    shared = {key: MODEL[key] for key in ("context", "candidates", "candidate_units", "tower")}
    shared["tasks"] = MODEL["tasks"][:1]
    project = project_in(tmp_path, shared | {"type": "ultra_hstu", "channels": channels})
    assert project.run("train.num_epochs=3").eval.metrics["auc_click"] > 0.95


def test_hstu_match_learns_several_positives_from_actions(tmp_path):
    features = [*FEATURES[:6], {"name": "offer", **ITEMS}]
    retrieval = {"item_id_field": "offer", "several_items": True, "softmax": "full"}
    model = HISTORY | {"type": "hstu_match", "context": "joined", "output_dim": 8}
    keys = {"features": features, "retrieval": retrieval, "metrics": ["recall@6"]}
    project = project_in(tmp_path, model, data={"label_fields": []}, **keys)
    for name in ("train", "eval"):
        table = getattr(project, f"{name}_rows").to_pylist()
        clicked = [
            [x for x, bits in zip(row["offer"], row["bits"], strict=True) if bits & 1] for row in table
        ]
        project.replace(name, "offer", [";".join(map(str, each)) for each in clicked])
    project.run("train.num_epochs=1")
    assert project.run("train.num_epochs=3").eval.metrics["recall@6"] > 0.95
    assert project.run_in("blind", "model.actions=null", "train.num_epochs=3").eval.metrics["recall@6"] < 0.7

    export, table = rec.load_model(project.export), pq.read_table(tmp_path / "eval.parquet")[:12]
    everything = export.recommend(table, k=12).to_pylist()
    scores = {(each["row"], each["offer"]): each["score"] for each in everything}
    for row, (cell, found) in enumerate(zip(table["offer"], export.predict(table)["score"], strict=True)):
        expected = [scores[row, item] for item in cell.as_py().split(";") if item]
        assert found.as_py() == pytest.approx(expected, abs=1e-5)
    user = table.drop_columns("offer").to_pylist()[0]
    one_user = export.predict({"offer": [[1, 2], [3]]}, user=user)["score"].combine_chunks().flatten()
    assert one_user.to_pylist() == pytest.approx([scores[0, item] for item in "123"], abs=1e-5)
