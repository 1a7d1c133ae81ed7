"""A feature's bucketizer, less the idle options that a config may have and a job may not."""

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.notes import Kind

_OF_TEXT = ("zch", "hash_bucket_size", "vocab_list", "vocab_dict", "vocab_file")
BUCKETIZERS = (*_OF_TEXT, "num_buckets", "boundaries")
"""Of several, the first counts."""
_RESERVED_ROWS = 2


def settle_bucketizer(feature: Options, block: Block) -> None:
    """Change `feature` in place, and list what it loses."""
    chosen, *others = [key for key in BUCKETIZERS if key in feature] or [""]
    # TorchEasyRec also puts these two first. Its order of the rest differs from one type to the next.
    kind = Kind.RUNTIME if chosen in _OF_TEXT[:2] and feature["type"] == "id" else Kind.MODEL
    for key in others:
        del feature[key]
        block.note(kind, key, f"a feature has one bucketizer, and {chosen} is set too")
    if chosen not in _OF_TEXT and not feature.get("stub_type"):
        for key in ("need_key", "show_pkey", "show_skey"):
            if feature.pop(key, False):
                block.note(Kind.MODEL, key, "it gives text, and there is no hash or vocabulary to take that")
    if len(set(words := feature.get("vocab_list", ()))) < len(words):
        first = 0 if "default_bucketize_value" in block else _RESERVED_ROWS
        feature["vocab_dict"] = {word: row for row, word in enumerate(feature.pop("vocab_list"), first)}
        block.note(Kind.CHECK, "vocab_list", "it repeats a word, which has its last place in a vocab_dict")
