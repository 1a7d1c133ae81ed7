"""Optimizers and their schedules."""

from rec_tzrec.convert.block import Block, Options, present
from rec_tzrec.convert.notes import Kind

_LR = 0.002
_BETAS: Options = {"beta1": float, "beta2": float}
_ADAM: Options = _BETAS | {"eps": float, "amsgrad": bool}
_OF_BOTH: dict[str, Options] = {
    "adadelta": {"rho": float, "eps": float},
    "rmsprop": {"alpha": float, "eps": float},
}
# The options that keep their names, besides `lr` and `weight_decay`.
_DENSE: dict[str, Options] = _OF_BOTH | {
    "sgd": {"momentum": float, "dampening": float, "nesterov": bool},
    "adagrad": {"initial_accumulator_value": float, "eps": float},
    "adam": _ADAM,
    "adamw": _ADAM,
}
_ONLY_ON_GPUS: dict[str, Options] = {
    "lars_sgd": {"momentum": float},
    "lamb": _BETAS,
    "partial_rowwise_lamb": _BETAS,
    "partial_rowwise_adam": _BETAS,
}
_SPARSE: dict[str, Options] = {
    "sgd": {},
    "adagrad": {"initial_accumulator_value": float},
    "adam": _BETAS,
    "rowwise_adagrad": {},
    **_OF_BOTH,
    **_ONLY_ON_GPUS,
}
# TorchEasyRec's defaults, where rec has others.
_DENSE_DEFAULTS: dict[str, Options] = {
    "sgd": {"momentum": 0.9},
    "adagrad": {"eps": 1e-10},
    "adamw": {"weight_decay": 0.0},
}
_SCHEDULES = {
    "constant_learning_rate": "constant",
    "exponential_decay_learning_rate": "exponential",
    "manual_step_learning_rate": "manual",
    "cosine_annealing_learning_rate": "cosine",
    "cosine_annealing_warm_restarts_learning_rate": "cosine_restarts",
}
_PERIODS = {"exponential": "decay_size", "cosine": "T_max", "cosine_restarts": "T_0"}


def dense_options(holder: Block, batches_per_step: int) -> Options:
    """The keys of `train` that come from `dense_optimizer`."""
    groups = []
    for part in holder.blocks("part_optimizers"):
        optimizer = _dense(part, part if part.which(_SCHEDULES) else holder, batches_per_step)
        groups.append({"pattern": part.require("regex_pattern", str), "optimizer": optimizer})
        advice = "rec's layers have other names, which a run lists if this matches none"
        part.note(Kind.CHECK, "regex_pattern", advice)
    ema = holder.block("ema")
    options = {
        "dense_optimizer": _dense(holder, holder, batches_per_step),
        "parameter_groups": groups or None,
        "ema_decay": ema.get("decay", 0.999) if ema else None,
    }
    return present(options)


def sparse_options(holder: Block, batches_per_step: int, *, replicates: bool) -> Options:
    """The keys of `train` that come from `sparse_optimizer`. `replicates`: some table is `data_parallel`."""
    name, block = _chosen(holder, _SPARSE, "adagrad")
    optimizer = {"type": name.removesuffix("_sgd"), "lr": block.get("lr", _LR), **block.given(_SPARSE[name])}
    if name in _ONLY_ON_GPUS:
        advice = "it runs only on a GPU; on a CPU, set train.sparse_optimizer to lazy_adam or adagrad"
        holder.note(Kind.CHECK, f"{name}_optimizer", advice)
        optimizer |= present({"lookup_decay": block.get("weight_decay", 0.0) or None})
    elif name in ("adam", "rowwise_adagrad") and not replicates:
        optimizer["type"] = "lazy_adam" if name == "adam" else name
        optimizer |= present({"lookup_decay": _table_decay(name, block) or None})
    elif name not in ("sgd", "adagrad"):
        optimizer |= _for_every_row(name, holder, block)
    options = {"sparse_optimizer": optimizer | _schedule(holder, optimizer["lr"], batches_per_step)}
    if block.get("gradient_clipping", False):
        return options | {"max_table_gradient": block.get("max_gradient", 1.0)}
    block.leave(Kind.RUNTIME, "max_gradient", "gradient_clipping is off")
    return options


def in_steps(batches: int, batches_per_step: int) -> int:
    """TorchEasyRec counts each batch as a step, and rec each update of the layers."""
    return -(-batches // batches_per_step)


def _chosen(holder: Block, known: dict[str, Options], default: str) -> tuple[str, Block]:
    if not (key := holder.which([f"{name}_optimizer" for name in known])):
        key = f"{default}_optimizer"
        holder.note(Kind.CHECK, key, "no optimizer that rec has is set, so this one stands in")
    return key.removesuffix("_optimizer"), holder.block(key)


def _dense(holder: Block, scheduled: Block, batches_per_step: int) -> Options:
    name, block = _chosen(holder, _DENSE, "adam")
    optimizer = {"type": name, "lr": block.get("lr", _LR), **_DENSE_DEFAULTS.get(name, {})}
    optimizer |= block.given(_DENSE[name] | {"weight_decay": float})
    return optimizer | _schedule(scheduled, optimizer["lr"], batches_per_step)


def _table_decay(name: str, block: Block) -> float:
    decay = block.get("weight_decay", 0.0)
    mode = block.get("weight_decay_mode", "NONE") if name == "rowwise_adagrad" else "L2"
    if not decay or mode == "L2":
        return decay
    if mode == "NONE":
        block.note(Kind.RUNTIME, "weight_decay", "weight_decay_mode is NONE")
    else:
        block.note(Kind.MODEL, "weight_decay_mode", "rec has only L2 here, so tables do not decay")
    return 0.0


def _for_every_row(name: str, holder: Block, block: Block) -> Options:
    """The nearest options for tables that rec cannot train by the rows that are looked up."""
    if name == "adam":
        reason = "lazy_adam trains no data_parallel table, so adam stands in, which may move every row"
        holder.note(Kind.MODEL, "adam_optimizer", reason)
    if not (decay := _table_decay(name, block)):
        return {}
    reason = "rec decays every row at every step, not only those looked up, and so trains tables unfused"
    block.note(Kind.MODEL, "weight_decay", reason)
    # The decay of FBGEMM's Adam bypasses the moments.
    return {"type": "adamw" if name == "adam" else name, "weight_decay": decay}


def _schedule(holder: Block, lr: float, batches_per_step: int) -> Options:
    """The options that a schedule adds to its optimizer."""
    key = holder.which(_SCHEDULES) or "constant_learning_rate"
    kind, block = _SCHEDULES[key], holder.block(key)
    if kind == "constant":
        return {}
    if not lr:
        block.abandon(Kind.RUNTIME, "a rate of 0 stays 0 under any schedule")
        return {}
    by_epoch = block.get("by_epoch", False) or None
    unit = 1 if by_epoch else batches_per_step
    if unit > 1:
        reason = f"the rate changes only between steps of {unit} batches, to which its sizes are rounded up"
        holder.note(Kind.LEARNING, key, reason)
    if kind == "manual":
        return _manual(block, lr, by_epoch, unit)
    schedule: Options = {"type": kind, "period": in_steps(block.require(_PERIODS[kind], int), unit)}
    if kind == "exponential":
        schedule |= {"factor": block.find("decay_factor", float), **block.given({"staircase": bool})}
    if kind == "cosine_restarts":
        schedule["period_factor"] = block.find("T_mult", int)
    schedule["min_lr"] = block.find("min_learning_rate", float)
    if warmup := block.get("warmup_size", 0):
        schedule |= {"warmup": in_steps(warmup, unit), "warmup_lr": block.get("warmup_learning_rate", 0.0)}
    else:
        block.leave(Kind.RUNTIME, "warmup_learning_rate", "there is no warmup_size")
    return {"schedule": present(schedule | {"by_epoch": by_epoch})}


def _manual(block: Block, lr: float, by_epoch: bool | None, unit: int) -> Options:
    sizes, rates = block.all("schedule_sizes", int), block.all("learning_rates", float)
    if len(sizes) != len(rates):
        raise block.error("learning_rates", f"there are {len(rates)} for {len(sizes)} schedule_sizes")
    options: Options = {}
    schedule: Options = {"by_epoch": by_epoch}
    warmup = 0
    if block.get("warmup", False) and sizes and sizes[0]:
        # The rate moves in a line from `lr` to the first of the rates, and rec counts time from there.
        warmup, options["lr"] = in_steps(sizes.pop(0), unit), rates.pop(0)
        schedule |= {"warmup": warmup, "warmup_lr": lr}
    # TorchEasyRec changes the rate once a size is exceeded, and rec once a milestone is reached.
    milestones = [max(1, in_steps(size + 1, unit) - warmup) for size in sizes]
    changes = dict(zip(milestones, rates, strict=True))
    steps: Options = {"type": "manual", "milestones": [*changes], "rates": [*changes.values()]}
    return options | {"schedule": present((steps if changes else {"type": "constant"}) | schedule)}
