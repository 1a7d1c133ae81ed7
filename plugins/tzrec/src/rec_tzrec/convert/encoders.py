"""The encoders of histories."""

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.layers import mlp

ENCODERS = {
    "din_encoder": "din",
    "multi_window_din_encoder": "window_attention",
    "simple_attention": "simple_attention",
    "pooling_encoder": "pooling",
    "self_attention_encoder": "tzrec_self_attention",
}
WITHOUT_QUERY = ("pooling", "tzrec_self_attention")


def encoder_of(kind: str, block: Block) -> Options:
    encoder: Options = {"type": kind}
    if kind in ("din", "window_attention"):
        encoder |= mlp(block.block("attn_mlp"))
    if kind == "window_attention":
        encoder["windows"] = block.all("windows_len", int)
    if kind == "pooling":
        encoder["method"] = block.get("pooling_type", "mean")
    if kind == "tzrec_self_attention":
        encoder["attention_dim"] = block.get("multihead_attn_dim", 512)
        encoder |= {"num_heads": block.get("num_heads", 8), **block.given({"dropout": float})}
    return encoder


def with_padding(encoder: Options, query: list[Options], history: list[Options]) -> Options:
    """The encoder, or its form in rec-tzrec where TorchEasyRec's padding makes a difference."""
    counts_padding = encoder.get("norm") == "batch" or encoder.get("activation") == "dice"
    widths = [[feature.get("embedding_dim", 0) for feature in features] for features in (query, history)]
    may_pad_query = encoder["type"] == "din" and not (
        all(widths[0] + widths[1]) and sum(widths[0]) == sum(widths[1])
    )
    if encoder["type"] in ("din", "window_attention") and (counts_padding or may_pad_query):
        return encoder | {"type": f"tzrec_{encoder['type']}"}
    return encoder
