"""The `data` block: sources, labels and batches."""

from rec_tzrec.convert.block import Block, Options, present, unless
from rec_tzrec.convert.locations import Locations
from rec_tzrec.convert.notes import Kind

_READERS = {
    "OdpsDataset": "odps",
    "OdpsDatasetV1": "odps_tunnel",
    "ParquetDataset": "parquet",
    "CsvDataset": "csv",
    "KafkaDataset": "kafka",
}
# A config without a path still says how its rows are read, and that needs a source to stand in.
_PLACEHOLDERS = {"csv": "train.csv", "kafka": "kafka://BROKER/TOPIC"}
_MODES = {"FG_NONE": "none", "FG_NORMAL": "normal", "FG_DAG": "dag", "FG_BUCKETIZE": "bucketize"}
_COMPRESSIONS = {"LZ4_FRAME": None, "ZSTD": "zstd", "UNCOMPRESSED": "none"}
_AS_THEY_ARE = {
    "fg_encoded_multival_sep": str,
    "batch_size": int,
    "eval_batch_size": int,
    "drop_remainder": bool,
    "shuffle": bool,
    "shuffle_buffer_size": int,
    "num_workers": int,
}


def data_of(config: Block, block: Block, locations: Locations) -> Options:
    """`block` is the config's `data_config`."""
    reader = block.choice("dataset_type", _READERS, "OdpsDataset")
    if not (train := locations.several(config, "train_input_path")):
        is_table = "dataset_type" in block and reader.startswith("odps")
        train = ["odps://PROJECT/tables/TABLE" if is_table else _PLACEHOLDERS.get(reader, "train.parquet")]
        config.note(Kind.CHECK, "train_input_path", f"it is empty, so replace {train[0]} with your rows")
    evaluation = locations.several(config, "eval_input_path")
    threads = block.get("fg_threads", 1)
    data = {
        "train": _source(train, reader, block),
        "eval": _source(evaluation, reader, block) if evaluation else None,
        "label_fields": block.all("label_fields", str),
        "sample_weight_fields": block.all("sample_weight_fields", str) or None,
        "conventions": "pyfg",
        "fg_mode": _fg_mode(block, threads),
        "fg_threads": unless(threads or 1, 1),
        "shuffle": False,
        **block.given(_AS_THEY_ARE),
    }
    if data["sample_weight_fields"]:
        what = "metrics follow them too, unless a metric has weighted: false"
        block.note(Kind.MEASURE, "sample_weight_fields", what)
    if is_endless(data) and data.pop("shuffle", False):
        block.note(Kind.MODEL, "shuffle", "a topic is read in order")
    return present(data)


def is_endless(data: Options) -> bool:
    train = data["train"]
    return str(train["uri"] if isinstance(train, dict) else train).startswith("kafka://")


def source_of(uris: list[str], options: Options) -> object:
    """In its shortest form."""
    uri = uris[0] if len(uris) == 1 else uris
    return {"uri": uri, **present(options)} if present(options) else uri


def _fg_mode(block: Block, threads: int) -> str:
    if (is_encoded := block.find("fg_encoded", bool)) is None:
        return block.choice("fg_mode", _MODES, "FG_NONE")
    block.leave(Kind.RUNTIME, "fg_mode", "the older fg_encoded overrules it")
    return "none" if is_encoded else "dag" if threads else "normal"


def _source(uris: list[str], reader: str, block: Block) -> object:
    options: Options = {}
    if uris[0].startswith("odps://"):
        options = {
            "type": reader if reader == "odps_tunnel" else None,
            "quota_name": _quota(block, is_tunnel=reader == "odps_tunnel"),
            "compression": block.choice("odps_data_compression", _COMPRESSIONS, "LZ4_FRAME"),
            "ordered": block.get("is_orderby_partition", False) or None,
        }
    elif uris[0].startswith("kafka://"):
        options = {"input_fields": _input_fields(block)}
    elif reader == "csv":
        options = {
            "type": "csv",
            "delimiter": block.get("delimiter", ","),
            "with_header": block.get("with_header", False),
            "input_fields": _input_fields(block),
        }
    elif reader == "parquet" and not all(uri.endswith(".parquet") for uri in uris):
        options = {"type": "parquet"}
    return source_of(uris, options)


def _quota(block: Block, *, is_tunnel: bool) -> str | None:
    name = block.find("odps_data_quota_name", str)
    if name == "" and not is_tunnel:
        advice = "it is empty, so pay-as-you-go carries the data unless the source has a quota_name"
        block.note(Kind.CHECK, "odps_data_quota_name", advice)
    return name or None


def _input_fields(block: Block) -> list[object] | None:
    fields = [
        (
            field.require(field.which(("input_name", "field_name")) or "input_name", str),
            field.get(field.which(("input_type", "field_type")) or "input_type", ""),
        )
        for field in block.blocks("input_fields")
    ]
    if text := block.get("input_fields_str", ""):
        if fields:
            block.note(Kind.RUNTIME, "input_fields", "input_fields_str replaces it")
        fields = [each.partition(":")[::2] for each in text.split(";") if each.strip()]
    return [
        {"name": name.strip(), "type": kind.strip().lower()} if kind else name.strip()
        for name, kind in fields
    ] or None
