"""Writing an export safely: the task's files, then the job, the plugins and the manifest."""

import gc
import json
import logging
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from rec.config.blocks import keys_not_exported
from rec.errors import RecError
from rec.export.format import INCREMENT, JOB, MANIFEST, STATISTICS, Export, Manifest, checksum_of
from rec.export.increments import write_increment
from rec.export.saved_measures import MEASURES, save_measures
from rec.export.statistics import statistics_of
from rec.job.compare import needed_plugins
from rec.job.dump import dump_job
from rec.job.schema import ModelJob
from rec.loading.config import EncodingConfig
from rec.migrations import EXPORT_FORMAT
from rec.runtime.files import move_into_place, naming
from rec.runtime.stores.drivers import open_file

if TYPE_CHECKING:
    from rec.checkpoint.checkpoint import Checkpoint
    from rec.task.base import BaseTask

logger = logging.getLogger(__name__)

_WORTH_A_COLLECTION = 32 << 20
"""In bytes, the size of an export whose memory matters more than the time of a garbage collection."""


def export_checkpoint(
    task: "BaseTask",
    checkpoint: "Checkpoint",
    folder: Path,
    source_changes: Callable[[], list[str]] | None = list,
) -> None:
    """Export what a checkpoint holds. The caller holds the run's lock on exports.

    `source_changes` names the files that are no longer as they were in training. It is None for weights that
    were trained elsewhere, on rows that are unknown.
    """
    task.restore(checkpoint.content)
    _replace_export(folder, lambda empty: _write_files(task, checkpoint, empty, folder, source_changes))
    logger.info("Exported the weights of step %d to %s", checkpoint.step, folder)


def _replace_export(folder: Path, write: Callable[[Path], None]) -> None:
    """Replace the export in `folder` once the new one is whole.

    A link is followed, and files that were put beside the old export stay.
    """
    folder = folder.resolve()
    partial, previous = _beside(folder)
    repair_export(folder)
    try:
        partial.mkdir(parents=True)
        with naming(folder):
            write(partial)
        if folder.exists():
            _require_no_clash(folder, partial)
            shutil.copymode(folder, partial)
        move_into_place(str(partial), str(folder), aside=str(previous))
    finally:
        repair_export(folder)


def repair_export(folder: Path) -> None:
    """Clear up after an export. One that died between its two renames gives way to the one before."""
    folder = folder.resolve()
    partial, previous = _beside(folder)
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    if previous.exists():
        for name in _others_in(previous, _written_in(previous) or _written_in(folder)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (previous / name).rename(folder / name)
        # The manifest goes last, since it tells which files are the export's.
        for name in _written_in(previous) - {MANIFEST}:
            (previous / name).unlink(missing_ok=True)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _beside(folder: Path) -> tuple[Path, Path]:
    return folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.previous")


def _written_in(folder: Path) -> set[str]:
    """The files of the export in `folder`, or none if its manifest is damaged."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        listed = [*fields["checksums"], *(fields.get("increment") or {"files": ()})["files"]]
        return {MANIFEST, *listed} & {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def _others_in(folder: Path, written: set[str]) -> list[str]:
    """The files, links and whole folders in `folder` that hold nothing of `written`."""
    own = {Path(), *(part for name in written for part in (Path(name), *Path(name).parents))}
    found = (path.relative_to(folder) for path in folder.rglob("*"))
    others = [path.as_posix() for path in found if path not in own and path.parent in own]
    # An export of a model without tables has this folder all the same.
    return [name for name in others if name != "tables" or any((folder / name).iterdir())]


def _require_no_clash(old: Path, new: Path) -> None:
    for name in _others_in(old, _written_in(old) or _written_in(new)):
        if (new / name).exists():
            raise RecError(
                "the new export would replace this, which rec did not write",
                where=str(old / name),
                remedy="Move it away, and run the same command again.",
            )


def _write_files(
    task: "BaseTask",
    checkpoint: "Checkpoint",
    folder: Path,
    replaced: Path,
    source_changes: Callable[[], list[str]] | None,
) -> None:
    job, own_entries = task.job, task.export(checkpoint, folder) or {}
    reserved = (JOB, MANIFEST, MEASURES, STATISTICS, INCREMENT, "plugins", "assets")
    for name in (name for name in reserved if (folder / name).exists()):
        what = f"its export writes {name}, which is one of rec's own names"
        raise RecError(what, where=type(task).__name__, remedy="Choose another name, or use a subfolder.")

    of_training = {*type(job).model_fields, *(f"data.{key}" for key in type(job.data).model_fields)}
    of_model = {*ModelJob.model_fields, *(f"data.{key}" for key in EncodingConfig.model_fields)} - {"plugins"}
    without = (of_training - of_model) | keys_not_exported(job.blocks)
    (folder / JOB).write_text(dump_job(job, without=without, assets=_carry_into(folder)), encoding="utf-8")
    save_measures(job, folder)
    for name, content in task.prepared_files().items():
        (folder / name).write_bytes(content)

    plugins = []
    for index, (file, code) in enumerate(needed_plugins(job).items()):
        plugins.append(f"plugins/{index}/{Path(file).name}")
        (folder / plugins[-1]).parent.mkdir(parents=True)
        (folder / plugins[-1]).write_bytes(code)

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / JOB, path)
    checksums = {path.relative_to(folder).as_posix(): checksum_of(path) for path in files}
    manifest = Manifest(
        format_version=EXPORT_FORMAT,
        step=checkpoint.step,
        time=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        plugins=plugins,
        checksums=checksums,
        **own_entries,
    )
    if source_changes and (
        statistics := statistics_of(task, Export(folder, manifest), replaced, source_changes)
    ):
        (folder / STATISTICS).write_bytes(statistics)
        manifest.checksums[STATISTICS] = checksum_of(folder / STATISTICS)
    if job.most_increments:
        manifest.increment = write_increment(folder, manifest, replaced)
    if sum(path.stat().st_size for path in files) > _WORTH_A_COLLECTION:
        gc.collect()  # The model that gave the statistics would keep its tables in memory.
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")


def _carry_into(folder: Path) -> Callable[[str], str]:
    copies: dict[str, str] = {}

    def carry(asset: str) -> str:
        if asset not in copies:
            copies[asset] = f"assets/{len(copies)}/{PurePosixPath(asset.partition('?')[0]).name}"
            (folder / copies[asset]).parent.mkdir(parents=True)
            with open_file(asset) as original, (folder / copies[asset]).open("wb") as copy:
                shutil.copyfileobj(original, copy)
        return copies[asset]

    return carry
