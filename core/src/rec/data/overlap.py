"""Keeping an output away from its input."""

import glob
from pathlib import Path

from rec.data.reader import ReaderConfig
from rec.data.writer import WriterConfig
from rec.errors import RecError
from rec.plugins.secrets import without_credentials


def require_apart(source: ReaderConfig, sink: WriterConfig) -> None:
    if _overlaps(sink.uri, source.uri):
        raise RecError(
            "this output would replace the input, or become part of it",
            where=without_credentials(sink.uri),
            remedy="Write somewhere else.",
        )


def _overlaps(sink: str, sources: list[str]) -> bool:
    if "://" in sink:
        places = [uri.partition("?")[0].rstrip("/") + "/" for uri in (sink, *sources)]
        return any(place.startswith(places[0]) or places[0].startswith(place) for place in places[1:])
    target = Path(sink).resolve()
    for source in (uri for uri in sources if "://" not in uri):
        for path in {source, *glob.glob(source, recursive=True)}:  # noqa: PTH207
            place = Path(path).resolve()
            if target.is_relative_to(place) or place.is_relative_to(target):
                return True
    return False
