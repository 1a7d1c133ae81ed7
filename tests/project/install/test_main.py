import errno
import gc
import importlib.metadata
import logging
import subprocess
import sys

import pytest
from dist_info import write_dist_info

from rec import RecError
from rec.cli import jobs
from rec.cli.main import main
from rec.runtime.installation import require_torchrec


@pytest.fixture
def run_raising(monkeypatch):
    def run(error):
        def command():
            raise error

        monkeypatch.setattr(jobs, "run", command)
        return main(["run"])

    return run


def test_help_lists_the_commands_without_loading_torch():
    program = "import sys; from rec.cli.main import main; main(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    commands = {line.split()[0] for line in done.stdout.partition("Commands:\n")[2].splitlines()}
    assert commands >= {"run", "check", "eval", "export", "predict", "plugins", "doctor"}


@pytest.mark.parametrize("collects", [True, False])
def test_a_program_that_calls_rec_keeps_its_garbage_collector_as_it_was(collects):
    gc.unfreeze()
    before = (collects, gc.get_threshold(), gc.get_freeze_count())
    (gc.enable if collects else gc.disable)()
    try:
        main(["--version"])
        require_torchrec.__wrapped__()
        assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == before
    finally:
        gc.enable()


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rec {importlib.metadata.version('rec-core')}\n"


def test_an_unknown_command_is_a_users_mistake(capsys):
    assert main(["[/bold]"]) == 2
    assert "[/bold]" in capsys.readouterr().err


def test_a_users_mistake_is_printed_as_written(run_raising, capsys):
    assert run_raising(RecError("[/red] :smile: is no number", where="a.csv", remedy="Try rec[s3].")) == 2
    assert capsys.readouterr() == ("", "error: a.csv: [/red] :smile: is no number\n  Try rec[s3].\n")


def test_a_full_disk_is_one_line(run_raising, capsys):
    assert run_raising(OSError(errno.ENOSPC, "No space left on device", "weights")) == 1
    assert capsys.readouterr().err == "error: [Errno 28] No space left on device: 'weights'\n"


def test_ctrl_c(run_raising):
    assert run_raising(KeyboardInterrupt()) == 130


def test_a_bug_keeps_its_traceback(run_raising):
    with pytest.raises(ZeroDivisionError):
        run_raising(ZeroDivisionError())


def test_messages_reach_stderr_once_and_only_while_a_command_runs(monkeypatch, capsys):
    logger = logging.getLogger("rec.train")

    def command():
        logger.debug("detail")
        logger.info("news")
        logger.warning("care")

    monkeypatch.setattr(jobs, "run", command)
    assert main(["run"]) == main(["run"]) == 0
    logger.info("later")
    assert capsys.readouterr().err == "news\nwarning: care\n" * 2


@pytest.mark.parametrize(
    ("body", "command", "printed"),
    [("app.command('hello')(lambda: print('hi'))", "hello", "hi\n"), ("1 / 0", "--version", "rec ")],
)
def test_a_plugin_adds_commands_and_cannot_break_the_rest(
    tmp_path, monkeypatch, capsys, body, command, printed
):
    source = f"import rec\n@rec.hookimpl\ndef rec_add_commands(app):\n    {body}\n"
    (tmp_path / "greeter.py").write_text(source)
    write_dist_info(tmp_path, "greeter", "[rec]\ngreeter = greeter\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert main([command]) == 0
    finally:
        sys.modules.pop("greeter", None)
    assert capsys.readouterr().out.startswith(printed)
