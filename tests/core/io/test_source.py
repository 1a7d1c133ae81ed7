import gzip

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from core.io.memory import Rank, saved

from rec import DataParser, RecError
from rec.config.base import validate
from rec.io.source import resolve_source
from rec.loading.config import DataConfig
from rec.loading.loader import Loader
from rec.plugins.registry import Plugins
from rec_csv import CsvDataset, CsvReader
from rec_parquet import ParquetReader

PARSER = DataParser.from_config(features=[{"type": "raw", "name": "x"}], label_fields=["label"])


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    table = pa.table({"x": list(rows), "label": [row % 2 for row in rows]})
    (pyarrow.parquet.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(table, path)
    return str(path)


def resolve(value):
    return resolve_source(value, Plugins())


def values(batch):
    return batch.dense_features["__BASE__"].values().flatten().tolist()


def test_the_extension_of_a_file_or_of_a_folders_files_picks_the_reader(tmp_path):
    write(tmp_path / "v1.2" / "part-0.snappy.parquet", [1])
    (tmp_path / "v1.2" / "_SUCCESS").touch()
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(b"x\n1\n"))
    assert resolve(tmp_path / "a.CSV.gz").component is CsvReader
    assert resolve(str(tmp_path / "v1.2")).component is ParquetReader
    assert resolve([str(tmp_path / "v1.2" / "part-*")]).component is ParquetReader


def test_a_source_dumps_back_with_its_type():
    config = DataConfig(
        train={"uri": "/data/a.txt", "type": "CsvDataset", "delimiter": "|"}, eval="/b.parquet"
    )
    dumped = config.model_dump(mode="json")
    assert (dumped["train"]["type"], dumped["train"]["delimiter"]) == ("CsvDataset", "|")
    assert (dumped["eval"]["type"], dumped["eval"]["uri"]) == ("parquet", ["/b.parquet"])
    assert DataConfig(**dumped) == config


def test_a_dataset_named_as_the_type_is_used(tmp_path):
    source = resolve({"uri": write(tmp_path / "a.txt", [7]), "type": "CsvDataset"})
    loader = Loader(source, PARSER, batch_size=2)
    assert type(loader.dataset) is CsvDataset
    assert [values(batch) for batch in loader] == [[7]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("pigeon://loft/a.csv", "pigeon"),
        (["a.csv", "b.parquet"], "mixes formats: csv, parquet"),
        ([], "needs a path"),
        ({"type": "csv"}, "needs a path"),
        ({"uri": "a.csv", "delimitre": "|"}, "delimitre"),
    ],
)
def test_a_bad_source_is_explained(value, message):
    with pytest.raises(RecError, match=message):
        resolve(value)
    with pytest.raises(RecError, match=message):
        validate(DataConfig, {"train": value}, Plugins())


def test_files_without_an_extension_need_a_type(tmp_path):
    with pytest.raises(RecError, match=r"(?s)no file extension.*type"):
        resolve(write(tmp_path / "part-0", [1]))


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("sizes", [(9, 9, 1), (1,), (700,)])
def test_files_give_each_row_once_when_two_ranks_hand_over_to_three(tmp_path, extension, sizes):
    for number, size in enumerate(sizes):
        write(tmp_path / f"{number}.{extension}", range(1000 * number, 1000 * number + size))
    source, options = resolve(str(tmp_path)), {"batch_size": 4, "shuffle": True, "shuffle_buffer_size": 8}
    seen, positions = [], []
    for rank in range(2):
        loader = Loader(source, PARSER, world=Rank(rank, 2), **options)
        positions.append(loader.start())
        for _, batch in zip(range(2), loader, strict=False):
            positions[-1].advance(batch.checkpoint_meta)
            seen += values(batch)
    for rank in range(3):
        loader = Loader(source, PARSER, world=Rank(rank, 3), num_workers=rank, **options)
        seen += [value for batch in loader.batches(0, saved(positions)) for value in values(batch)]
    assert sorted(seen) == [1000 * number + row for number, size in enumerate(sizes) for row in range(size)]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_file_rewritten_under_a_position_is_refused(tmp_path, extension):
    source = resolve(write(tmp_path / f"a.{extension}", [1, 2, 3]))
    loader = Loader(source, PARSER, batch_size=1)
    position = loader.start()
    position.advance(next(iter(loader)).checkpoint_meta)
    write(tmp_path / f"a.{extension}", [3, 2, 1])
    with pytest.raises(RecError, match=rf"a\.{extension}: it has changed"):
        Loader(source, PARSER, batch_size=1).batches(0, position)
