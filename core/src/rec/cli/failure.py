"""How the end of a command reads to its user."""

import sys
import traceback
from dataclasses import dataclass
from typing import Self

from rec.errors import RecError, explain_failed_allocation
from rec.runtime.installation import explain_failed_import


@dataclass(frozen=True)
class Failure:
    status: int
    message: str

    @classmethod
    def expected(cls, error: BaseException) -> Self | None:
        """For an error that needs no traceback: a user's mistake, or a fault of the system."""
        if explained := explain_failed_import(error) or explain_failed_allocation(error):
            return cls(2, str(explained))
        if isinstance(error, RecError):
            return cls(2, str(error))
        if isinstance(error, OSError):
            return cls(1, " ".join(str(error).split()) or type(error).__name__)
        return None

    @classmethod
    def of_rank(cls, rank: int, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls.expected(error) or cls(1, f"rank {rank} failed\n{trace}")

    def show(self) -> int:
        print(f"error: {self.message}", file=sys.stderr, flush=True)
        return self.status
