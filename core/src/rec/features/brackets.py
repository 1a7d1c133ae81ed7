"""Lists as Python, JSON and numpy print them: `[18, 20]`, `['a', 'b']` and `[18 20]`."""

import pyarrow as pa
import pyarrow.compute as pc

from rec.features.text import Text

BRACKETS = "[]"
"""The separator that stands for such lists."""

_LIST = r"(?s)^\s*\[\s*(.*?)\s*\]\s*$"
_NUMBERS = r"^([-+.\deE\s]|nan|inf)*$"
_NUMPY_SCALAR = r"np\.\w+\(('[^']*'|[^)]*)\)"
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_VALUE = rf"(?:{_QUOTED})\s*,?\s*|(?:None|null|nan|NaN|([^,]*?))\s*(?:,\s*|$)"


def unbracketed(text: Text) -> Text:
    """Each list as its values with `BRACKETS` between them, ready to be cut. Other cells stay as they are."""
    cells = text.to_arrow().view(pa.large_string())
    inner = pc.replace_substring_regex(cells, _LIST, r"\1")
    inner = pc.replace_substring_regex(inner, _NUMPY_SCALAR, r"\1")
    has_no_commas = pc.match_substring_regex(inner, _NUMBERS)
    inner = pc.if_else(has_no_commas, pc.replace_substring_regex(inner, r"\s+", ","), inner)
    joined = pc.replace_substring_regex(inner, _VALUE, rf"\1\2\3{BRACKETS}")
    joined = pc.binary_slice(joined.view(pa.large_binary()), 0, -len(BRACKETS)).view(pa.large_string())
    return Text.from_arrow(pc.if_else(pc.match_substring_regex(cells, _LIST), joined, cells))
