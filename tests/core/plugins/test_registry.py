import pickle
import sys
from typing import Annotated, Any

import importlib_metadata
import pytest
from commands import run_python
from dist_info import write_dist_info

from rec import RecError
from rec.cli.plugins import plugins as show_plugins
from rec.config.base import Component, validate
from rec.plugins import installed, registry
from rec.plugins.registry import Plugins

MODEL = '''
import rec

class Model(rec.BaseModel):
    """Scores [bold]rows."""

    class Config(rec.BaseModel.Config):
        depth: int | None = 3
        """Layers in all."""

Model.__abstractmethods__ = frozenset()
'''
OFFER = """
@rec.hookimpl
def rec_components():
    return {"rec.models": {"mine": Model}}
"""
COUNTER = """
import rec

class Counter:
    steps = 0

    @rec.hookimpl
    def rec_step(self):
        self.steps += 1
        return self.steps
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a package of one module, in a place where no other plugin is seen."""
    monkeypatch.syspath_prepend(tmp_path)
    everything = importlib_metadata.entry_points
    packages = []

    def only_these():
        return importlib_metadata.EntryPoints(entry for entry in everything() if entry.dist.name in packages)

    def install(name, source, entry="[rec.models]\nmine = {}:Model", core=">=0.1"):
        packages.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        write_dist_info(tmp_path, name, entry.format(name), [f"rec_core{core}"])

    monkeypatch.setattr(registry, "entry_points", only_these)
    yield install
    for name in packages:
        sys.modules.pop(name, None)


@pytest.fixture
def local(tmp_path):
    def write(source, name="mine.py"):
        (tmp_path / name).write_text(source)
        return str(tmp_path / name)

    return write


def refusal(plugins, name="mine", group="rec.models"):
    with pytest.raises(RecError) as caught:
        plugins.load(group, name)
    return caught.value


def test_a_component_is_imported_only_when_named(install):
    install("acme", MODEL)
    plugins = Plugins()
    assert (plugins.names("rec.models"), "acme" in sys.modules) == (["mine"], False)
    assert plugins.load("rec.models", "mine") is sys.modules["acme"].Model


def test_a_name_claimed_twice_names_both(install, local):
    install("acme", MODEL)
    file = local(MODEL + OFFER)
    assert refusal(Plugins([file])).what == f"the model 'mine' is claimed by {file} and acme"
    install("zenith", MODEL + OFFER, "[rec]\nzenith = {}")
    assert refusal(Plugins()).what == "the model 'mine' is claimed by acme and zenith"


@pytest.mark.parametrize(
    ("source", "cause", "remedy"),
    [
        ("import not_there", "ModuleNotFoundError: No module named 'not_there'", "Reinstall or upgrade acme"),
        ("raise OSError('fbgemm_gpu_py.so: undefined symbol')", "OSError: fbgemm", "Run `rec doctor --fix`."),
        ("raise ImportError('gone', name='torchrec')", "ImportError: gone", "Run `rec doctor --fix`."),
    ],
)
def test_a_broken_component_names_its_package_and_spares_others(install, source, cause, remedy):
    install("acme", source)
    install("zenith", MODEL, "[rec.models]\nother = {}:Model")
    error = refusal(Plugins())
    assert error.what.startswith(f"'mine' of acme cannot be imported: {cause}")
    assert error.remedy.startswith(remedy)
    assert Plugins().load("rec.models", "other").__module__ == "zenith"


@pytest.mark.parametrize(("group", "base"), [("rec.models", "Model"), ("rec.losses", "BaseLoss")])
def test_a_component_with_the_wrong_base_is_told_the_right_one(local, group, base):
    file = local("import rec\nclass Model(rec.BaseLR): ..." + OFFER.replace("rec.models", group))
    assert refusal(Plugins([file]), group=group).what.endswith(f"'mine' of {file} is not a rec.{base}")


def test_a_package_for_another_core_is_named_and_not_imported(install):
    install("acme", MODEL, core=">=99")
    assert refusal(Plugins()).what.startswith("acme works with rec-core>=99, but rec-core 0.")
    assert "acme" not in sys.modules


@pytest.mark.parametrize(
    ("group", "name", "remedy"),
    [
        ("rec.readers", "parquet", "Run `pip install rec-parquet`."),
        ("rec.datasets", "OdpsDatasetV1", "Run `pip install rec-odps`."),
        ("rec.optimizers", "adam", "Run `pip install rec-models`."),
        ("rec.readers", "evil", ""),
    ],
)
def test_only_our_own_packages_are_suggested(install, monkeypatch, group, name, remedy):
    monkeypatch.setattr(installed, "_version", lambda package: None)
    assert refusal(Plugins(), name, group).remedy == remedy


def test_an_unknown_name_gives_the_nearest(install):
    install("acme", MODEL)
    assert str(refusal(Plugins(), "mien")) == "there is no model named 'mien'\n  Did you mean 'mine'?"


def test_each_relay_has_listeners_of_its_own(install):
    install("acme", COUNTER, "[rec]\ncounter = {}:Counter")
    plugins = Plugins()
    first, second = plugins.hooks(), plugins.hooks()
    assert [hooks.rec_step(job=None, step=None) for hooks in (first, first, second)] == [[1], [2], [1]]


@pytest.mark.parametrize(
    "source", ["1 / 0", COUNTER.replace("rec_step", "rec_stpe")], ids=["raises", "misspelt"]
)
def test_a_broken_hook_plugin_is_one_warning(install, caplog, source):
    install("acme", source, "[rec]\ncounter = {}:Counter")
    install("zenith", COUNTER, "[rec]\ncounter = {}:Counter")
    plugins = Plugins()
    assert plugins.hooks().rec_step(job=None, step=None) == [1]
    assert "'counter' of acme is left out" in refusal(plugins).remedy
    assert [record.levelname for record in caplog.records if "acme" in record.message] == ["WARNING"]


def test_a_local_file_runs_once_for_each_content(install, local):
    file, other = local(MODEL + OFFER), local("", "other.py")
    model = Plugins([file, file]).load("rec.models", "mine")
    assert Plugins([file]).load("rec.models", "mine") is model
    assert Plugins([other, file]).local_files_providing([model, int]) == [file]
    local(MODEL.replace("3", "4") + OFFER)
    assert Plugins([file]).load("rec.models", "mine").Config().depth == 4


def test_a_local_component_unpickles_in_a_fresh_process_after_its_plugins(local, tmp_path):
    plugins = Plugins([local(MODEL + OFFER)])
    config = validate(Annotated[Any, Component("rec.models")], {"type": "mine", "depth": 5}, plugins)
    (tmp_path / "sent").write_bytes(pickle.dumps((plugins, config)))
    script = "import pickle; _, c = pickle.load(open('sent', 'rb')); print(c.depth, c.component.__name__)"
    assert run_python(tmp_path, "-c", script)[:2] == (0, "5 Model\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n1 / 0", r"mine.py:2: ZeroDivisionError"),
        ("def (", r"SyntaxError: .*line 1"),
        ("import rec\n@rec.hookimpl\ndef rec_stpe(): ...", r"hook 'rec_stpe'\n  Did you mean 'rec_step'"),
        ("import rec\n@rec.hookimpl\ndef rec_step(stepp): ...", r"stepp"),
        ("def rec_step(step): ...", r"not marked as a hook\n  Put @rec.hookimpl"),
        (MODEL + OFFER.replace("rec.models", "rec.model"), r"Did you mean 'rec.models'"),
    ],
)
def test_a_faulty_local_file_is_an_error(local, source, message):
    with pytest.raises(RecError, match=message):
        Plugins([local(source)])


def test_validate_reports_keys_without_lines(install):
    install("acme", MODEL)
    with pytest.raises(RecError) as caught:
        validate(
            list[Annotated[Any, Component("rec.models")]],
            [{"type": "mine", "dept": 1}],
            Plugins(),
            where="models",
        )
    assert str(caught.value) == "models, 0.dept: unknown key\n  Did you mean 'depth'?"


def test_the_listing_imports_no_component(install, capsys):
    install("acme", "1 / 0")
    show_plugins(None)
    assert capsys.readouterr().out.split() == ["Kind", "Name", "Package", "model", "mine", "acme"]


def test_a_component_is_shown_with_its_options(install, capsys):
    install("acme", MODEL)
    show_plugins("mine")
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.startswith("mine (model, acme) Scores [bold]rows. Option Type Default Description ")
    assert shown.endswith(" depth int | null 3 Layers in all.")
    with pytest.raises(RecError, match="Did you mean 'mine'"):
        show_plugins("mien")


def test_a_package_installed_while_the_program_runs_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert "late" not in Plugins().names("rec.models")
    write_dist_info(tmp_path, "late", "[rec.models]\nlate = late:Model\n")
    assert Plugins().find("rec.models", "late").origin == "late"
