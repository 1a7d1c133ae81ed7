import runpy
from pathlib import Path

from dist_info import write_dist_info

ROOT = Path(__file__).parents[3]
pages = runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]


def test_the_reference_is_fresh_whatever_else_is_installed(tmp_path, monkeypatch):
    write_dist_info(tmp_path, "stranger", "[rec.models]\nstrange = absent:Model\ndeepfm = absent:Model\n")
    monkeypatch.syspath_prepend(tmp_path)

    written = {path.name: path.read_text("utf-8") for path in (ROOT / "docs/reference").iterdir()}
    fresh = pages()
    stale = sorted(name for name in written.keys() | fresh.keys() if written.get(name) != fresh.get(name))
    assert not stale, "docs/reference is stale: run `make docs`"


def test_the_reference_gives_types_defaults_and_inner_keys():
    found = pages()
    assert "| `checkpoint.keep` | int | `2` | How many of the newest to keep" in found["job.md"]
    assert "| `model` | model | required |" in found["job.md"]
    assert "| `train` | source or null | `null` | The rows to train on. Required, unless" in found["job.md"]
    assert '| `zch.policy` | lfu or lru or distance_lfu | `"lfu"` |' in found["features.md"]
    assert "`CsvDataset`" in found["readers.md"]
