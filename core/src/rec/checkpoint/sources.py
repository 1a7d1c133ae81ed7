"""The files behind each of a job's sources, and how they differ from those that a run has used."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rec.config.base import Config
from rec.errors import RecError
from rec.io.reader import ReaderConfig
from rec.job.compare import measuring_options, portable_uris
from rec.job.schema import Job
from rec.runtime.stopping import on_leader
from rec.runtime.world import World

TRAIN, EVAL, TEST = "data.train", "data.eval", "data.test"


@dataclass(frozen=True)
class SourceFiles:
    """One source at one time. Paths are as seen from `model_dir`."""

    uri: list[str]
    fingerprints: dict[str, str]
    """Of each file's bytes. It is empty where the reader cannot tell."""

    def has_content_of(self, other: "SourceFiles") -> bool:
        return Counter(self.fingerprints.values()) == Counter(other.fingerprints.values())

    def changes_since(self, earlier: "SourceFiles") -> Iterator[tuple[str, str]]:
        """Each file that differs, and how. A file that only moved does not."""
        then, now = earlier.fingerprints, self.fingerprints
        surplus = Counter(now.values())
        surplus.subtract(then.values())
        for name, fingerprint in now.items():
            if surplus[fingerprint] > 0 and then.get(name) != fingerprint:
                yield name, "has changed" if name in then else "was added"
            elif name in then and then[name] != fingerprint and surplus[then[name]] < 0:
                yield name, "has changed"
        for name, fingerprint in then.items():
            if surplus[fingerprint] < 0 and name not in now:
                yield name, "has gone"


class Sources:
    """A job's sources, by their keys. Every rank calls the same methods, and rank 0 looks at the files."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self._configs = sources_of(job)

    @property
    def training_keys(self) -> list[str]:
        """Those that shape the weights: the training rows, and any that plugins' blocks name."""
        return [key for key in self._configs if key not in (EVAL, TEST)]

    def files(self, *keys: str) -> dict[str, SourceFiles]:
        """What each of these sources holds now. Keys that the job leaves unset are left out."""
        configs = {key: self._configs[key] for key in keys if key in self._configs}
        return on_leader(self._world, lambda: {key: self._files_of(each) for key, each in configs.items()})

    def moved(self, earlier: Mapping[str, SourceFiles]) -> list[str]:
        """The keys of the sources that have another URI and the same content."""
        moved = []
        for key, then in earlier.items():
            if then.fingerprints and key in self._configs and self.uri_of(key) != then.uri:
                with suppress(RecError):  # A source that cannot be read is not the same.
                    moved += [key] if self.files(key)[key].has_content_of(then) else []
        return moved

    def changes(self, earlier: Mapping[str, SourceFiles], keys: Collection[str]) -> list[str]:
        """A line for each file of these sources that is not as it was."""
        known = [key for key in keys if key in earlier and earlier[key].fingerprints]
        lines: dict[str, str] = {}
        for key, now in self.files(*known).items():
            for name, change in now.changes_since(earlier[key]):
                lines.setdefault(name, f"{key}: {self._shown(name)} {change}")
        return list(lines.values())

    def uri_of(self, key: str) -> list[str]:
        return portable_uris(self._configs[key].uri, self._job.model_dir)

    def evaluation_basis(self, files: Mapping[str, SourceFiles]) -> str | None:
        """A digest of all that decides an evaluation but the weights, or None if a reader cannot tell."""
        keys = [EVAL, *self._job.task_class(self._job).measuring_sources]
        contents = [sorted(files[key].fingerprints.values()) for key in keys]
        if not all(contents):
            return None
        basis = json.dumps([contents, measuring_options(self._job)], sort_keys=True)
        return hashlib.blake2b(basis.encode(), digest_size=8).hexdigest()

    def _files_of(self, source: ReaderConfig) -> SourceFiles:
        folder = self._job.model_dir
        contents = {} if source.is_endless else source.component(source).contents()
        names = portable_uris(list(contents), folder)
        return SourceFiles(
            portable_uris(source.uri, folder), dict(zip(names, contents.values(), strict=True))
        )

    def _shown(self, name: str) -> str:
        return name if "://" in name else os.path.normpath(Path(self._job.model_dir, name))


def sources_of(job: Job) -> dict[str, ReaderConfig]:
    """Every source of a job, by its dotted key."""
    return dict(_sources_in(job, ""))


def _sources_in(options: Any, key: str) -> Iterator[tuple[str, ReaderConfig]]:
    if isinstance(options, ReaderConfig):
        yield key, options
    elif isinstance(options, Config | dict | list):
        for name, inner in enumerate(options) if isinstance(options, list) else dict(options).items():
            yield from _sources_in(inner, f"{key}.{name}" if key else str(name))
