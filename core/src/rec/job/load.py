"""From a job file or dict and its overrides to a `Job`, or to one error that lists every mistake."""

import codecs
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from rec.config.base import Component, Config, Location, validate
from rec.config.blocks import block_class, is_block
from rec.config.document import Node, Parser
from rec.config.mistakes import Mistake, Mistakes, Unchecked, mistakes_of
from rec.config.overrides import TakesUri, apply_override, set_value
from rec.config.values import node_of, with_classes_named
from rec.errors import RecError
from rec.io.frames import storing_frames_in, temporary_folder
from rec.io.overlap import refuse_replacing
from rec.io.reader import ReaderConfig
from rec.io.writer import WriterConfig
from rec.job.dump import as_saved
from rec.job.saved import relocating_overrides
from rec.job.schema import EncodeJob, FeatureJob, Folder, Job
from rec.plugins.classes import store_class
from rec.plugins.registry import BLOCKS, Plugins
from rec.runtime.installation import require_torch, require_training

JobT = TypeVar("JobT", bound=FeatureJob)
Overrides = Iterable[str] | Mapping[str, Any]

MAX_BYTES = 16 * 2**20

_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TORCH_GROUPS = (
    BLOCKS,
    "rec.tasks",
    "rec.models",
    "rec.encoders",
    "rec.losses",
    "rec.optimizers",
    "rec.schedulers",
    "rec.datasets",
    "rec.samplers",
)


def load_job(path: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Job | EncodeJob:
    """Read and validate a job, given as a YAML file or a dict.

    This runs the Python files that the job lists under `plugins:`. `overrides` is a list of `key=value`
    strings, or a dict of values by dotted key. In a dict, a source may be a frame and a component may be a
    class. Both are copied into `model_dir/inputs` as they are now. A job that has an `output` and no `model`
    is returned as an `EncodeJob`.

    Examples:
        >>> import pyarrow as pa
        >>> import rec
        >>> rows = pa.table({"user": range(100), "item": ["hat", "mug"] * 50, "clicked": [1, 0] * 50})
        >>> options = {
        ...     "model_dir": "runs/first",
        ...     "data": {"train": rows, "label_fields": ["clicked"], "batch_size": 10},
        ...     "features": [
        ...         {"name": "user", "type": "id", "hash_bucket_size": 10, "embedding_dim": 8},
        ...         {"name": "item", "type": "id", "vocab": {}, "embedding_dim": 8},
        ...     ],
        ...     "model": "deepfm",
        ... }
        >>> job = rec.load_job(options, ["train.num_epochs=3"])
        >>> job.train.num_epochs
        3
    """
    given = overrides.items() if isinstance(overrides, Mapping) else overrides
    changes: list[Any] = [given] if isinstance(given, str) else list(given)
    if isinstance(path, Mapping):
        files, (root, mistakes) = [], _overridden(node_of(path), changes, [])
    else:
        files, (root, mistakes) = [path], _parse(Path(path))
        root, mistakes = _overridden(root, [*relocating_overrides(Path(path)), *changes], mistakes)
    inputs = _inputs_folder(root)
    root = _with_classes_stored(root, inputs)
    mistakes += _unread(root)
    with storing_frames_in(inputs):
        if "output" not in root.value or "model" in root.value:
            return _load(Job, root, mistakes)
        job = _load(EncodeJob, root, mistakes)
    if job.output:
        refuse_replacing(job.output.uri, files)
    return job


def _inputs_folder(root: Node) -> Path | None:
    """Where the job keeps its frames and classes, unless it has no `model_dir` that could."""
    try:
        return Path(validate(Folder, root.child("model_dir"), Plugins()), "inputs")
    except RecError:
        return None


def _with_classes_stored(root: Node, folder: Path | None) -> Node:
    """The job with a name in place of each class, and their files among its plugins."""
    files: dict[str, Node] = {}

    def name_of(component: type[Any]) -> str:
        name, file = store_class(component, folder or temporary_folder())
        files.update({file: Node(file, "")} if file else {})
        return name

    root = with_classes_named(root, name_of)
    listed = root.value.get("plugins", Node([], ""))
    if not files or not isinstance(listed.value, list):  # Validating the job reports the latter.
        return root
    return replace(
        root, value=root.value | {"plugins": replace(listed, value=[*listed.value, *files.values()])}
    )


def load_for_encoding(
    path: str | os.PathLike[str], overrides: Iterable[str] = ()
) -> tuple[EncodeJob, list[str]]:
    """Read any job, less the keys of training, whose plugins then need not be installed.

    With it come the inputs that it no longer names: the job file, and the sources in plugins' blocks.
    """
    root, mistakes = _read(Path(path), [*relocating_overrides(Path(path)), *overrides])
    plugins = _own_plugins(root.plain(), [])
    blocks = [key for key in root.value if key not in EncodeJob.model_fields and is_block(key, plugins)]
    written = [uri for key in blocks for uri in _uris_in(root.value[key], (key,), partial(_takes_uri, root))]
    of_training = {*Job.model_fields, *blocks} - EncodeJob.model_fields.keys()
    root = replace(root, value={key: node for key, node in root.value.items() if key not in of_training})
    return _load(EncodeJob, root, mistakes), validate(list[Location], [path, *written], Plugins())


def load_as(
    kind: type[JobT],
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    plugins: Plugins | None = None,
) -> JobT:
    """Read a job that rec has saved, and expand no variable. Given `plugins`, its own files are not run."""
    return _load(kind, *_read(Path(path), overrides, is_typed=False), plugins)


def saved_options(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The same as plain values, unchecked, in the form that `job_options` gives."""
    root, mistakes = _read(path, overrides, is_typed=False)
    if mistakes:
        raise _report(root, mistakes)
    return as_saved(root.plain())


def _takes_uri(root: Node, path: tuple[str, ...]) -> bool:
    """Whether the key at `path` holds a source or a sink. Only a path into a plugin's block imports that."""
    if path[0] in Job.model_fields or path[0] in EncodeJob.model_fields:
        return _leads_to_endpoint(Job, path) or _leads_to_endpoint(EncodeJob, path)
    plugins = _own_plugins(root.plain(), [])

    def options_of(component: Component, rest: tuple[str, ...]) -> Any:
        chosen = root.plain()
        for key in path[: -len(rest)]:
            if isinstance(chosen, list):
                chosen = {str(index): item for index, item in enumerate(chosen)}
            chosen = chosen.get(key) if isinstance(chosen, dict) else None
        name = chosen.get("type") if isinstance(chosen, dict) else chosen
        return plugins.load(component.group, str(name)).Config

    try:
        return _leads_to_endpoint(block_class(path[0], plugins), path[1:], options_of)
    except RecError:
        return False  # Validating the job reports it.


def _leads_to_endpoint(
    annotation: Any,
    path: tuple[str, ...],
    options_of: Callable[[Component, tuple[str, ...]], Any] | None = None,
) -> bool:
    """`options_of` gives the `Config` of the component that the job names just before a path."""
    if isinstance(annotation, Component) and options_of and path:
        annotation = options_of(annotation, path)
    if origin := get_origin(annotation):
        is_collection = isinstance(origin, type) and issubclass(origin, Collection)
        if is_collection and not path:
            return False
        rest = path[1:] if is_collection else path
        return any(_leads_to_endpoint(inner, rest, options_of) for inner in get_args(annotation))
    if not (isinstance(annotation, type) and issubclass(annotation, Config)):
        return False
    if not path:
        return issubclass(annotation, ReaderConfig | WriterConfig)
    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    if (field := fields.get(path[0])) is None:
        return False
    return any(_leads_to_endpoint(each, path[1:], options_of) for each in (field.annotation, *field.metadata))


def _uris_in(node: Node, path: tuple[str, ...], takes_uri: TakesUri, is_uri: bool = False) -> Iterator[str]:
    """The locations in a block that is not validated."""
    is_uri = is_uri or path[-1] == "uri" or takes_uri(path)
    if isinstance(node.value, dict):
        for key, inner in node.value.items():
            yield from _uris_in(inner, (*path, key), takes_uri)
    elif isinstance(node.value, list):
        for position, inner in enumerate(node.value):
            yield from _uris_in(inner, (*path, str(position)), takes_uri, is_uri)
    elif is_uri and isinstance(node.value, str) and node.value:
        yield node.value


def _load(kind: type[JobT], root: Node, mistakes: list[Mistake], plugins: Plugins | None = None) -> JobT:
    data = root.plain()
    other_keys = data.keys() - kind.model_fields.keys()
    if not mistakes and other_keys and not all(is_block(key, plugins or Plugins()) for key in other_keys):
        # Importing torch takes seconds, too long to wait for news of a typo.
        early: list[Mistake] = []
        _validate(kind, data, _Partial(_TORCH_GROUPS, has_files=bool(data.get("plugins"))), early)
        if early and all(mistake.kind == "unknown" and len(mistake.path) == 1 for mistake in early):
            raise _report(root, early, "The options of the model, loss and optimizers are not checked yet.")
    if issubclass(kind, Job):
        require_training()
    else:  # An export's job, or one that only encodes, trains nothing.
        require_torch()
    job = _validate(kind, data, plugins or _own_plugins(data, mistakes), mistakes)
    if job is None or mistakes:
        raise _report(root, mistakes)
    return job


class _Partial(Plugins):
    """What is installed, with no verdict on `skipped` groups or on names that a job's files may hold."""

    def __init__(self, skipped: Sequence[str] = (), *, has_files: bool) -> None:
        super().__init__()
        self.skipped = skipped
        self.has_files = has_files

    def may_offer(self, group: str, name: str) -> bool:
        return self.has_files or super().may_offer(group, name)

    def load(self, group: str, name: str) -> type[Any]:
        installed = name in self.names(group)
        if (installed and group in self.skipped) or (not installed and self.has_files):
            raise Unchecked(f"{name!r} was not loaded")
        return super().load(group, name)


def _read(path: Path, overrides: Iterable[str], *, is_typed: bool = True) -> tuple[Node, list[Mistake]]:
    root, mistakes = _parse(path, is_typed=is_typed)
    root, mistakes = _overridden(root, overrides, mistakes)
    return root, [*mistakes, *_unread(root)]


def _parse(path: Path, *, is_typed: bool = True) -> tuple[Node, list[Mistake]]:
    parser = Parser(str(path), path.parent.resolve(), is_typed=is_typed)
    root = parser.parse(_text_of(path))
    if not isinstance(root.value, dict):
        what = "the job is empty" if root.value is None else "a job should be a mapping of keys to values"
        raise RecError(what, where=str(path), remedy="It needs model_dir, data, features and model.")
    # A key that is missing at the top belongs to no line.
    return replace(root, line=0), parser.repeats


def _overridden(
    root: Node, overrides: Iterable[str | tuple[str, Any]], mistakes: list[Mistake]
) -> tuple[Node, list[Mistake]]:
    for override in overrides:
        try:
            if isinstance(override, str):
                root = apply_override(root, override, partial(_takes_uri, root))
            else:
                root = set_value(root, *override, partial(_takes_uri, root))
        except RecError as error:
            mistakes += [replace(mistake, origin="override") for mistake in mistakes_of(error)]
    return root, mistakes


def _unread(root: Node) -> list[Mistake]:
    return [replace(mistake, kind="unread") for mistake in root.unread()]


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecError(f"cannot read the job: {error.strerror}", where=str(path)) from error
    if len(content) > MAX_BYTES:
        raise RecError(f"a job may not be larger than {MAX_BYTES >> 20} MiB", where=str(path))
    encoding = next((name for mark, name in _BY_MARK.items() if content.startswith(mark)), "utf-8-sig")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RecError(
            "this is not UTF-8 text", where=f"{path}:{line}", remedy="Save it as UTF-8."
        ) from error


def _own_plugins(data: dict[str, Any], mistakes: list[Mistake]) -> Plugins:
    try:
        files = validate(list[Location], data.get("plugins", []), Plugins())
    except RecError:
        return _Partial(has_files=True)  # Validating the job reports it.
    failures = []
    for position, file in enumerate(files):
        try:
            Plugins([file])
        except RecError as error:
            failures += mistakes_of(error, ("plugins", position))
    mistakes += failures
    return _Partial(has_files=True) if failures else Plugins(files)


def _validate(
    kind: type[JobT], data: dict[str, Any], plugins: Plugins, mistakes: list[Mistake]
) -> JobT | None:
    """The job, or None with more `mistakes`."""
    try:
        job: JobT = validate(kind, data, plugins)
    except Mistakes as error:
        mistakes += [mistake for mistake in error.mistakes if mistake.kind != "unchecked"]
        return None
    return job


def _report(root: Node, mistakes: list[Mistake], note: str = "") -> Mistakes:
    # A value that could not be read was validated as null, which is no second mistake.
    located = []
    for mistake in mistakes:
        node, path = root.follow(mistake.path)
        if not node.error or mistake.origin or mistake.kind in ("unread", "unknown"):
            located.append((node.line, replace(mistake, path=path, origin=mistake.origin or node.origin)))
    return Mistakes([mistake for _, mistake in sorted(located, key=lambda pair: pair[0])], note)
