"""The mark that tells which features encoded some rows, so that no other features read them.

It is kept in the metadata of the output's schema or, where a format has none, in a hidden file beside it.
"""

import hashlib
import json
import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ValidationError

from rec.errors import RecError
from rec.features.fitted import Fitted, Learned
from rec.features.graph import flatten
from rec.io.file_systems import locate, reporting
from rec.io.files.reader import FileReader
from rec.io.files.scanner import DataFile, DatasetScanner
from rec.io.files.writer import FileWriter
from rec.io.reader import BaseReader
from rec.io.writer import WriterConfig
from rec.job.compare import content_of
from rec.job.schema import FeatureJob

_KEY = b"rec.encoded"
_SUFFIX = ".encoded"
_LONGEST_SHOWN = 40
_WITHOUT_EFFECT = {
    "name",
    "embedding_dim",
    "embedding_name",
    "encoded_column",
    "fg_encoded_default_value",
    "init",
    "number_vector",
    "out_of_range",
    "pooling",
    "pretrained",
    "trainable",
    "use_mask",
}
"""These options do not change what is written."""
_OF_BUCKETIZERS = {
    "boundaries",
    "default_bucketize_value",
    "hash",
    "hash_bucket_size",
    "num_buckets",
    "vocab",
    "vocab_dict",
    "vocab_file",
    "vocab_list",
    "zch",
}
"""Rows for `fg_mode: bucketize` have not met these yet."""


class Mark(BaseModel):
    """Each value is JSON, or a digest where that is long."""

    fg_mode: str
    data: dict[str, str]
    options: dict[str, dict[str, str]]
    """By feature."""
    fitted: dict[str, str]
    """By feature, where it has fitted anything that the rows depend on."""


class _MarkedFiles(BaseModel):
    mark: Mark
    fingerprints: list[str]
    """Once another program replaces a file, the mark no longer applies to it."""


def mark_of(job: FeatureJob, fitted: Fitted | None, fg_mode: str) -> Mark:
    """The mark of rows that the job encodes for `fg_mode` to read."""
    ignored = _WITHOUT_EFFECT | (_OF_BUCKETIZERS if fg_mode == "bucketize" else set())
    options, context = {}, {"assets": content_of, "conventions": job.data.conventions}
    for config in flatten(job.features):
        dumped = dict.fromkeys(key for key in type(config).model_fields if key not in ignored)
        dumped |= config.model_dump(mode="json", exclude=ignored, context=context)
        if "zch" in dumped:  # The model maps hashes to rows, so its settings do not reach the output.
            dumped["zch"] = bool(dumped["zch"])
        options[config.name] = {key: _brief(value) for key, value in dumped.items()}
    keys = ["conventions", "fg_encoded_multival_sep"] if fg_mode == "none" else ["conventions"]
    digests = {name: _digest_of(learned, fg_mode) for name, learned in (fitted or {}).items()}
    return Mark(
        fg_mode=fg_mode,
        data={key: _brief(getattr(job.data, key)) for key in keys},
        options=options,
        fitted={name: digest for name, digest in digests.items() if digest},
    )


def with_mark(schema: pa.Schema, mark: Mark) -> pa.Schema:
    return schema.with_metadata({_KEY: mark.model_dump_json()})


def save_mark_beside(sink: WriterConfig, mark: Mark) -> None:
    """Mark a finished output whose format has not kept the metadata of its schema."""
    if sink.component.keeps_metadata or not issubclass(sink.component, FileWriter):
        return
    with reporting("cannot be written", sink.uri):
        fingerprints = [file.fingerprint() for file in DatasetScanner(sink.uri).scan()]
        filesystem, path = locate(sink.uri)
        content = _MarkedFiles(mark=mark, fingerprints=fingerprints).model_dump_json()
        filesystem.pipe_file(_beside(path.rstrip("/")), content.encode())


def require_encoded_alike(
    job: FeatureJob, fitted: Fitted | None, reader: BaseReader, columns: Collection[str] | None = None
) -> None:
    """Refuse files that rec encoded otherwise than the job would. Unmarked files are accepted.

    `columns` are those that features read. By default, they are all of the reader's.
    """
    if isinstance(reader, FileReader):
        for mark, uri in _marks_of(reader, expected=job.data.fg_mode in ("none", "bucketize")).items():
            _require_alike(job, fitted, mark, reader.columns if columns is None else columns, uri)


def require_rows_encoded_alike(
    job: FeatureJob, fitted: Fitted | None, rows: Any, columns: Collection[str]
) -> None:
    """Likewise for an Arrow table, of which the job reads these `columns`."""
    if isinstance(rows, pa.Table | pa.RecordBatch) and (mark := (rows.schema.metadata or {}).get(_KEY)):
        _require_alike(job, fitted, mark, columns, "rows")


def _marks_of(reader: FileReader, *, expected: bool) -> dict[bytes, str]:
    """Each distinct mark, with a file that has it. Remote folders are listed only if marks are `expected`."""
    marks: dict[bytes, str] = {}
    listed: dict[str, set[str]] = {}
    for file, schema in zip(reader.files, reader._file_schemas, strict=True):
        mark = (schema.metadata or {}).get(_KEY)
        if not mark and (expected or "://" not in file.uri):
            with reporting("cannot be read", file.uri):
                mark = _mark_beside(file, listed)
        if mark:
            marks.setdefault(mark, file.uri)
    return marks


def _mark_beside(file: DataFile, listed: dict[str, set[str]]) -> bytes | None:
    """A folder is `listed` only once, since a source may be thousands of remote files."""
    filesystem, _ = locate(file._found_by)
    is_part = posixpath.basename(file._path).startswith("part-")  # Several ranks write a folder of parts.
    for output in [file._path, posixpath.dirname(file._path)][: 1 + is_part]:
        folder, name = posixpath.split(path := _beside(output))
        if folder not in listed:
            try:
                listed[folder] = set(map(posixpath.basename, filesystem.ls(folder, detail=False)))
            except (
                Exception
            ):  # A store may serve a file and not list its folder. Drivers share no error class.
                listed[folder] = set()
        if name in listed[folder]:
            marked = _parsed(_MarkedFiles, filesystem.cat_file(path), path)
            if file.fingerprint() in marked.fingerprints:
                return str(marked.mark.model_dump_json()).encode()
    return None


def _beside(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}{_SUFFIX}")


def _parsed(kind: type[BaseModel], content: bytes, where: str) -> Any:
    try:
        return kind.model_validate_json(content)
    except ValidationError:
        what = "the record of the features that encoded these rows is damaged"
        raise RecError(what, where=where, remedy="Encode them again.") from None


def _require_alike(
    job: FeatureJob, fitted: Fitted | None, content: bytes, columns: Collection[str], where: str
) -> None:
    then: Mark = _parsed(Mark, content, where)
    now = mark_of(job, fitted, then.fg_mode)
    if job.data.fg_mode != then.fg_mode:
        # Other features may take encoded columns as their input, but the same ones would encode twice.
        if job.data.fg_mode in ("none", "bucketize") or any(
            name in columns and options == then.options.get(name) for name, options in now.options.items()
        ):
            raise RecError(
                f"these rows are encoded for fg_mode {then.fg_mode}, and would be read by {job.data.fg_mode}",
                where=where,
                remedy=f"Set data.fg_mode={then.fg_mode} when you train or export, or give other rows.",
            )
    elif differences := list(_differences(then, now, columns)):
        raise RecError(
            "\n    ".join(["these rows were encoded by other features:", *differences[:10]]),
            where=where,
            remedy="Run rec encode again with this job and its model_dir, or undo the change.",
        )


def _differences(then: Mark, now: Mark, columns: Collection[str]) -> Iterator[str]:
    yield from _changes("data", then.data, now.data)
    for name, options in now.options.items():
        if name not in then.options:
            if name in columns:
                yield f"features.{name} was not among them, so its column is not encoded"
        elif changes := list(_changes(f"features.{name}", then.options[name], options)):
            yield from changes
        elif then.fitted.get(name) != now.fitted.get(name):
            yield f"features.{name} was fitted on other rows"


def _changes(block: str, then: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    # An option that only one side knows came with a later release, whose default changes nothing.
    for key in then:
        if then[key] != now.get(key, then[key]):
            yield f"{block}.{key} was {then[key]} and is now {now[key]}"


def _brief(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"a value with checksum {_digest(text.encode())}"


def _digest_of(learned: Learned, fg_mode: str) -> str | None:
    if learned.is_default_scaling:  # Encoded numbers are not scaled by it yet.
        return None
    parts: list[Any] = [json.dumps(asdict(learned.scaling)).encode()] if learned.scaling else []
    if fg_mode == "none" and learned.boundaries is not None:
        parts.append(json.dumps(learned.boundaries).encode())
    if fg_mode == "none" and learned.words is not None:
        words = pa.LargeListArray.from_arrays([0, len(learned.words)], learned.words)
        joined = pc.binary_join(words, pa.scalar(b"\0", learned.words.type))
        parts.append(joined[0].as_buffer())
    return _digest(*parts) if parts else None


def _digest(*parts: bytes) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
