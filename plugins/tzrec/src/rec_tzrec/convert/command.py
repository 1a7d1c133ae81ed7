"""`rec convert`. Every `rec` command imports this module, so it loads nothing heavy."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("convert")(convert)


def convert(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TorchEasyRec config, or an fg.json.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where the job goes.")] = Path("job.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace the job file if it exists.")] = False,
) -> None:
    """Turn a TorchEasyRec config into a job, and list what has no equivalent."""
    _check_output(output, config, force=force)
    is_whole_job = config.suffix.lower() != ".json"
    job, lines = _job(config, output.parent) if is_whole_job else _features(config)
    lines = lines or ["Every key was carried over."]
    _write(output, job, [f"Converted from {config.name!r} by rec convert.", "", *lines], force=force)
    typer.echo("\n".join(lines))
    if not is_whole_job:
        typer.echo(
            f"Wrote {output}. Next: add model_dir, the sources, a model and each table's embedding_dim."
        )
        return
    try:
        rec.load_job(output)
    except rec.RecError as error:
        what = f"{output} is written, but does not validate yet: {error}"
        raise rec.RecError(what, remedy="Mend it there, or mend the config and use --force.") from None
    typer.echo(f"Wrote {output}. Next: rec check {shlex.quote(str(output))}")


def _job(config: Path, folder: Path) -> tuple[dict[str, Any], list[str]]:
    from rec_tzrec.convert.job import convert_config
    from rec_tzrec.convert.notes import report

    job, notes = convert_config(config, folder)
    return job, report(notes)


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


def _write(output: Path, job: dict[str, Any], comments: list[str], *, force: bool) -> None:
    from rec_tzrec.convert.spelling import job_text

    text = job_text(job, comments)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        what = f"the job cannot be written: {error.strerror}"
        raise rec.RecError(what, where=str(output), remedy="Choose another --output.") from None
