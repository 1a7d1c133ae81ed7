"""`fine_tune_checkpoint`, which becomes a warm start from the export of that checkpoint."""

import os
from pathlib import Path

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.locations import Locations
from rec_tzrec.convert.notes import Kind

CHECKPOINT, KEY_MAP = "fine_tune_checkpoint", "fine_tune_ckpt_param_map"


def fine_tune(config: Block, job: Options, locations: Locations, export: Path | None) -> None:
    block = config.block("train_config")
    if not block.get(CHECKPOINT, ""):
        block.leave(Kind.RUNTIME, KEY_MAP, f"there is no {CHECKPOINT}")
    elif export is None:
        advice = "to start from its weights, convert again with --export FOLDER"
        block.note(Kind.MODEL, CHECKPOINT, advice)
        block.leave(Kind.MODEL, KEY_MAP, advice)
    else:
        job["train"]["warm_start"] = os.path.relpath(export.absolute(), locations.folder.resolve())
        block.find(KEY_MAP, str)
        block.note(Kind.CHECK, CHECKPOINT, "training starts from the new export, with a new optimizer")
