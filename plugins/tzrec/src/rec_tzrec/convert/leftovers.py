"""Why a key that nothing has read is left behind."""

from collections.abc import Iterator

from rec_tzrec.convert.block import Block
from rec_tzrec.convert.notes import Kind, Note
from rec_tzrec.convert.prototext import Scalar

# A key is named by the end of its full name.
_REASONS = {
    Kind.MODEL: {
        "fg_value_type": "a feature's bucketizer decides whether its values are text or numbers",
        "sample_cost_field batch_cost_size": "every batch has batch_size rows",
        "exporter_type": "the last weights are exported, or with train.early_stopping the best",
        "losses.*": "rec has no such loss for this model",
        "tdm_sampler": "only tdm samples from a tree",
    },
    Kind.LEARNING: {
        "data_type": "tables are trained in float32",
    },
    Kind.MEASURE: {
        "eval_config.num_steps": "evaluation takes every row",
        "auc.thresholds multiclass_auc.thresholds": "rec's AUC is exact",
        "xauc.in_batch": "rec compares rows across batches too",
        "normalized_entropy.eta": "rec bounds probabilities in its own way",
        "metrics.* train_metrics.*": "rec has no such metric for this model",
        "train_metrics": "rec measures this model only by evaluation",
    },
    Kind.CHECK: {
        "user_define_path": "rec runs no code written for TorchEasyRec; port it, and list it under plugins",
    },
    Kind.RUNTIME: {
        "use_pareto_loss_weight": "it applies only to a model with task_towers",
        "pareto_min_loss_weight": "use_pareto_loss_weight is not set",
        "xauc.sample_ratio xauc.max_pairs max_pairs_per_group": "rec counts every pair",
        "is_profiling": "use rec run --profile",
        "tensorboard_summaries eval_config.log_step_count_steps": "rec logs in its own way",
        "cudnn_allow_tf32 kernel fused compute_kernels": "rec chooses its kernels",
        "grad_scaler": "rec scales fp16 gradients by itself",
        "enable_global_grad_clip": "every rank has the same gradient of the layers",
        "save_checkpoints_timestamp_interval save_checkpoints_timestamps save_checkpoints_timestamp_quorum": (
            "rec saves by steps, epochs or train.checkpoint.every_minutes"
        ),
        "delta_embedding_dump_config.output_dir delta_embedding_dump_config.file_prefix": (
            "increments are in rec's own format, in the run's export and at any export.uri"
        ),
        "delta_embedding_dump_config.quant_type": "export.tables sets the precision of increments too",
        "feature_store_config": "rec does not write to FeatureStore; rec serve applies the increments",
        "best_exporter_metric metric_larger_is_better": "train.early_stopping names the metric to watch",
        "export_config.mixed_precision export_config.cuda_matmul_allow_tf32": "an export computes in float32",
        "pin_memory in_order": "rec lays out and delivers batches in its own way",
        "odps_data_quota_name odps_data_compression is_orderby_partition": "no source is on MaxCompute",
        "data_config.delimiter with_header": "no source is delimited text",
        "input_fields input_fields_str": "the sources have their own columns and types",
        "user_input_path": "users come from the rows and the edges",
        "field_delimiter": "no table of the sampler is delimited text",
        "network_name din_encoder.name simple_attention.name pooling_encoder.name": "it is only a name",
        "multi_window_din_encoder.name self_attention_encoder.name": "it is only a name",
    },
}
_BY_KEY = {
    key: (kind, reason)
    for kind, reasons in _REASONS.items()
    for keys, reason in reasons.items()
    for key in keys.split()
}
# The values with which a key asks for what rec does anyway.
_HARMLESS = {
    "data_type": {"fp32"},
    "xauc.in_batch": {"false", "f", "0"},
    "exporter_type": {"latest"},
    "eval_config.num_steps": {"0"},
}


def leftovers(config: Block) -> Iterator[Note]:
    """A note for each key that has not been read."""
    for name, field in config.unread():
        parent = name.rpartition(".")[0].rpartition(".")[2]
        ends = [f"{parent}.{field.key}", f"{parent}.*", field.key]
        if not (key := next((end for end in ends if end in _BY_KEY), None)):
            yield Note(Kind.MODEL, name, "rec does not know this key here, nor its effect", field.line)
        elif isinstance(field.value, Scalar) and field.value.text.lower() in {"", *_HARMLESS.get(key, ())}:
            yield Note(Kind.RUNTIME, name, "this value asks for nothing else than rec does", field.line)
        else:
            yield Note(_BY_KEY[key][0], name, _BY_KEY[key][1], field.line)
