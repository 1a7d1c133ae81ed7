"""The `train` block."""

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.notes import Kind
from rec_tzrec.convert.optimizers import dense_options, in_steps, sparse_options
from rec_tzrec.convert.tables import shardings_of

_DUMP = "delta_embedding_dump_config"
_PRECISIONS = {"": None, "BF16": "bf16", "FP16": "fp16", "bf16": "bf16", "fp16": "fp16"}


def train_of(config: Block, features: Features, *, is_endless: bool) -> Options:
    block = config.block("train_config")
    if is_endless:
        block.leave(Kind.RUNTIME, "num_epochs", "a topic has no end")
    others = shardings_of(block.block("global_embedding_constraints"))
    sharding = features.sharding() | ({"*": others} if others else {})
    replicates = any("data_parallel" in kinds for kinds in sharding.values())
    batches = block.get("gradient_accumulation_steps", 1) or 1
    train = {
        "num_epochs": None if is_endless else block.find("num_epochs", int) or None,
        "num_steps": in_steps(block.get("num_steps", 0), batches) or None,
        **dense_options(block.block("dense_optimizer"), batches),
        **sparse_options(block.block("sparse_optimizer"), batches, replicates=replicates),
        "max_gradient_norm": _gradient_norm(block.block("grad_clipping")),
        "gradient_accumulation_steps": unless(batches, 1),
        "mixed_precision": block.choice("mixed_precision", _PRECISIONS, ""),
        "tf32": block.find("cuda_matmul_allow_tf32", bool) or None,
        "sharding": sharding or None,
        "checkpoint": _checkpoint(block, batches) or None,
        "log_every_steps": in_steps(block.get("log_step_count_steps", 0), batches) or None,
        **_export_interval(block, batches),
        "tensorboard": block.find("use_tensorboard", bool),
    }
    for key, kind in (("eval_config", Kind.MEASURE), ("export_config", Kind.MODEL)):
        if config.block(key).find("use_dense_ema", bool) is False and "ema_decay" in train:
            config.block(key).note(kind, "use_dense_ema", "with ema_decay, rec always takes the average")
    return present(train)


def export_of(config: Block) -> Options:
    """The `export` block. A dump of changed rows becomes incremental exports."""
    return {"export": {"increments": 20}} if _DUMP in config.block("train_config") else {}


def _export_interval(train: Block, batches: int) -> Options:
    if _DUMP not in train:
        return {}
    dump = train.block(_DUMP)
    if minutes := dump.find("dump_interval_minutes", float):
        if "dump_interval_steps" in dump:
            raise dump.error("dump_interval_steps", "dump_interval_minutes is set too", "Keep only one.")
        return {"export_every_minutes": minutes}
    return {"export_every_steps": in_steps(dump.get("dump_interval_steps", 1000), batches)}


def _gradient_norm(block: Block) -> float | None:
    kind, limit = block.get("clipping_type", "none").lower(), block.get("max_gradient", 1.0)
    order = block.get("norm_type", 2.0)
    if kind == "norm" and order != 2:
        block.note(Kind.MODEL, "norm_type", "rec clips by the 2-norm")
    if kind not in ("norm", "none"):
        block.note(
            Kind.MODEL, "clipping_type", "rec clips only by norm, so the layers' gradient is not clipped"
        )
    return limit if kind == "norm" else None


def _checkpoint(block: Block, batches_per_step: int) -> Options:
    epochs = block.find("save_checkpoints_epochs", int) or None
    if (keep := block.find("keep_checkpoint_max", int)) == 0:
        block.note(Kind.RUNTIME, "keep_checkpoint_max", "rec keeps the newest train.checkpoint.keep, not all")
    if epochs:
        block.leave(Kind.RUNTIME, "save_checkpoints_steps", "save_checkpoints_epochs replaces it")
    steps = 0 if epochs else in_steps(block.get("save_checkpoints_steps", 1000), batches_per_step)
    return present({"every_steps": steps or None, "every_epochs": epochs, "keep": keep or None})
