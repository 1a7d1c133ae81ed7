"""Paths and URIs, as a job must write them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rec import without_credentials
from rec_tzrec.convert.block import Block
from rec_tzrec.convert.notes import Kind

_BEFORE_URI = re.compile(r",(?=\s*[\w+]+://)")
_PROJECT = re.compile(r"(?<=odps://)\$?\{(\w+)\}")


@dataclass(frozen=True)
class Locations:
    """TorchEasyRec starts a relative path at the working directory, and rec at the job's `folder`."""

    folder: Path

    def one(self, block: Block, key: str, within: str = "") -> str | None:
        """The location that a key names, perhaps `within` a folder."""
        if not (text := block.find(key, str)):
            return None
        is_inside = within and "://" not in text and not text.startswith("/")
        return self._rebased(_cleaned(f"{within.rstrip('/')}/{text}" if is_inside else text, block, key))

    def several(self, block: Block, key: str) -> list[str]:
        """Commas separate locations, but within a Kafka URI they separate brokers."""
        # A password may hold a comma too, so it goes before the other commas are looked at.
        uris = [_cleaned(uri.strip(), block, key) for uri in _BEFORE_URI.split(block.get(key, ""))]
        parts = [part for uri in uris for part in ([uri] if uri.startswith("kafka://") else uri.split(","))]
        return [self._rebased(part.strip()) for part in parts if part.strip()]

    def _rebased(self, location: str) -> str:
        is_relative = "://" not in location and not location.startswith(("/", "~"))
        return os.path.relpath(location, self.folder.resolve()) if is_relative else location


def _cleaned(text: str, block: Block, key: str) -> str:
    if (public := without_credentials(text)) != text:
        advice = "its credentials are left out; where the driver does not find them, add them as ${VARIABLE}"
        block.note(Kind.CHECK, key, advice)
    if placeholder := _PROJECT.search(public):
        block.note(Kind.CHECK, key, f"replace {placeholder[1]} with your MaxCompute project")
    return _PROJECT.sub(r"\1", public)
