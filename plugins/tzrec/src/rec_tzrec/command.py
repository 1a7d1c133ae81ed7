"""`rec convert`. Every `rec` command imports this module, so it loads nothing heavy."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import rec

if TYPE_CHECKING:
    from rec_tzrec.convert.job import Conversion


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("convert")(convert)


def convert(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TorchEasyRec config, or an fg.json.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where the job goes.")] = Path("job.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the job file if it exists.")] = False,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Trained weights: a model.ckpt-N, or a model_dir for its newest. "
            "By default, --export takes the config's fine_tune_checkpoint.",
        ),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the export of the trained weights goes.")
    ] = None,
) -> None:
    """Turn a TorchEasyRec config into a job, and its checkpoint into an export. List what is left out."""
    from rec_tzrec.convert.job import convert_config
    from rec_tzrec.convert.notes import report

    _check_output(output, config, force=force)
    if checkpoint and not export:
        raise rec.RecError("the weights need a place", where="--checkpoint", remedy="Add --export FOLDER.")
    for option, folder in (("--checkpoint", checkpoint), ("--export", export)):
        if folder and re.match(r"[\w+]{2,}:/", str(folder)):  # A path has lost the URI's second slash.
            remedy = "Copy the files with the store's own tool, and name a folder on a mounted disk."
            raise rec.RecError("this cannot be a URI", where=option, remedy=remedy)
    if config.suffix.lower() == ".json":
        if export:
            remedy = "Convert the pipeline.config that lies beside the checkpoint."
            raise rec.RecError("an fg.json describes no model", where="--export", remedy=remedy)
        _write(output, config, *_features(config), force=force)
        typer.echo(
            f"Wrote {output}. Next: add model_dir, the sources, a model and each table's embedding_dim."
        )
        return
    conversion = convert_config(config, output.parent, export)
    if export:
        _with_weights(conversion, config, output, checkpoint, export, force=force)
        return
    _write(output, config, conversion.job, report(conversion.notes), force=force)
    _load(output)
    typer.echo(f"Wrote {output}. Next: rec check {shlex.quote(str(output))}")


def _with_weights(
    conversion: "Conversion",
    config: Path,
    output: Path,
    checkpoint: Path | None,
    export: Path,
    *,
    force: bool,
) -> None:
    from rec_tzrec.convert.notes import report
    from rec_tzrec.weights.choice import check_export, choose_weights, require_same_scores
    from rec_tzrec.weights.importing import ImportedWeights

    require_same_scores(conversion.notes, config)
    saved = choose_weights(conversion.config, checkpoint)
    check_export(export, output)
    # The job takes its place last, so that a command which fails can be run again as it is.
    with _draft_beside(output, conversion.job) as draft:
        job = rec.load_job(draft)
        assert isinstance(job, rec.Job)
        ImportedWeights(conversion, rec.create_task(job), saved).export(export)
    _write(output, config, conversion.job, report(conversion.notes), force=force)
    weights = "the averaged weights" if saved.is_averaged else "the weights"
    typer.echo(f"Wrote {output}, and {weights} of {saved.folder} to {export}.")
    typer.echo(f"Next: rec predict {shlex.quote(str(export))} --input ROWS --output SCORES")


@contextmanager
def _draft_beside(output: Path, job: dict[str, Any]) -> Iterator[Path]:
    from rec_tzrec.convert.spelling import job_text

    draft = output.with_name(f".{output.name}.{os.getpid()}.yaml")
    _save(draft, job_text(job, []), force=True)
    try:
        yield draft
    except rec.RecError as error:
        if draft.name not in error.where:
            raise
        remedy = f"{error.remedy} Without --export, the job is written all the same.".lstrip()
        raise rec.RecError(
            f"the job does not validate: {error.what}",
            where=re.sub(r".*\.yaml(:\d+)*[,: ]*", "", error.where),
            remedy=remedy,
        ) from None
    finally:
        draft.unlink()


def _load(output: Path) -> None:
    try:
        rec.load_job(output)
    except rec.RecError as error:
        what = f"{output} is written, but does not validate yet: {error}"
        raise rec.RecError(what, remedy="Mend it there, or mend the config and use --force.") from None


def _features(path: Path) -> tuple[dict[str, Any], list[str]]:
    from rec_tzrec.convert.notes import Kind, bullet
    from rec_tzrec.fg_json import features_from

    features, notes = features_from(path)
    if _strip_credentials(features):
        notes.append("the credentials of its files' URIs are left out")
    lines = [line for note in notes for line in bullet(note)]
    return {"data": {"conventions": "pyfg"}, "features": features}, lines and [f"{Kind.CHECK.value}:", *lines]


def _strip_credentials(blocks: list[dict[str, Any]]) -> bool:
    """Whether there were any."""
    found = False
    for block in blocks:
        for key in block.keys() & {"vocab_file", "stop_char_file"}:
            found |= (public := rec.without_credentials(block[key])) != block[key]
            block[key] = public
        found |= _strip_credentials(block.get("features", []))
        found |= _strip_credentials([block["text_normalizer"]] if "text_normalizer" in block else [])
    return found


def _check_output(output: Path, config: Path, *, force: bool) -> None:
    if output.exists() and config.exists() and output.samefile(config):
        raise rec.RecError("this is the config", where=str(output), remedy="Choose another --output.")
    if output.exists() and not force:
        remedy = "Choose another --output, or replace it with --force."
        raise rec.RecError("the file exists", where=str(output), remedy=remedy)


def _write(output: Path, config: Path, job: dict[str, Any], lines: list[str], *, force: bool) -> None:
    """`lines` say what was left behind, in the job and on the terminal."""
    from rec_tzrec.convert.spelling import job_text

    lines = lines or ["Every key was carried over."]
    _save(output, job_text(job, [f"Converted from {config.name!r} by rec convert.", "", *lines]), force=force)
    typer.echo("\n".join(lines))


def _save(output: Path, text: str, *, force: bool) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        what = f"the job cannot be written: {error.strerror}"
        raise rec.RecError(what, where=str(output), remedy="Choose another --output.") from None
