"""Keeping OpenMP's idle threads from spinning on cores that other processes need.

torch, LightGBM, faiss and numba all use GNU OpenMP, whose threads spin for milliseconds whenever they wait.
On shared cores they spin while the thread that they wait for cannot run, which makes work many times slower.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SPINS = 1000
"""Tens of microseconds, which is enough to bridge the gap between two operations of a step."""

_loaded_earlier: ctypes.CDLL | None = None
"""The OpenMP library, if it had read the environment before `limit_spinning` was called."""


def limit_spinning() -> None:
    """Set a default in the environment, which OpenMP reads when it loads. A user's own choice stands."""
    global _loaded_earlier
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        return
    os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
    try:
        _loaded_earlier = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        _loaded_earlier = None


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Limit the spinning within the block, in a program that imported torch before rec.

    OpenMP has no call for that, but it hardly spins while it has more threads than the machine has cores.
    So a second team of threads is started, which sleeps until the block ends.
    """
    if (openmp := _loaded_earlier) is None:
        yield
        return
    has_started, may_end = threading.Event(), threading.Event()

    def hold_team() -> None:
        try:  # Each thread of the team makes one call that has no effect.
            openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        finally:
            has_started.set()
        may_end.wait()

    holder = threading.Thread(target=hold_team, name="rec-openmp", daemon=True)
    holder.start()
    try:
        has_started.wait()
        yield
    finally:
        may_end.set()
        holder.join()
