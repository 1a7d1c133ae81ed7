"""Models with several tasks."""

from collections.abc import Callable

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.draft import Draft
from rec_tzrec.convert.layers import mask_net, mlp, optional_mlp, stack
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.objectives import objective


def multi_task_model(key: str, draft: Draft) -> Options:
    """The model of this key of `model_config`, with its tasks."""
    block, data = draft.model_config.block(key), draft.data
    if not (towers := block.blocks("task_towers")):
        raise block.error("task_towers", "the model has no task", "Add one.")
    tasks = [_task(tower, position, draft) for position, tower in enumerate(towers)]
    if key == "dbmtl":
        tasks = [task | _relation(tower) for task, tower in zip(tasks, towers, strict=True)]
    if is_pareto := draft.model_config.get("use_pareto_loss_weight", False):
        for task, tower in zip(tasks, towers, strict=True):
            task |= present({"min_pareto_weight": tower.find("pareto_min_loss_weight", float) or None})
    for option in ("num_class", "losses", "metrics", "train_metrics"):
        draft.model_config.leave(Kind.RUNTIME, option, "each task has its own")

    needed = [name for task in tasks for name in (task.get("label", task["name"]), task.get("space")) if name]
    data["label_fields"] = list(dict.fromkeys([*data["label_fields"], *needed]))
    if not any("sample_weight" in task for task in tasks) and data.pop("sample_weight_fields", None):
        draft.data_config.note(Kind.RUNTIME, "sample_weight_fields", "no task has a sample_weight_name")
    draft.groups.take(draft.groups.first_of("all") if key == "pepnet" else draft.groups.first_of(), "deep")
    return MODELS[key](block, draft) | present({"pareto_weights": is_pareto or None, "tasks": tasks})


def _task(block: Block, position: int, draft: Draft) -> Options:
    name, labels = block.require("tower_name", str), draft.data["label_fields"]
    label = block.get("label_name", labels[position] if position < len(labels) else name)
    space, sample_weight = _space(block), block.find("sample_weight_name", str) or None
    has_weightless_rows = bool(sample_weight or (space and not space["out_of_space_weight"]))
    task = {
        "name": name,
        "label": unless(label, name),
        **objective(block, draft.features, has_weightless_rows=has_weightless_rows),
        "weight": unless(block.get("weight", 1.0), 1.0),
        "sample_weight": sample_weight,
        **space,
        "tower": mlp(block.block("mlp")),
    }
    return present(task)


def _space(block: Block) -> Options:
    key = "task_space_indicator_label"
    if not (space := block.get(key, "")):
        for weight in ("in_task_space_weight", "out_task_space_weight"):
            block.leave(Kind.RUNTIME, weight, f"there is no {key}")
        return {}
    inside, outside = block.get("in_task_space_weight", 1.0), block.get("out_task_space_weight", 1.0)
    if inside <= 0:
        block.note(Kind.LEARNING, key, "rows in a task's space must count, so all rows count alike")
        return {}
    block.note(Kind.MEASURE, key, f"the task is measured only on rows where {space!r} is above 0")
    # The loss is a weighted mean, so only the ratio matters.
    return {"space": space, "out_of_space_weight": unless(outside / inside, 0.0)}


def _relation(block: Block) -> Options:
    if not (relation := block.block("relation_mlp")):
        block.leave(Kind.RUNTIME, "relation_tower_names", "there is no relation_mlp")
        return {"depends_on": []}
    return {"depends_on": block.all("relation_tower_names", str), "relation": mlp(relation)}


def _experts(block: Block) -> Options:
    gate = present({"gate": optional_mlp(block.block("gate_mlp"))})
    return mlp(block.block("expert_mlp")) | {"num_experts": block.get("num_expert", 3)} | gate


def _simple(block: Block, draft: Draft) -> Options:
    return {"type": "shared_bottom", "hidden_units": []}


def _mmoe(block: Block, draft: Draft) -> Options:
    return {"type": "mmoe", **_experts(block)}


def _dbmtl(block: Block, draft: Draft) -> Options:
    if "expert_mlp" not in block:
        for key in ("num_expert", "gate_mlp"):
            block.leave(Kind.RUNTIME, key, "there is no expert_mlp")
    mask = block.block("mask_net")
    model = {
        "type": "dbmtl",
        "mask": mask_net(mask) if mask else None,
        **mlp(block.block("bottom_mlp")),
        "experts": _experts(block) if "expert_mlp" in block else None,
    }
    return present(model)


def _ple(block: Block, draft: Draft) -> Options:
    levels = []
    for network in block.blocks("extraction_networks"):
        own, shared = mlp(network.block("task_expert_net")), optional_mlp(network.block("share_expert_net"))
        count, shared_count = network.require("expert_num_per_task", int), network.get("share_num", 0)
        counts = {"experts_per_task": count, "shared_experts": shared_count}
        levels.append(present(own | counts | {"shared": unless(shared, own) if shared_count else None}))
    return {"type": "ple", "levels": levels}


def _pepnet(block: Block, draft: Draft) -> Options:
    model: Options = {"type": "pepnet", "hidden_units": [], "epnet": None, "ppnet": None}
    if "domain" in draft.groups:
        draft.groups.take("domain", "domain")
        width = block.find("epnet_hidden_unit", int)
        model["epnet"] = {"hidden_dim": width, "gamma": block.get("epnet_gamma", 2.0)}
    if "uia" in draft.groups:
        draft.groups.take("uia", "prior")
        model |= stack(block, "ppnet_") | {
            "ppnet": {"hidden_dim": None, "gamma": block.get("ppnet_gamma", 2.0)}
        }
    for gate, group in (("epnet", "domain"), ("ppnet", "uia")):
        for key in {field.key for field in block.fields if field.key.startswith(gate) and not model[gate]}:
            block.leave(Kind.RUNTIME, key, f"there is no group {group!r}")

    column, domains = block.get("domain_input_name", ""), block.get("task_domain_num", 1)
    if column and domains > 1:
        model["num_domains"] = domains
        draft.groups.chosen["domain_index"] = [_domain_index(column, draft)]
        block.note(Kind.MEASURE, "task_domain_num", "for each domain's metrics, give a metric a slice_by")
    elif domains > 1:
        block.note(Kind.RUNTIME, "task_domain_num", "there is no domain_input_name")
    return model


def _domain_index(column: str, draft: Draft) -> str:
    """TorchEasyRec reads a row's domain as a label. rec reads it as a feature, as it must in serving."""
    features, name = draft.features, column
    draft.data["label_fields"] = [label for label in draft.data["label_fields"] if label != column]
    while name in features.outputs:
        name += "_index"
    feature = {"name": name, "type": "raw"}
    if not features.is_encoded:
        inputs = [str(each.get("expression")) for each in features.outputs.values()]
        feature["expression"] = next(
            (x for x in inputs if x.partition(":")[2] == column), f"context:{column}"
        )
    elif name != column:
        feature["encoded_column"] = column
    features.entries.append(feature)
    return name


MODELS: dict[str, Callable[[Block, Draft], Options]] = {
    "simple_multi_task": _simple,
    "mmoe": _mmoe,
    "dbmtl": _dbmtl,
    "ple": _ple,
    "pepnet": _pepnet,
}
