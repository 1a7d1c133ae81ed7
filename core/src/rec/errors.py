"""The ways in which a run ends early that a user can act on."""

import difflib
import errno
import pickle
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator: .*|CUDA (error: )?out of memory.*|std::bad_alloc"
    r"|Storage size calculation overflowed.*|array is too big|Maximum allowed (size|dimension) exceeded"
)
"""Only the text marks these errors of torch and numpy."""


class RecError(Exception):
    """A mistake in a job, its data or the installation. The command line prints it and exits with 2."""

    def __init__(self, what: str, *, where: str = "", remedy: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.where = where
        self.remedy = remedy

    def within(self, where: str) -> "RecError":
        """Add an outer location, such as the file that held a bad value."""
        self.where = f"{where}, {self.where}" if self.where else where
        return self

    def __str__(self) -> str:
        message = f"{self.where}: {self.what}" if self.where else self.what
        return f"{message}\n  {self.remedy}" if self.remedy else message

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. As on the command line, rec's own frames would only bury the message."""
        return [f"RecError: {self}"]


class OutageError(RecError):
    """A store has not answered for as long as rec waits."""


class Stopped(BaseException):
    """A signal asked the run to stop. It has saved a checkpoint, and running it again goes on from there."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return ["Stopped. Run the cell again to go on."]


def portable(error: Exception, where: str) -> Exception:
    """A copy for another process, or a stand-in if none can be made, with the traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(copy, RecError):
        copy.add_note(f"{where}:\n{''.join(traceback.format_exception(error))}")
    return copy


def explain_failed_allocation(error: BaseException) -> RecError | None:
    """The error in a user's terms, if it says that torch, numpy, Arrow or Python got no memory."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        detail = str(error).partition("\n")[0]
    elif isinstance(error, RuntimeError | ValueError) and (found := _FAILED_ALLOCATION.search(str(error))):
        detail = found[0]
    else:
        return None
    return RecError(
        f"there is not enough memory{f' ({detail[:200]})' if detail else ''}",
        remedy="Make the layers, the tables, the sequences or data.batch_size smaller, or use more memory.",
    )


@contextmanager
def explaining_failed_allocations() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explained := explain_failed_allocation(error):
            raise explained from error
        raise


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return advice for a name that is not among `choices`: the nearest choice, or else the list of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    names = sorted(by_lower_case.values())
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return f"Choose from: {', '.join(names[:30])}{more}." if names else ""
