"""What ranks and their launcher tell each other when the process group may be broken."""

import json
import time
from contextlib import suppress

from torch.distributed import DistError, PrefixStore, Store

from rec.cli.failure import Failure
from rec.runtime.watchdog import RankState

_SECONDS_PER_LOOK = 0.05
_SECONDS_TO_SHOW = 10


class FailureStore:
    """Notes in the launcher's store, which outlives any rank."""

    def __init__(self, store: Store) -> None:
        self._store = PrefixStore("rec/failures", store)

    def clear(self) -> None:
        """Forget the failure of an attempt that torchrun has restarted."""
        for key in ("failures", "status"):
            self._store.delete_key(key)

    def sign_in(self, pid: int) -> None:
        self._store.append("pids", f"{pid} ")  # type: ignore[attr-defined]

    def pids(self) -> list[int]:
        """The ranks that have joined, and so know what to do with a signal."""
        return [int(pid) for pid in self._read("pids").split()]

    def exchange(
        self, rank: int, size: int, own: RankState, wants_others: bool
    ) -> dict[int, RankState | None]:
        """Publish where this rank is and, if wanted, read where the others are."""
        others = [other for other in range(size) if wants_others and other != rank]
        try:
            self._store.set(f"state/{rank}", json.dumps(own))
            notes = {other: self._read(f"state/{other}") for other in others}
        except DistError:  # The store goes with its machine, and this rank must still be able to stop.
            return {}
        return {other: RankState(*json.loads(note)) if note else None for other, note in notes.items()}

    def leave_last_words(self, rank: int, message: str) -> None:
        """Leave a message for the launcher to show if this rank turns out to be the first that ended."""
        self._store.set(f"last_words/{rank}", message)

    def last_words(self, rank: int) -> str:
        return self._read(f"last_words/{rank}")

    def report(self, failure: Failure) -> int:
        """Show a failure if it is the job's first. Give the job's exit status."""
        try:
            is_first = self._store.add("failures", 1) == 1
        except DistError:
            return failure.show()
        if not is_first:
            # If this rank exited sooner, the launcher would end the rank that is about to report.
            return self.status(wait=_SECONDS_TO_SHOW) or failure.show()
        failure.show()
        with suppress(DistError):
            self._store.set("status", str(failure.status))
        return failure.status

    def status(self, wait: float = 0) -> int | None:
        """The exit status of the failure that has been shown, if one has within `wait` seconds."""
        deadline = time.monotonic() + wait
        with suppress(DistError):
            while not (status := self._read("status")) and time.monotonic() < deadline:
                time.sleep(_SECONDS_PER_LOOK)
            return int(status) if status else None
        return None

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""
