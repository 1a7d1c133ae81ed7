"""What features have learned from the training data: how it is applied, saved and read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from rec.columns.text import Text
from rec.columns.values import Conventions, as_text
from rec.errors import RecError
from rec.features.base import BaseFeature
from rec.features.bucketizers import (
    DEFAULT_ROW,
    FIRST_WORD_ROW,
    UNKNOWN_ROW,
    Boundaries,
    Vocabulary,
    WordIds,
)
from rec.features.normalizers import DEFAULT_METHOD, Scaling

_VERSION_KEY, _VERSION = b"rec.fitted", b"1"
_SCHEMA = pa.schema(
    {
        "feature": pa.string(),
        "words": pa.large_list(pa.large_binary()),
        "shares_words_with": pa.string(),
        "boundaries": pa.list_(pa.float64()),
        "scaling": pa.struct({"method": pa.string(), "origin": pa.float64(), "unit": pa.float64()}),
    },
    {_VERSION_KEY: _VERSION},
)


@dataclass(frozen=True)
class Learned:
    """One feature's state. What it does not fit is None."""

    words: pa.Array | None = None
    """Large binary. Word i has row `FIRST_WORD_ROW + i`."""
    boundaries: tuple[float, ...] | None = None
    scaling: Scaling | None = None

    @property
    def is_default_scaling(self) -> bool:
        """Whether it records the default scaling of a dense feature, or that it needed none."""
        return self.parts in ([], [DEFAULT_METHOD])

    @property
    def parts(self) -> list[str]:
        held = {"vocab": self.words, "quantiles": self.boundaries}
        names = [name for name, part in held.items() if part is not None]
        return [*names, self.scaling.method] if self.scaling else names


Fitted = dict[str, Learned]
"""By the feature's name."""


def needs_fitting(features: Iterable[BaseFeature]) -> list[str]:
    """The names of the features that have yet to learn something."""
    return [feature.config.name for feature in features if feature.unfitted_parts]


def check_suits(feature: BaseFeature, state: Learned) -> None:
    """Refuse a state that was fitted under other options."""
    had, wanted = " and ".join(state.parts), " and ".join(feature.unfitted_parts) or "nothing"
    if had == wanted and feature.bucketizer and len(state.boundaries or ()) >= feature.bucketizer.rows:
        had, wanted = "more quantiles", str(feature.bucketizer.rows)
    if had != wanted:
        raise RecError(
            f"it was fitted with {had}, but now fits {wanted}",
            remedy="Restore its options, or rename it to fit it afresh.",
        )


def apply_fitted(feature: BaseFeature, state: Learned) -> None:
    """Give an unfitted feature its bucketizer and normalizer."""
    if state.is_default_scaling:
        feature.default_scaling = state.scaling if feature.is_scalable else None
        return
    check_suits(feature, state)
    if state.words is not None:
        feature.bucketizer = _vocabulary(
            state.words, as_text(feature.default_cell()).to_arrow(), feature.conventions
        )
    if state.boundaries is not None:
        assert feature.bucketizer
        feature.bucketizer = Boundaries(state.boundaries, rows=feature.bucketizer.rows)
    if state.scaling:
        feature.normalizer = state.scaling
    vars(feature).pop("spec", None)  # A cached spec has the placeholder's number of rows.


def _vocabulary(words: pa.Array, defaults: pa.Array, conventions: Conventions) -> Vocabulary:
    rows = FIRST_WORD_ROW + len(words)
    ids = np.concatenate([np.full(len(defaults), DEFAULT_ROW), np.arange(FIRST_WORD_ROW, rows)])
    entries = WordIds(Text.from_arrow(pa.concat_arrays([defaults, words])), ids)
    return Vocabulary(entries, unknown=UNKNOWN_ROW, rows=rows, conventions=conventions)


def words_of(feature: BaseFeature) -> pa.Array:
    """The value that each row of a vocabulary's table stands for, so `.take(ids)` undoes it.

    A row with no word, such as the unknown's, is null, and one with several has the first. The type is text,
    or binary if some word is not UTF-8.
    """
    vocabulary = feature.bucketizer
    if not isinstance(vocabulary, Vocabulary):
        raise RecError(
            "its ids cannot be mapped back to values",
            where=f"feature {feature.config.name!r}",
            remedy="Only those of a listed or fitted vocabulary can.",
        )
    rows, firsts = np.unique(vocabulary.entries.ids, return_index=True)
    indices = np.full(vocabulary.rows, -1)
    indices[rows] = firsts
    words = vocabulary.entries.words.to_arrow().take(pa.array(indices, mask=indices < 0))
    try:
        return words.cast(pa.large_string())
    except pa.ArrowInvalid:
        return words


def dump_fitted(fitted: Fitted) -> bytes:
    """An Arrow IPC file with a row for each feature. Equal states give equal bytes."""
    sink = pa.BufferOutputStream()
    written: dict[str, pa.Array] = {}
    with pa.ipc.new_file(sink, _SCHEMA) as file:
        for name, state in sorted(fitted.items()):
            owner = next((other for other, words in written.items() if words == state.words), None)
            row = {
                "feature": name,
                "shares_words_with": owner,
                "boundaries": state.boundaries,
                "scaling": state.scaling and asdict(state.scaling),
            }
            batch = pa.RecordBatch.from_pylist([row], _SCHEMA)
            if state.words is not None and owner is None:
                written[name] = Text.from_arrow(state.words).to_arrow()  # Without the slack of a slice.
                words = pa.LargeListArray.from_arrays([0, len(state.words)], written[name])
                batch = batch.set_column(1, _SCHEMA.field("words"), words)
            file.write_batch(batch)
    return bytes(sink.getvalue())


def load_fitted(content: bytes) -> Fitted:
    """The reverse of `dump_fitted`."""
    try:
        table = pa.ipc.open_file(content).read_all()
        if (version := (table.schema.metadata or {})[_VERSION_KEY]) != _VERSION:
            what = f"the fitted state has format {version.decode()}, and this rec reads {_VERSION.decode()}"
            raise RecError(what, remedy="Upgrade rec.")
        table.validate(full=True)  # Kernels will trust its offsets.
        fitted: Fitted = {}
        for row, words in zip(table.drop_columns("words").to_pylist(), table["words"], strict=True):
            owner, boundaries, scaling = row["shares_words_with"], row["boundaries"], row["scaling"]
            fitted[row["feature"]] = Learned(
                fitted[owner].words if owner else words.values,
                None if boundaries is None else tuple(boundaries),
                scaling and Scaling(**scaling),
            )
    except (pa.ArrowException, OSError, KeyError, ValueError):
        raise RecError("the fitted state is damaged", remedy="Restore it from a copy.") from None
    return fitted
