"""How much the server takes on, and how it declines the rest."""

from dataclasses import dataclass

_MOST_EXPANSION = 8


class Refusal(Exception):
    """A request that is answered with this status. A `RecError` is one with 422."""

    def __init__(self, status: int, cause: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status = status
        self.headers = headers


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 << 20
    rows: int = 10_000
    queue: int = 64
    upload_seconds: float = 10
    """For a request's headers, and again for its body."""
    idle_seconds: int = 75
    """Between requests. Load balancers keep an idle connection for less, so they close it first."""

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise Refusal(413, f"the body is over the limit of {self.body_bytes:,} bytes (--max-body)")

    def check_rows(self, count: int, noun: str = "rows") -> None:
        if count > self.rows:
            raise Refusal(413, f"{count:,} {noun} are over the limit of {self.rows:,} (--max-rows)")

    def check_expansion(self, size: int) -> None:
        """A small body may stand for much: a user counts for each item, a dictionary's word for each use."""
        if size > (most := self.body_bytes * _MOST_EXPANSION):
            cause = f"written out in full, the rows are over {most:,} bytes ({_MOST_EXPANSION} x --max-body)"
            raise Refusal(413, cause)
