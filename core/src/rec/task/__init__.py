"""Tasks, and the public parts from which a plugin builds one. The contracts themselves are in `rec`."""

from rec.checkpoint.checkpoint import accessing
from rec.checkpoint.finished import FinishedRun, finished_run
from rec.columns.arrays import to_arrow
from rec.columns.column import ArrowColumn, Column
from rec.columns.hashes import splitmix
from rec.columns.jit import Kernel
from rec.columns.text import Int64s
from rec.columns.values import Conventions
from rec.config.base import validate
from rec.embedding.tables import Block
from rec.errors import suggest
from rec.export.inputs import inputs_of
from rec.export.load import Results, read_items
from rec.export.measuring_lists import ListMeasuring
from rec.export.network import NetworkExport, open_network
from rec.export.tensors import save_tensors
from rec.export.updating import update_model
from rec.features.engine.wiring import Side, Sides, Wiring
from rec.features.graph import build_features
from rec.features.item_index import ItemIndex, id_keys
from rec.io.file_systems import locate
from rec.io.whole_tables import (
    Floats,
    as_weights,
    in_column,
    in_one_chunk,
    is_plain,
    name_of,
    read_batches,
    read_table,
    schema_of,
)
from rec.job.file import JobFile
from rec.job.prepared import PreparedFeatures, parser_options
from rec.job.targets import metrics_of
from rec.loading.loader import Loader
from rec.metrics.evaluator import MetricSet
from rec.metrics.ranking import as_ranking, as_truth, ranking_outcome
from rec.model.network import Head, Network, Outputs
from rec.model.target import Target
from rec.parsing.batch import Candidates
from rec.parsing.containers import KeyedLists, KeyedVectors, Lists
from rec.parsing.labels import named_labels, read_labels
from rec.parsing.parser import SAMPLE_MASK, SAMPLE_SEED, Columns, blank_batch
from rec.runtime.resources import usable_cores, usable_memory
from rec.task.commands import check, evaluate, export
from rec.task.features import Rows
from rec.task.imported import export_weights
from rec.task.network import SetRows
from rec.task.parser import PartialParser
from rec.task.trial import run_trial, trial_basis
from rec.train.measurement import Measurement
from rec.train.warm_start.base import WarmSource

__all__ = [
    "SAMPLE_MASK",
    "SAMPLE_SEED",
    "ArrowColumn",
    "Block",
    "Candidates",
    "Column",
    "Columns",
    "Conventions",
    "FinishedRun",
    "Floats",
    "Head",
    "Int64s",
    "ItemIndex",
    "JobFile",
    "Kernel",
    "KeyedLists",
    "KeyedVectors",
    "ListMeasuring",
    "Lists",
    "Loader",
    "Measurement",
    "MetricSet",
    "Network",
    "NetworkExport",
    "Outputs",
    "PartialParser",
    "PreparedFeatures",
    "Results",
    "Rows",
    "SetRows",
    "Side",
    "Sides",
    "Target",
    "WarmSource",
    "Wiring",
    "accessing",
    "as_ranking",
    "as_truth",
    "as_weights",
    "blank_batch",
    "build_features",
    "check",
    "evaluate",
    "export",
    "export_weights",
    "finished_run",
    "id_keys",
    "in_column",
    "in_one_chunk",
    "inputs_of",
    "is_plain",
    "locate",
    "metrics_of",
    "name_of",
    "named_labels",
    "open_network",
    "parser_options",
    "ranking_outcome",
    "read_batches",
    "read_items",
    "read_labels",
    "read_table",
    "run_trial",
    "save_tensors",
    "schema_of",
    "splitmix",
    "suggest",
    "to_arrow",
    "trial_basis",
    "update_model",
    "usable_cores",
    "usable_memory",
    "validate",
]
