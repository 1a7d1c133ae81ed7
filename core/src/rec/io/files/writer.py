"""What the writers of all file formats share: write beside the target, then move into place."""

import os
import posixpath
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, Protocol

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from rec.errors import RecError
from rec.io.file_systems import format_suffix, locate, reporting
from rec.io.writer import BaseWriter, WriterConfig
from rec.runtime.files import move_into_place, remove
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World

_MANIFEST = "_REC_PARTS"
"""Lists the parts in a folder that we wrote, so that a later run knows what it may delete."""


class FormatWriter(Protocol):
    """Turns rows into a format's bytes, as pyarrow's writers do."""

    def write(self, rows: pa.RecordBatch, /) -> None: ...

    def close(self) -> None: ...


class FileWriter(BaseWriter):
    """The base class of writers for a file format. A subclass implements `encoder`.

    One rank writes a single file. Several ranks write a folder with a part for each.
    """

    def __init__(self, config: WriterConfig, schema: pa.Schema, world: World) -> None:
        super().__init__(config, schema, world)
        self._filesystem, target = locate(config.uri)
        is_local = isinstance(self._filesystem, LocalFileSystem)
        self._suffix = format_suffix(posixpath.basename(target.rstrip("/"))) or f".{config.type}"
        self._target: str = os.path.realpath(target) if is_local else target.rstrip("/")
        self._staging: str | None = None
        self._stream: BinaryIO | None = None
        self._encoder: FormatWriter | None = None

    @abstractmethod
    def encoder(self, stream: BinaryIO) -> FormatWriter:
        """Start a file of `self.schema`. Closing the encoder must leave a valid one, even with no rows."""

    def begin(self) -> str:
        with reporting("cannot be written", self.config.uri):
            self._check_replaceable()
            self._staging = self._hidden_sibling("partial")
            self._filesystem.makedirs(self._staging, exist_ok=True)
        return self._staging

    def open(self, shared: str) -> None:
        self._staging = shared
        self._part = f"part-{self.world.rank:05d}{self._suffix}"
        with reporting("cannot be written", self.config.uri):
            self._stream = stream = self._filesystem.open(f"{shared}/{self._part}", "wb")
            self._encoder = self.encoder(stream)

    def write(self, rows: pa.RecordBatch) -> None:
        assert self._encoder is not None
        with reporting("cannot be written", self.config.uri):
            self._encoder.write(rows)

    def finish(self) -> str:
        assert self._encoder is not None
        assert self._stream is not None
        with reporting("cannot be written", self.config.uri):
            self._encoder.close()
            self._stream.close()
        return self._part

    def commit(self, parts: Sequence[Any]) -> None:
        assert self._staging is not None
        with reporting("cannot be written", self.config.uri):
            self._check_replaceable()
            if self.world.size == 1:
                self._replace_with(f"{self._staging}/{parts[0]}")
            else:
                self._filesystem.pipe_file(f"{self._staging}/{_MANIFEST}", "\n".join(parts).encode())
                self._replace_with(self._staging)
            remove(self._staging, self._filesystem)

    def abort(self) -> None:
        for resource in (self._encoder, self._stream):
            if resource is not None:
                with suppress(Exception):
                    resource.close()
        if self._staging is not None:
            remove(self._staging, self._filesystem)

    def _check_replaceable(self) -> None:
        filesystem, target = self._filesystem, self._target
        filesystem.invalidate_cache()
        where, remedy = (
            without_credentials(self.config.uri),
            "Choose another output, or move it away yourself.",
        )
        if filesystem.isdir(target):
            names = {posixpath.basename(path) for path in filesystem.ls(target, detail=False)}
            manifest = f"{target}/{_MANIFEST}"
            ours = filesystem.cat_file(manifest).decode().splitlines() if _MANIFEST in names else []
            if foreign := sorted(names - {*ours, _MANIFEST}):
                what = f"this folder holds {foreign[0]!r}, which is not part of an earlier output"
                raise RecError(what, where=where, remedy=remedy)
        elif filesystem.exists(target) and not filesystem.isfile(target):
            raise RecError("not a regular file", where=where, remedy="Name a file to write.")

    def _replace_with(self, ready: str) -> None:
        earlier = self._hidden_sibling("earlier")
        move_into_place(ready, self._target, aside=earlier, fs=self._filesystem)
        remove(earlier, self._filesystem)

    def _hidden_sibling(self, purpose: str) -> str:
        return posixpath.join(posixpath.dirname(self._target), f".rec-{uuid.uuid4().hex[:12]}.{purpose}")
