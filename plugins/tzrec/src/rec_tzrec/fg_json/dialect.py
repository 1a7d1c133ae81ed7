"""What `fg.json` calls rec's types and options."""

from typing import Any

Json = dict[str, Any]

SEPARATOR = "\x1d"
UNKNOWN_WORD, UNKNOWN_ROW = "<OOV>", 1
ZCH_HASH_SIZE = 2**63 - 1
FARM_HASH_SWITCH = "USE_FARM_HASH_TO_BUCKETIZE"
VECTOR_STUB, TEXT_STUB = "__lookup", "__text_norm"
"""End the name of the first entry of a feature that takes two."""

TEXT_BUCKETIZERS = ("hash_bucket_size", "vocab_list", "vocab_dict", "vocab_file")
BUCKETIZERS = (*TEXT_BUCKETIZERS, "num_buckets", "boundaries")
_IDS = (*TEXT_BUCKETIZERS, "num_buckets")
_NUMBERS = ("normalizer", "boundaries")

INPUTS = {
    "id": ("expression",),
    "raw": ("expression",),
    "combo": ("expression",),
    "lookup": ("map", "key"),
    "match": ("nested_map", "pkey", "skey"),
    "expr": ("variables",),
    "overlap": ("query", "title"),
    "kv_dot_product": ("query", "document"),
    "bool_mask": ("expression",),
    "combine": ("expression",),
    "tokenize": ("expression",),
}
"""For each type that both sides have, the options that name its inputs."""

OPTIONS = {
    "id": ("weighted", *_IDS),
    "raw": _NUMBERS,
    "combo": TEXT_BUCKETIZERS,
    "lookup": ("combiner", "need_discrete", "need_key", "value_separator", *_IDS, *_NUMBERS),
    "match": ("need_discrete", "show_pkey", "show_skey", *_IDS, *_NUMBERS),
    "expr": ("expression", "fill_missing", *_NUMBERS),
    "overlap": ("method", *_NUMBERS),
    "kv_dot_product": ("kv_delimiter", *_NUMBERS),
    "bool_mask": _IDS,
    "combine": ("value_map", "combiner", "num_buckets", *_NUMBERS),
    "tokenize": ("vocab_file", "tokenizer_type"),
}
"""Each type's other options, beside `COMMON`."""

COMMON = ("default_value", "separator", "value_dim", "stub_type", "default_bucketize_value")
SEQUENCE = ("sequence_length", "sequence_delim")

FG_KEYS = {
    "need_discrete": "needDiscrete",
    "need_key": "needKey",
    "nested_map": "user",
    "pkey": "category",
    "skey": "item",
    "show_pkey": "show_category",
    "show_skey": "show_item",
}
"""The options that FG spells differently."""

TEXT_FLAGS = {
    "TEXT_LOWER2UPPER": 2,
    "TEXT_UPPER2LOWER": 4,
    "TEXT_SBC2DBC": 8,
    "TEXT_CHT2CHS": 16,
    "TEXT_FILTER": 32,
    "TEXT_SPLITCHRS": 512,
}
"""A text normalizer's `parameter` is a sum of these."""
USUAL_TEXT_FLAGS = 2 + 8 + 16 + 32
