"""`rec fg-json`. Every `rec` command imports this module, so it loads nothing heavy."""

from pathlib import Path
from typing import Annotated

import typer

import rec


@rec.hookimpl
def rec_add_commands(app: typer.Typer) -> None:
    app.command("fg-json")(fg_json)


def fg_json(
    source: Annotated[str, typer.Argument(metavar="JOB_OR_EXPORT", help="A job file or an export.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder for fg.json and its files.")],
    keep: Annotated[str, typer.Option(metavar="A,B", help="Columns that FG should pass through.")] = "",
    trust_plugins: Annotated[
        bool, typer.Option("--trust-plugins", help="Allow the Python files in the export to run.")
    ] = False,
) -> None:
    """Write the features as an fg.json, for Alibaba's feature generation."""
    from rec_tzrec.fg_json.writing import write_fg_json

    if rec.overlaps(str(output / "fg.json"), [source]) and Path(source).is_file():
        raise rec.RecError("this output would replace the job", where=str(output), remedy="Choose another.")
    is_export = "://" in source or Path(source).expanduser().is_dir()
    model = rec.load_model(source, trust_plugins=trust_plugins) if is_export else None
    job, fitted = (model.job, model.fitted) if model else (rec.load_job(source), None)
    # Whatever the job reads, FG starts from raw columns.
    fg_mode = "normal" if job.data.fg_mode == "normal" else "dag"
    parser = rec.DataParser(job.features, conventions=job.data.conventions, fg_mode=fg_mode, fitted=fitted)
    for feature in parser.features if fitted is None else ():
        if feature.is_scalable and not feature.spec.marks_missing:
            raise rec.RecError(
                "whether its numbers are scaled depends on the training data",
                where=f"feature {feature.config.name!r}",
                remedy="Give the run's export, or set normalizer: none.",
            )
    reserves = list(dict.fromkeys(name.strip() for name in keep.split(",") if name.strip()))
    for note in write_fg_json(parser.features, fg_mode, output, reserves):
        typer.echo(note, err=True)
    typer.echo(output / "fg.json")
