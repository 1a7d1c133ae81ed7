"""From what a job says about a source to the options of the reader that will read it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, ValidationInfo
from pydantic_core import core_schema

from rec.config.base import GROUP_KEYWORD, Location, configure, plugins_of, validate
from rec.config.guards import guard
from rec.errors import RecError
from rec.io.file_systems import is_file_system
from rec.io.files.scanner import DatasetScanner
from rec.io.frames import is_frame, store_frame
from rec.io.reader import ReaderConfig
from rec.io.table_formats import refuse_table_files, table_format
from rec.plugins.registry import Plugins
from rec.runtime.secrets import without_credentials

READERS = "rec.readers"
DATASETS = "rec.datasets"
_COMPRESSION_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".br", ".snappy"}
_NOT_DELIMITED = {"arrow", "avro", "feather", "json", "jsonl", "ndjson", "orc", "parquet", "pq", "xml"}
_NOT_DELIMITED |= {"delta", "iceberg"}


def resolve_source(value: Any, plugins: Plugins) -> ReaderConfig:
    """The reader's options for a URI or a frame, a list of them, or `{uri, type, ...}`. It has an end."""
    return _resolve(value, plugins).up_to_now()


def _resolve(value: Any, plugins: Plugins) -> ReaderConfig:
    if isinstance(value, ReaderConfig):
        return value
    options = dict(value) if isinstance(value, dict) else {"uri": value}
    uris = options["uri"] = _listed(options.get("uri"))
    name = options["type"] = options.get("type") or _reader_name(uris, plugins)
    if not isinstance(name, str):
        raise RecError(f"`type` must be the name of a reader, not {name!r}")
    is_dataset = name in plugins.names(DATASETS) or name.endswith("Dataset")
    dataset = plugins.load(DATASETS, name) if is_dataset else None
    reader = dataset.reader_cls if dataset else plugins.load(READERS, name)
    config: ReaderConfig = configure(reader, options, plugins)
    config._dataset = dataset
    return config


def _listed(uri: Any) -> list[Any]:
    given = uri if isinstance(uri, list | tuple) else [uri]
    uris = [store_frame(each) if is_frame(each) else each for each in given]
    if not uris or not all(isinstance(each, str | Path) and each != "" for each in uris):
        raise RecError(
            "a source needs a path or a URI",
            remedy="Give one, a list of them, or `{uri: ..., type: ...}`. Python may also give a frame.",
        )
    return uris


def _reader_name(uris: list[Any], plugins: Plugins) -> str:
    readers = plugins.names(READERS)
    locations = validate(list[Location], uris, plugins)
    names = {name for uri in locations for name in _formats(uri, readers)}
    if len(names) > 1:
        raise RecError(
            f"the source mixes formats: {', '.join(sorted(names))}",
            remedy="Use a pattern that matches one format, or name the reader with `type`.",
        )
    name = names.pop()
    is_plain_extension = name not in readers and name not in map(_scheme, locations)
    # Delimited text goes by many names, such as `ratings.dat` and `census.test.gz`.
    return "csv" if is_plain_extension and name not in _NOT_DELIMITED and "csv" in readers else name


def _scheme(uri: str) -> str:
    return uri.partition("://")[0].rpartition("::")[2].lower() if "://" in uri else ""


def _formats(uri: str, readers: list[str]) -> Iterable[str]:
    scheme = _scheme(uri)
    if scheme and (scheme in readers or not is_file_system(scheme)):
        return [scheme]
    if table := table_format(uri):
        return [table]
    if (extension := _extension(uri)) in readers:
        return [extension]
    # An unknown extension may be part of a folder's name, so the files decide.
    files = [file.uri for file in DatasetScanner([uri]).scan()]
    refuse_table_files([uri], files)
    if extensions := set(map(_extension, files)) - {""}:
        return extensions
    raise RecError(
        "no file extension tells the format",
        where=without_credentials(uri),
        remedy=f"Name the reader: `{{uri: ..., type: NAME}}`, one of {', '.join(readers)}.",
    )


def _extension(uri: str) -> str:
    path = PurePosixPath((uri.partition("?")[0] if uri.startswith(("http://", "https://")) else uri).lower())
    while path.suffix in _COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.removeprefix(".")


@dataclass(frozen=True)
class _SourceField:
    may_be_endless: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = core_schema.with_info_plain_validator_function(
            self._validate, serialization=core_schema.simple_ser_schema("any")
        )
        guard(schema)
        return schema

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {GROUP_KEYWORD: READERS}

    def _validate(self, value: Any, info: ValidationInfo) -> ReaderConfig:
        return (_resolve if self.may_be_endless else resolve_source)(value, plugins_of(info))


Source = Annotated[ReaderConfig, _SourceField()]
"""The type of an option that takes a URI, a list of URIs, or `{uri, type, <reader options>}`."""

TrainingSource = Annotated[ReaderConfig, _SourceField(may_be_endless=True)]
