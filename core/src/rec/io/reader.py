"""The contract for a source of rows, and the columns that a job may declare for one."""

import builtins
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Final, Literal, Protocol, Self

import pyarrow as pa
from pydantic import PrivateAttr, field_validator, model_validator

from rec.config.base import ComponentConfig, Config, Location
from rec.errors import RecError, suggest
from rec.io.holdout import Part
from rec.io.split import Chunk as Chunk
from rec.io.split import Cursor as Cursor
from rec.io.split import Plan, check_unchanged
from rec.io.split import Split as Split
from rec.io.stream.endless import BATCH_WAIT_SECONDS, EndlessStream, endless_reads
from rec.io.stream.ordered import OrderedStream
from rec.io.stream.pieces import RawBatch, Read
from rec.io.stream.position import Position
from rec.io.stream.prefetch import Threads
from rec.io.stream.sharing import Shuffle, parts_to_shuffle, parts_wanted
from rec.io.stream.shuffled import ShuffledStream
from rec.runtime.secrets import without_credentials
from rec.runtime.world import World

_ALIASES = {"int": "int32", "bigint": "int64", "text": "string", "str": "string"}


def parse_type(name: str) -> pa.DataType:
    """The Arrow type for `int64`, `list<int64>`, `map<string,float>`, `ARRAY_INT64`, `MAP_STRING_FLOAT`..."""
    text = name.lower().replace(" ", "")
    if nested := re.fullmatch(r"(?:list|array)(?:<(.+)>|_(.+))", text):
        return pa.list_(parse_type(nested[1] or nested[2]))
    if nested := re.fullmatch(r"map<(\w+),(.+)>", text) or re.fullmatch(r"map_([a-z\d]+)_(.+)", text):
        return pa.map_(parse_type(nested[1]), parse_type(nested[2]))
    try:
        return pa.type_for_alias(_ALIASES.get(text, text))
    except ValueError:
        raise ValueError(
            f"{name!r} is not a column type. Use one such as int32, int64, float32, float64, bool, string, "
            "list<int64> or map<string,float>."
        ) from None


class InputField(Config):
    """One column of a source."""

    name: str
    """The column's name."""
    type: str | None = None
    """The column's type, such as `int64`, `string`, `list<int64>` or `map<string,float>`. By default, it is
    inferred."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("type")
    @classmethod
    def _check_type(cls, name: str | None) -> str | None:
        if name is not None:
            parse_type(name)
        return name

    @property
    def arrow_type(self) -> pa.DataType | None:
        return None if self.type is None else parse_type(self.type)


ALL_COLUMNS: Final = "ALL_COLUMNS"
"""Pass this in place of a list of column names to select every column."""
_SHUFFLED_SPLIT_ROWS = 1 << 17
_MOST_SHUFFLED_SPLITS = 2048
"""The splits are limited, because every checkpoint lists them all."""


class ReaderConfig(ComponentConfig):
    """The options that every source has."""

    uri: list[Location]
    """The path or URI to read, or a list of them."""
    input_fields: list[InputField] | None = None
    """The source's columns in order, each a name or `{name, type}`. By default, they are inferred."""

    format_options: ClassVar[tuple[str, ...]] = ("input_fields",)
    """The options that describe the rows' format. An export keeps them, to read other such rows."""

    _dataset: builtins.type[Any] | None = PrivateAttr(default=None)
    _part: Part | None = PrivateAttr(default=None)
    _snapshot: Any = PrivateAttr(default=None)

    @field_validator("input_fields")
    @classmethod
    def _check_fields(cls, fields: list[InputField] | None) -> list[InputField] | None:
        names = Counter(field.name for field in fields or ())
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the column {repeated[0]!r} is declared twice")
        return fields or None

    @property
    def dataset(self) -> builtins.type[Any] | None:
        """The dataset class, if `type` named one."""
        return self._dataset

    @property
    def snapshot(self) -> Any:
        """What `choose_snapshot` gave, if the source is pinned. It must then be read as it was."""
        return self._snapshot

    @property
    def is_endless(self) -> bool:
        """Whether the source never ends. Only `data.train` is read without an end."""
        return False

    @property
    def is_ordered(self) -> bool:
        """Whether it asks to be read in order, so that shuffling it is a mistake."""
        return self.is_endless

    def up_to_now(self) -> Self:
        """The same source, limited to the rows that exist when it is planned.

        An endless source overrides this.
        """
        return self

    def already_read(self) -> Self:
        """The rows that a run has learned from, as a source. One that goes on past them overrides this."""
        return self.up_to_now()


def refuse_shuffling(source: ReaderConfig, where: str = "") -> None:
    if source.is_ordered:
        what = f"an {'endless' if source.is_endless else 'ordered'} source cannot be shuffled"
        raise RecError(what, where=where, remedy="Switch one of the two off.")


def with_part(source: ReaderConfig, part: Part | None) -> ReaderConfig:
    """A copy of a source that gives only a part of its rows, or with None all."""
    copy = source.model_copy()
    copy._part = part
    return copy


def columns_among(source: ReaderConfig, names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Those of `names` that a source has. The columns that are `known` help a reader to find a header."""
    if not names:
        return []
    present = source.component(source, columns=known, text_columns=[*known, *names]).schema.names
    return [name for name in names if name in present]


def pinned(source: ReaderConfig, world: World) -> ReaderConfig:
    """A source in which every rank sees the same snapshot, if it has snapshots. Every rank calls this."""
    if source.snapshot is not None or not source.component.has_snapshots:
        return source
    copy = source.model_copy()
    copy._snapshot = world.from_leader(lambda: source.component.choose_snapshot(source, None))
    return copy


class Shortener(Protocol):
    """Drops the parts of histories that no feature keeps."""

    @property
    def columns(self) -> Collection[str]: ...

    def __call__(self, rows: pa.RecordBatch) -> pa.RecordBatch: ...


class BaseReader(ABC):
    """The base class of readers. A subclass implements `read_schema`, `plan_splits` and `read_split`.

    Several splits are read at once, in threads or forked processes, so `read_split` must open its own
    clients. Any method may block while a service is down. A run that is asked to stop interrupts the call or
    abandons it.

    Examples:
        >>> import pyarrow as pa
        >>> import rec
        >>> from rec.testing import check_reader
        >>> class Digits(rec.BaseReader):
        ...     def read_schema(self):
        ...         return pa.schema({"digit": pa.int64()})
        ...
        ...     def plan_splits(self, parts):
        ...         return [rec.Split("digits", extent={}, size=10)]
        ...
        ...     def read_split(self, split, cursor):
        ...         for digit in range(cursor or 0, 10):
        ...             yield rec.Chunk(pa.record_batch({"digit": [digit]}), cursor=digit + 1)
        >>> check_reader({"type": Digits, "uri": "digits://"}, pa.table({"digit": range(10)}))
    """

    Config: ClassVar[type[ReaderConfig]] = ReaderConfig
    keeps_plan: bool = False
    """Whether a run saves its first plan and reuses it, because a later plan would start at other rows."""
    has_snapshots: ClassVar[bool] = False
    """Whether the source can be read as it once was. A run then pins it, with `choose_snapshot`."""
    splits_keep_rows: ClassVar[bool] = False
    """Whether a split keeps its rows when the source changes, so that an epoch can still resume."""
    plan_seconds: ClassVar[float] = math.inf
    """The age in seconds after which a plan is made again, before an epoch or an evaluation."""

    def __init__(
        self,
        config: ReaderConfig,
        *,
        columns: Sequence[str] | Literal["ALL_COLUMNS"] = ALL_COLUMNS,
        text_columns: Collection[str] = (),
        number_columns: Mapping[str, pa.DataType] | None = None,
    ) -> None:
        """`text_columns` are those whose type a format without types must not guess, such as ids.

        Of those, `number_columns` are read only as one number a row, so such a format may apply its rules for
        numbers. Each has the type to give: float64, or string if its digits are also copied to an output.
        """
        self.config = config
        # Whatever else it reads, every reader of a part must see the deciding columns alike.
        deciding = config._part.holdout.by if config._part else []
        self._selected = columns if columns == ALL_COLUMNS else list(dict.fromkeys([*columns, *deciding]))
        self.text_columns = frozenset([*text_columns, *deciding])
        self.number_columns = {
            name: kind for name, kind in (number_columns or {}).items() if name not in deciding
        }
        self.shorten: Shortener | None = None
        """The core may set this, to drop from each chunk the parts of histories that no feature keeps."""
        self._position: Position | None = None
        self._resume_from: Position | None = None

    @property
    def columns(self) -> list[str]:
        """The columns to read."""
        return list(self.schema.names if self._selected == ALL_COLUMNS else self._selected)

    @abstractmethod
    def read_schema(self) -> pa.Schema:
        """All the columns of the source."""

    @abstractmethod
    def plan_splits(self, parts: int) -> list[Split]:
        """Cut the source, in row order, finely enough for `parts` readers to share it evenly."""

    @abstractmethod
    def read_split(self, split: Split, cursor: Cursor) -> Iterator[Chunk | None]:
        """Yield `self.columns` from `cursor` on in chunks of bounded size, or None while none is ready."""

    @classmethod
    def choose_snapshot(cls, config: Any, earlier: Any) -> Any:
        """Return a JSON value that identifies the source's present state.

        Later readers find it in `config.snapshot`. A resumed run passes its `earlier` choice. Return that,
        unless `config` now names another source.
        """
        raise NotImplementedError(f"{cls.__name__} sets has_snapshots, so it must write choose_snapshot")

    def on_checkpoint(self, cursors: Sequence[tuple[Split, Cursor]]) -> None:  # noqa: B027
        """A checkpoint now holds every row before these cursors, one for each split. Called on rank 0."""

    def later_splits(self, splits: Sequence[Split]) -> list[Split]:
        """The splits that an endless source has gained since `splits`. Rank 0 asks at each checkpoint."""
        return []

    def contents(self) -> dict[str, str]:
        """Each file or other origin of the source, with a fingerprint that notices a change anywhere in it.

        It is empty where a reader cannot tell. This may read the whole source, so only runs ask for it.
        """
        return {}

    def is_outdated(self) -> bool:
        """Whether the source has changed since this reader planned it, so that a new one is needed."""
        return False

    def check_plan(self, splits: Sequence[Split], parts: int) -> None:
        """Raise unless `splits`, planned by an earlier run, still mean the same rows.

        A reader whose plans cannot be repeated overrides this.
        """
        check_unchanged(splits, self.plan_splits(parts))

    @cached_property
    def schema(self) -> pa.Schema:
        """All the columns of the source, with the types that `input_fields` declares."""
        schema = self.read_schema()
        for field in self.config.input_fields or ():
            index = self._index(schema, field.name)
            if field.arrow_type is not None:
                schema = schema.set(index, pa.field(field.name, field.arrow_type))
        return schema

    @cached_property
    def selected_schema(self) -> pa.Schema:
        """The columns to read, as every batch will have them."""
        fields = (self.schema.field(self._index(self.schema, name)) for name in self.columns)
        return pa.schema([field.with_nullable(True) for field in fields])

    def _index(self, schema: pa.Schema, name: str) -> int:
        indices: list[int] = schema.get_all_field_indices(name)
        if len(indices) == 1:
            return indices[0]
        first, *others = self.config.uri
        where = without_credentials(first) + (f" and {len(others)} more" if others else "")
        if indices:
            raise RecError(f"{len(indices)} columns are named {name!r}", where=where, remedy="Rename one.")
        raise RecError(f"there is no column {name!r}", where=where, remedy=suggest(name, schema.names))

    def make_plan(self, parts: int) -> Plan:
        """Check the selected columns, and plan the splits."""
        if not self.selected_schema.names:
            raise RecError("no column is selected", remedy="Name at least one feature, label or kept column.")
        splits = tuple(self.plan_splits(parts))
        for split in splits:
            if split.endless != self.config.is_endless:
                what = f"the split has endless={split.endless}, which is not what its source says"
                raise RecError(what, where=split.origin, remedy="Report this to the reader's authors.")
        if part := self.config._part:
            rows = (round(each.rows * part.share) if each.rows and part.share else None for each in splits)
            splits = tuple(replace(split, rows=count) for split, count in zip(splits, rows, strict=True))
        return Plan(splits, parts)

    def make_shuffled_plan(self, ranks: int) -> Plan:
        """`make_plan`, with splits so small that any part of a large source is spread over many."""
        plan = self.make_plan(parts_to_shuffle(ranks))
        rows = sum(split.size if split.rows is None else split.rows for split in plan.splits)
        wanted = min(rows // _SHUFFLED_SPLIT_ROWS, _MOST_SHUFFLED_SPLITS)
        return self.make_plan(wanted) if wanted > 2 * max(len(plan.splits), plan.parts) else plan

    def read_chunks(self, split: Split, cursor: Cursor) -> Generator[Chunk | None, None, None]:
        """`read_split`, with every chunk a record batch of `selected_schema`."""
        for chunk in self.read_split(split, cursor):
            if chunk is None or not chunk.rows.num_rows:
                yield chunk and Chunk(pa.RecordBatch.from_pylist([], self.selected_schema), chunk.cursor)
            else:
                rows = conformed(chunk.rows, self.selected_schema, split.origin)
                try:
                    rows = self.config._part.of(rows) if self.config._part else rows
                except RecError as error:
                    raise error.within(split.origin) from None
                yield Chunk(self.shorten(rows) if self.shorten else rows, chunk.cursor)

    def to_batches(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        shuffle_buffer_size: int = 32,
        drop_remainder: bool = False,
        seed: int = 0,
        epoch: int = 0,
        world: World = World(),  # noqa: B008
    ) -> Generator[pa.RecordBatch, None, None]:
        """One pass over this rank's share, unparsed: from the start, or from a state just loaded."""
        if shuffle:
            refuse_shuffling(self.config)
        make_plan = partial(plan_pass, self, world, shuffle=shuffle)
        position, self._resume_from = self._resume_from, None
        if position is None:
            # Without a process group, as among a torch DataLoader's workers, each reader plans for itself.
            position = Position(world.from_leader(make_plan) if world.group else make_plan())
        self._position = position
        with closing(Threads()) as threads:
            for batch in open_stream(
                self,
                position,
                world=world,
                reads=[self.read_chunks] * (endless_reads(position, world) if self.config.is_endless else 1),
                threads=threads,
                batch_size=batch_size,
                shuffle=Shuffle(shuffle_buffer_size * batch_size, seed, epoch) if shuffle else None,
                drop_remainder=drop_remainder,
            ):
                position.advance(batch.advance)
                yield batch.rows

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that `to_batches` gave, as plain values."""
        return self._position.to_json() if self._position else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `to_batches` go on from `state`."""
        position = Position.from_json(state) if state else None
        if position:
            self.check_plan(position.plan.splits, position.plan.parts)
        self._position = self._resume_from = position

    @property
    def will_resume(self) -> bool:
        """Whether a state has been loaded, and no pass has gone on from it yet."""
        return self._resume_from is not None


def plan_pass(reader: BaseReader, world: World, *, shuffle: bool, num_workers: int = 0) -> Plan:
    """The plan for one pass of all the ranks over a source."""
    if shuffle:
        return reader.make_shuffled_plan(world.size)
    return reader.make_plan(parts_wanted(world, num_workers=num_workers, endless=reader.config.is_endless))


def open_stream(
    reader: BaseReader,
    position: Position,
    *,
    world: World,
    reads: Sequence[Read],
    threads: Threads,
    batch_size: int,
    shuffle: Shuffle | None,
    drop_remainder: bool,
    wait_seconds: float = BATCH_WAIT_SECONDS,
) -> Iterator[RawBatch]:
    """This rank's batches from `position` on. Each of `reads` stands in for `reader.read_chunks`."""
    if reader.config.is_endless:
        endless = EndlessStream(position, world=world, reads=reads, threads=threads)
        return endless.batches(batch_size, math.inf if drop_remainder else wait_seconds)
    if not (shuffle or position.is_shuffled):
        ordered = OrderedStream(position, world=world, reads=reads, threads=threads)
        return ordered.batches(batch_size, drop_remainder=drop_remainder)
    # An epoch that was begun shuffled must also end so, whatever the job now says.
    shuffle = shuffle or Shuffle(window_rows=1 << 15, seed=0, epoch=0)
    shuffled = ShuffledStream(
        position, schema=reader.selected_schema, world=world, shuffle=shuffle, reads=reads, threads=threads
    )
    return shuffled.batches(batch_size, drop_remainder=drop_remainder)


def conformed(
    rows: pa.RecordBatch | pa.Table, schema: pa.Schema, origin: str, constants: Mapping[str, str | None] = {}
) -> pa.RecordBatch:
    """`rows` with the columns and types of `schema`. A column that they lack is filled from `constants`."""
    if isinstance(rows, pa.RecordBatch) and rows.schema.equals(schema):
        return rows
    if not schema.names:
        return rows.select([])
    present, columns = set(rows.schema.names), []
    for field in schema:
        where = f"{origin}, column {field.name!r}"
        if field.name in present:
            column = rows.column(field.name)
        elif field.name in constants:
            column = pa.repeat(pa.scalar(constants[field.name], pa.string()), rows.num_rows)
        else:
            raise RecError("the column is missing", where=where, remedy="Give every file the same columns.")
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        try:
            is_blank = column.null_count == len(column)
            columns.append(pa.nulls(len(column), field.type) if is_blank else column.cast(field.type))
        except pa.ArrowException as error:
            raise RecError(
                f"{column.type} cannot be read as {field.type}: {error}",
                where=where,
                remedy="Mend the data, or declare a type that holds its values in `input_fields`.",
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)
