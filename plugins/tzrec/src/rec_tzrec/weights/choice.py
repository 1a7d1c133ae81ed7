"""What `rec convert --export` settles before it reads a weight."""

import json
from contextlib import suppress
from pathlib import Path

from rec import RecError, without_credentials
from rec_tzrec.convert.block import Block
from rec_tzrec.convert.fine_tuning import CHECKPOINT, KEY_MAP
from rec_tzrec.convert.notes import Note
from rec_tzrec.weights.saved import SavedWeights, find_checkpoint


def require_same_scores(notes: list[Note], config: Path) -> None:
    if reasons := [f"{note.key}: {note.reason}" for note in notes if note.changes_scores]:
        raise RecError(
            f"these weights would score otherwise in rec: {'; '.join(dict.fromkeys(reasons))}",
            where=str(config),
            remedy="Supply what is missing, remove a key that had no effect, or leave out --export.",
        )


def choose_weights(config: Block, checkpoint: Path | None) -> SavedWeights:
    """The weights that TorchEasyRec would export, or those that it would start to fine-tune from."""
    training = config.block("train_config")
    start = training.get(CHECKPOINT, "")
    if checkpoint and not (start and _is_same(Path(start), checkpoint)):
        has_average = "ema" in training.block("dense_optimizer")
        return SavedWeights(
            checkpoint, averaged=config.block("export_config").get("use_dense_ema", has_average)
        )
    if not start:
        remedy = "Add --checkpoint, with a folder model.ckpt-N."
        raise RecError("there are no weights to export", where="--export", remedy=remedy)
    if "://" in start:
        remedy = "Copy it to a mounted disk, and name the copy with --checkpoint."
        raise training.error(CHECKPOINT, f"rec cannot read {without_credentials(start)}", remedy)
    saved = SavedWeights(Path(start))
    if path := training.get(KEY_MAP, ""):
        saved.rename(_key_map(Path(path), training))
    return saved


def check_export(export: Path, output: Path) -> None:
    """Only an export or an empty folder is replaced."""
    if output.resolve().is_relative_to(export.resolve()):
        raise RecError(
            "the job would lie within the export", where=str(output), remedy="Choose another --output."
        )
    with suppress(OSError, ValueError, TypeError):
        if not export.exists() or not any(export.iterdir()):
            return
        manifest = json.loads((export / "export.json").read_bytes())
        if "checksums" in manifest and "format_version" in manifest and not manifest.get("folder"):
            return
    remedy = "Choose a new or empty folder for --export."
    raise RecError("this exists, and is not an export that rec can replace", where=str(export), remedy=remedy)


def _is_same(one: Path, other: Path) -> bool:
    with suppress(RecError, OSError):
        return find_checkpoint(one).samefile(find_checkpoint(other))
    return False


def _key_map(path: Path, training: Block) -> dict[str, str]:
    """Each line has a key of the model, and then its key in the checkpoint."""
    try:
        return dict(line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip())
    except OSError as error:
        raise training.error(KEY_MAP, f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise training.error(KEY_MAP, f"each line of {path} must be two keys") from None
