"""The jobs and commands that the manual shows are right. A new page is found by itself.

On every page:
- A `yaml` block is a job, some keys of one, or a list of features, and must fit the schema. A whole job must
  also load. A block that starts with `# not a job`, or is for Kubernetes, is left alone.
- A `rec` command in a `sh` or `console` block, or within backticks, must fit the real command.

A page with the line `<!-- run -->` is also run from there on, in a folder that holds a copy of examples/:
- A block that starts with `# NAME.yaml`, `# NAME.py` or `# NAME.sh` is written to that file.
- Each command is run by bash, with `rec` and `python SCRIPT` in this process. In a `console` block commands
  follow `$ `, and the other lines must be printed, in that order. `...` stands for any text.
- A command must succeed, unless the next one is `echo $?`, which shows its status.
- `pip install -e FOLDER` builds that package's wheel, which is importable until the page ends, and
  `pytest FOLDER` calls its tests in this process.
- `rec serve` listens on a free port until the page ends, and `curl localhost:8000/PATH [-d BODY]` asks it,
  once it has looked for a new export.
- `rec` with `--nproc` starts real ranks, from a process of its own.
- The line `<!-- end of run -->` ends the part that is run.
"""

import copy
import json
import re
import runpy
import shlex
import shutil
import sys
import zipfile
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import pytest
import typer
import yaml
from commands import run_rec as run_rec_apart
from hatchling.builders.wheel import WheelBuilder
from jsonschema import Draft7Validator
from plugins.serve.served import serving
from project.manual.shell import Shell

import rec
from rec.cli.main import build_app, main
from rec.plugins.registry import Plugins
from rec_tools.schema.job import job_schema

ROOT = Path(__file__).parents[3]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in [
        ROOT / "README.md",
        *sorted(ROOT.glob("docs/*.md")),
        *sorted(ROOT.glob("docs/contracts/*.md")),
    ]
}
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
OPERATORS = {">", ">>", "|", "||", "&&", "&"}
RUN, END_OF_RUN = "\n<!-- run -->\n", "\n<!-- end of run -->\n"


def blocks(page):
    return [(language, text) for _, language, text in BLOCK.findall(page)]


def commands(language, block):
    """Each command, and the lines that it is shown to print."""
    found = []
    for line in block.replace("\\\n", " ").splitlines() if language in ("sh", "console") else ():
        if language == "sh" or line.startswith("$ "):
            found.append((line.removeprefix("$ "), []))
        else:
            found[-1][1].append(line)
    return [(line, printed) for line, printed in found if shlex.split(line, comments=True)]


def yaml_blocks():
    return [
        pytest.param(text, id=f"{name}-{number}")
        for name, page in PAGES.items()
        for number, (language, text) in enumerate(blocks(page))
        if language == "yaml" and not text.startswith(("# not a job", "apiVersion:"))
        if not (RUN in page and "\nplugins:" in text)  # The page writes that plugin, and then runs the job.
    ]


@pytest.fixture(scope="module")
def keys_of_a_job():
    """The schema, with no key required of the job itself or of its own blocks."""
    schema = copy.deepcopy(job_schema(Plugins()))
    del schema["$defs"]["Job"]["allOf"]
    for name in ("Job", "RetrievalConfig"):
        del schema["$defs"][name]["else"]
    return Draft7Validator(schema)


@pytest.fixture(scope="module")
def subcommands():
    return typer.main.get_command(build_app()).commands


@pytest.mark.parametrize("text", yaml_blocks())
def test_a_yaml_block_is_part_of_a_job(text, keys_of_a_job, tmp_path, monkeypatch):
    job = json.loads(json.dumps(yaml.safe_load(text), default=str))  # An editor reads a date as text.
    if isinstance(job, list) or text.startswith("# example\n"):
        job = {"features": job if isinstance(job, list) else job["features"]}
    keys_of_a_job.validate(job)

    if job.keys() >= {"model_dir", "data", "features", "model"}:
        for variable in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(variable, str(tmp_path))
        (tmp_path / "job.yaml").write_text(text, "utf-8")
        assert len(rec.load_job(tmp_path / "job.yaml").features) == len(job["features"])


@pytest.mark.parametrize("name", PAGES)
def test_commands_fit_the_real_ones(name, subcommands, keys_of_a_job):
    for language, text in blocks(PAGES[name]):
        for line, _ in commands(language, text):
            if "rec" in (words := shlex.split(line, comments=True)):
                command, *arguments = takewhile(
                    lambda word: word not in OPERATORS, words[words.index("rec") + 1 :]
                )
                given = subcommands[command].make_context(command, arguments).params
                for override in given.get("overrides") or ():
                    check_override(override, keys_of_a_job)

    for command, rest in re.findall(r"`rec ([a-z][\w-]*)([^`]*)`", BLOCK.sub("", PAGES[name])):
        flags = {flag for each in subcommands[command].params for flag in each.opts + each.secondary_opts}
        assert set(re.findall(r"(?<=\s)--?[a-z][\w-]*", rest)) <= {*flags, "--help"}, f"rec {command}{rest}"


def check_override(override, keys_of_a_job):
    key, _, value = override.partition("=")
    steps, job = key.split("."), yaml.safe_load(value)
    # Other keys depend on the job file, or may name a component that the page has just written.
    if len(steps) == 2 and steps[0] in ("data", "train", "retrieval"):
        for step in reversed(steps):
            job = {step: job}
        keys_of_a_job.validate(job)


@pytest.fixture
def shell(subcommands, capsys, tmp_path, monkeypatch):
    """A shell in a folder that holds a copy of examples/."""
    folder, servers = tmp_path / "page", []
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("data", "runs"))
    monkeypatch.chdir(folder)

    def run_rec(*arguments):
        if arguments[0] == "serve":
            given = subcommands["serve"].make_context("serve", list(arguments[1:])).params
            servers.append(until_the_end.enter_context(serving(given["export"], items=given["items"])))
            return 0, "", ""
        if "--nproc" in arguments and arguments[0] != "plan":
            return run_rec_apart(folder, *arguments)
        capsys.readouterr()
        return main(arguments), *capsys.readouterr()

    def python(*arguments):
        monkeypatch.setattr(sys, "argv", list(arguments))
        capsys.readouterr()
        runpy.run_path(arguments[0], run_name="__main__")
        return 0, *capsys.readouterr()

    def curl(url, flag="-d", body=None):
        assert flag == "-d"
        for _ in range(2):  # A local export is loaded once it has stayed the same for one look.
            servers[-1].watcher.check()
        answer = servers[-1].send("POST" if body else "GET", url.removeprefix("localhost:8000"), body)
        assert answer.status == 200, answer.body
        return 0, answer.body.decode(), ""

    def pip(command, flag, package):
        assert (command, flag) == ("install", "-e")
        source = Path(package.partition("[")[0]).resolve()
        (wheel,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path / "site")
        monkeypatch.syspath_prepend(tmp_path / "site")
        until_the_end.callback(sys.modules.pop, source.name.replace("-", "_"), None)
        return 0, "", ""

    def run_tests(package):
        files = [runpy.run_path(str(file)) for file in Path(package).glob("tests/test_*.py")]
        passed = [test() for names in files for name, test in names.items() if name.startswith("test_")]
        return 0, f"{len(passed)} passed\n", ""

    programs = {"rec": run_rec, "python": python, "curl": curl, "pip": pip, "pytest": run_tests}
    with ExitStack() as until_the_end:
        yield Shell(tmp_path / "bin", programs)


def follow(page, shell):
    """Do what a page shows, and check what it says is printed."""
    printed = ""
    for language, text in blocks(page):
        if file := re.match(r"# (\S+\.(?:yaml|py|sh))\n", text):
            Path(file[1]).write_text(text, "utf-8")
            continue
        for command, shown in commands(language, text):
            assert shell.status == 0 or command == "echo $?", printed
            printed = shell.run(command)
            lines = iter(printed.splitlines())
            for line in (line for line in shown if line != "..."):
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert any(re.fullmatch(pattern, each) for each in lines), f"{line!r} is not in:\n{printed}"
    assert shell.status == 0, printed


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if RUN in page])
def test_a_page_runs_as_shown(name, shell):
    follow(PAGES[name].partition(RUN)[2].partition(END_OF_RUN)[0], shell)


@pytest.mark.parametrize(
    "console", ["$ rec nonsense", "$ rec nonsense\n$ true", "$ rec nonsense\n$ echo $?\n3", "$ echo a\nb"]
)
def test_a_page_that_is_wrong_fails(console, shell):
    follow("```console\n$ rec nonsense\n$ echo $?\n2\n```", shell)
    with pytest.raises(AssertionError):
        follow(f"```console\n{console}\n```", shell)
