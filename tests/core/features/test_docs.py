"""The manual's worked examples give what they say."""

import re
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml

import rec

DOCS = Path(__file__).parents[3] / "docs"
TYPES_PAGE = DOCS / "features.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def examples(page):
    return [yaml.safe_load(block) for block in blocks(page, "yaml") if block.startswith("# example\n")]


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page.stem}-{example['features'][-1]['name']}")
        for page in sorted(DOCS.glob("*.md"))
        for example in examples(page)
    ],
)
def test_an_example_gives_what_it_says(example, tmp_path, monkeypatch):
    (tokenizer,) = blocks(TYPES_PAGE, "json")
    (tmp_path / "tokenizer.json").write_text(tokenizer)
    monkeypatch.chdir(tmp_path)

    parser = rec.DataParser.from_config(features=example["features"])
    tensors = parser.parse({name: pa.array(cells) for name, cells in example["columns"].items()})

    assert example["gives"]
    for key, expected in example["gives"].items():
        np.testing.assert_equal(tensors[key].tolist(), expected, key)


def test_every_type_has_an_example():
    registered = distribution("rec-core").entry_points.select(group="rec.features").names
    shown = {feature["type"] for example in examples(TYPES_PAGE) for feature in example["features"]}
    assert shown == registered
