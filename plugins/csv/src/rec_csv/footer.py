"""Rows below the table."""

import re
from collections import deque

from rec import RecError
from rec_csv.blocks import TextFile

TAIL_BYTES = 1 << 16
_TOTAL = re.compile(
    r'[\s",;|]*((grand |sub)?totals?|totale|sum|summe|gesamt|合计|总计):?[ "]*([,;|\t]|::|$)', re.IGNORECASE
)


def footer_start(source: TextFile, start: int, count: int) -> int:
    """Where the last `count` rows that are not blank begin."""
    last: deque[int] = deque(maxlen=count)
    for block in source.blocks(start):
        last.extend(source.rows(block)[1][-count:].tolist())
    return last[0] if last else start


def refuse_total(tail: bytes, uri: str) -> None:
    """A row of sums would be learned from as any other, yet `Total` may be a name."""
    *above, last = tail[-TAIL_BYTES:].rstrip(b"\r\n\t ,;|").decode(errors="replace").splitlines() or [""]
    if above and _TOTAL.match(last) and not any(map(_TOTAL.match, above)):
        raise RecError(
            f"the last row looks like a total: {last[:100]!r}",
            where=uri,
            remedy="Set `footer_rows: 1` to leave it out, or `footer_rows: 0` if it is data.",
        )
