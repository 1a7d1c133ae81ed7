"""A job's features, together with what they have learned from its training rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rec.features.base import BaseFeature
from rec.features.engine.wiring import number_columns
from rec.features.fitting.fit import Fitted, dump_fitted, load_fitted
from rec.features.graph import build_features
from rec.features.spec import FeatureSpec
from rec.io.reader import ReaderConfig
from rec.job.feature_rows import FeatureRows
from rec.job.fitting import FITTED, fit_features
from rec.loading.long_histories import HistoryShortener
from rec.parsing.parser import DataParser
from rec.runtime.world import World

if TYPE_CHECKING:
    from rec.job.schema import FeatureJob

_ROWS_AT_A_TIME = 65536


def parser_options(job: "FeatureJob", fitted: Fitted | None) -> dict[str, Any]:
    """The arguments of a `DataParser` that are the same for every use of the job's features."""
    keys = ("conventions", "fg_mode", "fg_engine", "fg_threads", "fg_encoded_multival_sep")
    return {key: getattr(job.data, key) for key in keys} | {"fitted": fitted}


def feature_parser(job: "FeatureJob", fitted: Fitted | None = None, **options: Any) -> DataParser:
    return DataParser(job.features, **parser_options(job, fitted), **options)


class PreparedFeatures:
    """Fits a job's vocabularies and statistics once, and makes parsers that use them."""

    def __init__(self, job: Any) -> None:
        self.job = job
        self.fitted: Fitted | None = None
        """What the features have learned. It is None until `prepare` or `restore` finds something."""

    def prepare(
        self,
        world: World = World(),  # noqa: B008
        *,
        save: bool = False,
        anew: bool = False,
        previous: Fitted | None = None,
        limit: int | None = None,
        scale: bool = True,
    ) -> None:
        """Fit the features unless that is done. What `model_dir` holds is used, unless `anew` is set.

        `save` keeps the result in `model_dir`, `previous` is extended, `limit` bounds the rows that are
        read, and `scale` lets large numbers be scaled for a model. Every rank calls this.
        """
        if self.fitted is None:
            fitted = fit_features(
                self, world, save=save, anew=anew, previous=previous, limit=limit, scale=scale
            )
            if fitted is not None:
                self._use_fitted(fitted)

    def prepared_files(self) -> dict[str, bytes]:
        """What has been prepared, by file name. Each checkpoint and export holds these files."""
        return {FITTED: dump_fitted(self.fitted)} if self.fitted else {}

    def restore(self, read: Callable[[str], bytes | None]) -> None:
        """Load the files that `prepared_files` returned. `read` gives a saved file's content, or None."""
        if self.fitted is None and (content := read(FITTED)):
            self._use_fitted(load_fitted(content))

    def create_parser(self, **options: Any) -> DataParser:
        """A new parser of the features. The `options` are those of `DataParser` that depend on its use."""
        return feature_parser(self.job, self.fitted, **options)

    def first_rows(
        self, source: ReaderConfig, columns: Sequence[str], limit: int | None, as_text: Collection[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        """At most `limit` rows of a source, read as the features need them, except the columns `as_text`."""
        data, source = self.job.data, source.up_to_now()
        features = build_features(self.job.features, None, data.conventions)
        reader = source.component(
            source,
            columns=list(dict.fromkeys(columns)),
            text_columns=columns,
            number_columns=dict.fromkeys(number_columns(features, data.fg_mode) - {*as_text}, pa.float64()),
        )
        reader.shorten = HistoryShortener(features, data.fg_mode)
        with closing(reader.to_batches(min(limit or _ROWS_AT_A_TIME, _ROWS_AT_A_TIME))) as batches:
            for rows in batches:
                yield rows.slice(0, limit)
                if limit is not None and (limit := limit - len(rows)) <= 0:
                    return

    def training_rows(self, columns: Sequence[str], limit: int | None) -> Iterator[pa.RecordBatch]:
        """The rows that the features are fitted on."""
        return self.first_rows(self.job.data.train, columns, limit)

    def shared_scales(self, specs: Sequence[FeatureSpec]) -> dict[str, str]:
        """For each feature that must be scaled as another is, the name of that other."""
        return {}

    def unscaled_features(self) -> Collection[str]:
        """The dense features that get no default scaling."""
        return ()

    def feature_rows(self, limit: int) -> dict[str, FeatureRows]:
        """The first rows of each source with the features that read them, for statistics."""
        features = self.create_parser().features
        return self.rows_by_source(features, features, limit)

    def rows_by_source(
        self, trained: Sequence[BaseFeature], evaluated: Sequence[BaseFeature], limit: int
    ) -> dict[str, FeatureRows]:
        """`feature_rows`, given the features that read training rows and those that read evaluation rows."""
        found = {"data.train": FeatureRows(trained, partial(self.training_rows, limit=limit), training=True)}
        if source := self.job.data.eval:
            found["data.eval"] = FeatureRows(evaluated, partial(self.first_rows, source, limit=limit))
        return found

    def _use_fitted(self, fitted: Fitted) -> None:
        self.fitted = fitted
