"""Keeping outputs away from inputs, and evaluation files away from training files, under any spelling."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from rec.errors import RecError
from rec.io.file_systems import is_file_system, locate
from rec.io.files.reader import FileReader
from rec.io.files.scanner import DataFile, DatasetScanner, is_hidden
from rec.io.reader import ReaderConfig, with_part
from rec.io.table_formats import refuse_writing_into_table
from rec.io.writer import WriterConfig
from rec.runtime.secrets import without_credentials

if TYPE_CHECKING:
    from rec.loading.config import DataConfig

_WILDCARD = re.compile(r"[*?\[]")
_BLOCK_BYTES = 1 << 20


def overlaps(uri: str, others: Iterable[str]) -> bool:
    """Whether writing `uri` would replace or join one of `others`: paths, folders, patterns or URIs."""
    return any(
        _would_join(uri, other) or _lies_in(_canonical(other), _canonical(uri)) or _replaced(uri, other)
        for other in others
    )


def require_apart(source: ReaderConfig, sink: WriterConfig) -> None:
    """Refuse an output that would replace a file of the source, or be read as one of them later."""
    if overlaps(sink.uri, source.uri):
        raise RecError(
            "this output would replace the input, or become part of it",
            where=without_credentials(sink.uri),
            remedy="Write somewhere else.",
        )


def refuse_replacing(output: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse an output that would replace a file of `inputs`, which are paths, folders, patterns or URIs."""
    for uri in inputs:
        if replaced := _replaced(os.fspath(output), os.fspath(uri)):
            raise RecError(
                f"this output would replace the input {replaced}",
                where=without_credentials(os.fspath(output)),
                remedy="Write somewhere else.",
            )


def check_overlaps(data: "DataConfig", model_dir: str, *, eval_steers: bool) -> None:
    """Refuse what would leak into a run's data. `eval_steers` if early stopping or a schedule watches it."""
    refuse_writing_into_table(model_dir)
    require_outside_data(model_dir, data, key="model_dir")
    require_unseen(data)
    if eval_steers:
        _require_separate_test(data)


def require_unseen(data: "DataConfig") -> None:
    """Refuse evaluation and test files that are trained on, unless they are the whole of `data.train`."""
    for key, source in {"data.eval": data.eval, "data.test": data.test}.items():
        if source is None or source._part or _is_same_source(source, data.train):
            continue
        if fault := _shared(source, data.train, "data.train", allow_whole_copy=True):
            raise RecError(
                f"{fault}, so the metrics would describe rows that the model has seen",
                where=key,
                remedy="Keep these rows out of data.train, or set data.holdout to hold out some of its rows.",
            )


def _is_same_source(one: ReaderConfig, other: ReaderConfig) -> bool:
    if _are_tables(one, other):  # Their options choose among the rows at one URI.
        return _origins(one).keys() == _origins(other).keys()
    return set(map(_canonical, one.uri)) == set(map(_canonical, other.uri))


def _are_tables(*sources: ReaderConfig) -> bool:
    return all(source.component.has_snapshots for source in sources)


def _origins(source: ReaderConfig) -> dict[str, str]:
    """The files of a table, by their canonical names."""
    return {_canonical(name): name for name in source.component(source).contents()}


def _require_separate_test(data: "DataConfig") -> None:
    """Refuse test files that are also evaluated on."""
    if not (data.eval and data.test) or data.eval._part or data.test._part:
        return
    if fault := _shared(data.test, data.eval, "data.eval", allow_whole_copy=False):
        raise RecError(
            f"{fault}, whose metrics steer the training, so the test would be too optimistic",
            where="data.test",
            remedy="Test on other rows, or remove data.test.",
        )


def require_outside_data(folder: str, data: "DataConfig", *, key: str) -> None:
    """Refuse a folder, which the job calls `key`, whose files would be listed among those of a source."""
    written = f"{folder}/job.yaml"
    for name, source in {"data.train": data.train, "data.eval": data.eval, "data.test": data.test}.items():
        for uri in source.uri if source and issubclass(source.component, FileReader) else ():
            below = _canonical(written).removeprefix(_split_pattern(_canonical(uri))[0])
            if _would_join(written, uri) and not any(map(is_hidden, below.split("/"))):
                raise RecError(
                    f"{without_credentials(folder)} lies within {name} ({without_credentials(uri)}), "
                    "so the run's own files would be read as data",
                    where=key,
                    remedy=f"Put {key} elsewhere, or give {name} a pattern that matches only the data.",
                )


def _shared(measured: ReaderConfig, seen: ReaderConfig, key: str, *, allow_whole_copy: bool) -> str | None:
    """Say which rows of `measured` are also in `seen`, the source that the job calls `key`."""
    if _are_tables(measured, seen):
        names = _origins(measured)
        both = names.keys() & _origins(seen).keys()
        return f"{names[min(both)]} is among the files of {key}" if both else None
    if not (issubclass(measured.component, FileReader) and issubclass(seen.component, FileReader)):
        # A table holds its partitions. A query, such as a topic's time range, makes another source.
        for uri in measured.uri:
            if any(_are_nested(uri.rstrip("/"), other.rstrip("/")) for other in seen.uri):
                return f"{without_credentials(uri)} shares rows with {key}"
        return None
    files, seen_files = _files(measured.uri), _files(seen.uri)
    identities = {_identity(file.uri) for file in seen_files}
    for file in files:
        if _identity(file.uri) in identities:
            return f"{file.uri} is among the files of {key}"
    of_size = defaultdict(list)
    for file in seen_files:
        of_size[file.size].append(file)
    copies = [(file, twin) for file in files if (twin := _original(file, of_size[file.size]))]
    if allow_whole_copy and len(copies) == len(files) == len(seen_files):
        return None
    # Writers such as Spark leave identical parts without rows in every folder.
    return next(
        (
            f"{file.uri} is a copy of {twin.uri} in {key}"
            for file, twin in copies
            if _has_rows(measured, file)
        ),
        None,
    )


def _original(file: DataFile, candidates: Sequence[DataFile]) -> DataFile | None:
    """The first of the `candidates` with the same bytes."""
    for other in candidates:
        # A folder such as `country=de` is a column, so the same bytes under another value are other rows.
        if any(other.partitions.get(key, value) != value for key, value in file.partitions.items()):
            continue
        with file.open() as first, other.open() as second:
            blocks = (iter(partial(stream.read, _BLOCK_BYTES), b"") for stream in (first, second))
            if all(one == another for one, another in zip_longest(*blocks)):
                return other
    return None


def _has_rows(source: ReaderConfig, file: DataFile) -> bool:
    reader = source.component(with_part(source, None))
    reader.files = [file]
    try:
        with closing(reader.to_batches(1)) as batches:
            return next(batches, None) is not None
    except RecError:  # The run reports a file that it cannot read.
        return False


def _replaced(output: str, uri: str) -> str | None:
    """What writing `output` would replace of the source at `uri`."""
    target, source = _canonical(output), _canonical(uri)
    if not _is_stored_in_files(uri):
        return without_credentials(uri) if _are_nested(target, source) else None
    if "://" in target:
        # Listing a remote source is slow, and it has no links that could lead elsewhere.
        if not _are_nested(target, _split_pattern(source)[0]):
            return None
    elif "://" in source or not os.path.exists(target):  # noqa: PTH110
        return None
    identity = _identity(output)
    for name in (file.uri for file in _files([_unwrapped(uri)])):
        if _identity(name) == identity or _lies_in(_canonical(name), target):
            return name
    return None


def _would_join(output: str, uri: str) -> bool:
    """Whether `output` lies in the folder at `uri`, or matches its pattern."""
    target, source = _canonical(output), _canonical(uri)
    if _lies_in(target, source):
        return True
    folder, pattern = _split_pattern(source)
    if not pattern or not _lies_in(target, folder):
        return False
    below = PurePosixPath(target[len(folder) :].lstrip("/"))
    return any(re.match(glob_translate(pattern), str(path)) for path in [below, *below.parents][:-1])


def _split_pattern(path: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern below it."""
    if not (wildcard := _WILDCARD.search(path)):
        return path, ""
    folder = path[: wildcard.start()].rpartition("/")[0]
    return folder, path[len(folder) + 1 :]


def _files(uris: Sequence[str]) -> list[DataFile]:
    try:
        return DatasetScanner(uris).scan()
    except RecError:  # Whoever reads the source reports this.
        return []


def _unwrapped(uri: str) -> str:
    """The stored file behind a chain such as `simplecache::s3://...`."""
    return re.sub(r"^(\w+(://[^:]*)?::)+", "", uri) if "://" in uri else uri


def _is_stored_in_files(uri: str) -> bool:
    scheme, has_scheme, _ = _unwrapped(uri).partition("://")
    return not has_scheme or is_file_system(scheme)


def _canonical(uri: str) -> str:
    """One spelling for each location: the real path of a local file, or else a URI without credentials."""
    if not _is_stored_in_files(uri):
        return without_credentials(uri.partition("?")[0]).rstrip("/")
    filesystem, path = locate(_unwrapped(uri))
    if isinstance(filesystem, LocalFileSystem):
        return os.path.realpath(path)
    scheme, _, rest = without_credentials(filesystem.unstrip_protocol(path)).partition("://")
    return f"{scheme}://{posixpath.normpath(rest).strip('/')}"


def _identity(uri: str) -> object:
    """What identifies a file, even through a hard link or on a disk that ignores case."""
    path = _canonical(uri)
    if "://" in path:
        return path
    status = os.stat(path)  # noqa: PTH116
    return (status.st_dev, status.st_ino) if status.st_ino else path


def _lies_in(inner: str, outer: str) -> bool:
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def _are_nested(first: str, second: str) -> bool:
    return _lies_in(first, second) or _lies_in(second, first)
