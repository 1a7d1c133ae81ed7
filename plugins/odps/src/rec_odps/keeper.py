"""Keeping read sessions alive while nobody reads them: later partitions, and evaluation between its turns."""

import logging
import os
import threading
from collections.abc import Callable, Mapping

from rec_odps.address import Address
from rec_odps.credentials import Login

logger = logging.getLogger("rec.io.odps")

REFRESH_SECONDS = 600.0

# A worker that is forked during a call would inherit pyodps's locks, held for ever.
_calling = threading.Lock()
os.register_at_fork(
    before=_calling.acquire, after_in_parent=_calling.release, after_in_child=_calling.release
)


class Keeper:
    """Calls `refresh` on each of its sessions every so often, from a thread, until it is stopped."""

    def __init__(self, refresh: Callable[[Address, str], object], login: Login) -> None:
        self._refresh, self._login = refresh, login
        self._sessions: dict[str, Address] = {}
        self._stopped = threading.Event()

    def keep(self, sessions: Mapping[str, Address]) -> None:
        is_first = not self._sessions
        self._sessions = {**self._sessions, **sessions}
        if is_first:
            threading.Thread(target=self._run, name="rec-odps-keeper", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        is_failing = False
        while not self._stopped.wait(REFRESH_SECONDS):
            # The next round tries again, and a read reports an expiry, so one line tells enough.
            failures = list(filter(None, map(self._try, self._sessions)))
            if failures and not is_failing:
                logger.warning("%d read session(s) could not be refreshed: %s", len(failures), failures[0])
            is_failing = bool(failures)

    def _try(self, session: str) -> str | None:
        """Refresh a session, and give the cause if that fails."""
        address = self._sessions[session]
        try:
            with _calling:
                self._refresh(address, session)
        except Exception as error:
            return f"{address}: {self._login.scrubbed(str(error))}"
        return None
