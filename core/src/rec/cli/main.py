"""The `rec` command. Building it does not load torch."""

import atexit
import contextlib
import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from rec.cli import check, doctor, encode, jobs, plugins, predict, publish, recommend
from rec.cli.failure import Failure
from rec.cli.process import tune_process
from rec.cli.ranks.signals import Terminated
from rec.errors import Stopped
from rec.plugins.registry import Plugins
from rec.runtime.installation import registered_version

logger = logging.getLogger("rec")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for a user's mistake, 1 for the system's fault, 130 for Ctrl-C."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is the command's own.
        tune_process()
        _spare_full_collections()
    with _logging_to_stderr():
        try:
            typer.main.get_command(build_app()).main(arguments, prog_name="rec", obj=arguments)
        except SystemExit as stop:
            if isinstance(stop.code, str):
                return Failure(1, stop.code).show()
            return stop.code or 0
        except Stopped as stop:
            return 128 + stop.signal
        except KeyboardInterrupt:
            return 130
        except Terminated:
            return 143
        except Exception as error:
            if failure := Failure.expected(error):
                return failure.show()
            raise
    return 0


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    app.callback()(_rec)
    app.command("run")(jobs.run)
    app.command("check")(check.check)
    app.command("eval")(jobs.evaluate)
    app.command("export")(jobs.export)
    app.command("publish")(publish.publish)
    app.command("versions")(publish.versions)
    app.command("rollback")(publish.rollback)
    app.command("predict")(predict.predict)
    app.command("recommend")(recommend.recommend)
    app.command("similar")(recommend.similar)
    app.command("vectors")(recommend.vectors)
    app.command("encode")(encode.encode)
    app.command("plugins")(plugins.plugins)
    app.command("doctor")(doctor.doctor)
    try:
        Plugins().hooks().rec_add_commands(app=app)
    except Exception as error:
        # The commands that explain and repair a broken plugin must still run.
        logger.warning("a plugin could not add its commands: %s", error)
    return app


def _spare_full_collections() -> None:
    """Make full garbage collections rare. Each walks all of torch's objects, which slows start and exit."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10 * old)
    atexit.register(gc.freeze)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"rec {registered_version('rec-core')}")
        raise typer.Exit


def _rec(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Train recommendation models from a job file."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar replaces it to keep messages above itself.
        print(prefix + self.format(record), file=sys.stderr)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler, level, propagate = _StderrHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
