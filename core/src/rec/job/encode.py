"""Writing a source's rows with their features already generated."""

from contextlib import closing

import pyarrow as pa

from rec.config.base import locations_in
from rec.errors import RecError
from rec.io.overlap import refuse_replacing, require_apart
from rec.io.reader import ALL_COLUMNS, ReaderConfig, with_part
from rec.io.writer import WriterConfig, open_writer
from rec.job.encoded import mark_of, require_encoded_alike, save_mark_beside, with_mark
from rec.job.prepared import PreparedFeatures
from rec.job.schema import EncodeJob
from rec.loading.loader import Loader
from rec.parsing.parser import DataParser
from rec.parsing.recode import Recoder
from rec.runtime.ranks import joined_world


def encode(job: EncodeJob, source: ReaderConfig, sink: WriterConfig) -> int:
    """Write kept columns, labels and weights, then a column for each feature. Give the number of rows."""
    require_apart(source, sink)
    refuse_replacing(sink.uri, locations_in(job, without=["model_dir", "output"]))
    source = with_part(source, None)  # Held-out rows are encoded too, though nothing is fitted on them.
    with joined_world() as world:
        prepared = PreparedFeatures(job)
        prepared.prepare(world, save=True)
        parser, mark = prepared.create_parser(training=True), mark_of(job, prepared.fitted, job.encode.to)
        recoder = Recoder(
            parser,
            job.encode.to,
            multival_sep=job.data.fg_encoded_multival_sep,
            as_text=not sink.component.has_lists,
        )
        present = world.from_leader(lambda: source.component(source).schema.names)
        # Rows that are still to be scored have no labels.
        labels, weights = (
            [name for name in names if name in present]
            for names in (job.data.label_fields, job.data.sample_weight_fields)
        )
        outputs = (each.config for each in parser.features if not each.config.stub_type)
        features = [each.encoded_name for each in outputs]
        keep = (
            [name for name in present if name not in features]
            if job.encode.keep == ALL_COLUMNS
            else job.encode.keep
        )
        kept = list(dict.fromkeys([*keep, *labels, *weights]))
        for name in set(kept) & set(features):
            remedy = "Leave it out, or give the feature another name and an expression."
            raise RecError(f"the kept column {name!r} has the name of a feature", where="keep", remedy=remedy)

        def recode(rows: pa.RecordBatch) -> pa.RecordBatch:
            return pa.record_batch({name: rows[name] for name in kept} | recoder.recode(rows))

        loader = Loader(
            source,
            DataParser(
                [], label_fields=labels, label_values=job.data.label_values, sample_weight_fields=weights
            ),
            batch_size=max(job.data.batch_size, 8192),
            num_workers=job.data.num_workers,
            keep=[*kept, *parser.engine.columns],
            transform_kept=recode,
            world=world,
        )
        world.from_leader(lambda: require_encoded_alike(job, prepared.fitted, loader.reader))
        schema, rows = with_mark(recode(pa.RecordBatch.from_pylist([], loader.schema)).schema, mark), 0
        with open_writer(sink.verbatim(), schema, world) as writer, closing(loader.batches()) as batches:
            for batch in batches:
                assert batch.kept_columns is not None
                writer.write(batch.kept_columns)
                rows += len(batch.kept_columns)
        world.from_leader(lambda: save_mark_beside(sink, mark))
        return sum(world.gather(rows))


def try_encoding(prepared: PreparedFeatures) -> int:
    """Generate the features of the job's first batch, writing nothing. Give its number of rows."""
    job = prepared.job
    if job.data.train is None:
        raise RecError("there are no rows to encode", where="data.train", remedy="Set it to a source.")
    parser = prepared.create_parser()
    with closing(Loader(job.data.train, parser, batch_size=job.data.batch_size).batches()) as batches:
        return next((batch.size for batch in batches), 0)
