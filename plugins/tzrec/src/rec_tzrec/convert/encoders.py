"""The encoders of histories."""

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.layers import mlp

ENCODERS = {
    "din_encoder": "din",
    "multi_window_din_encoder": "multi_window_din",
    "simple_attention": "simple_attention",
    "pooling_encoder": "pooling",
    "self_attention_encoder": "self_attention",
}
WITHOUT_QUERY = ("pooling", "self_attention")


def encoder_of(kind: str, block: Block) -> Options:
    encoder: Options = {"type": kind}
    if kind in ("din", "multi_window_din"):
        encoder |= mlp(block.block("attn_mlp"))
    if kind == "multi_window_din":
        encoder["windows"] = block.all("windows_len", int)
    if kind == "pooling":
        encoder["method"] = block.get("pooling_type", "mean")
    if kind == "self_attention":
        encoder["attention_dim"] = block.get("multihead_attn_dim", 512)
        encoder |= {"num_heads": block.get("num_heads", 8), **block.given({"dropout": float})}
    return encoder
