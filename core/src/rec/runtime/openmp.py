"""Keeping OpenMP's idle threads from spinning on cores that other processes need.

torch, LightGBM, faiss and numba all use GNU OpenMP, whose threads spin for milliseconds whenever they wait.
On shared cores they spin while the thread that they wait for cannot run, which makes work many times slower.
On free cores some spinning pays, since a thread that has gone to sleep is slow to wake.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SPINS = "10000"
"""A fraction of a millisecond, which bridges most gaps between two operations of a step."""
_SECONDS_PER_LOOK = 0.25
_CORES_OF_NOISE = 0.6
"""Others may use this much without holding up our threads enough to matter."""
_TIMES = Path("/proc/stat")


def limit_spinning() -> None:
    """Set a default in the environment, which OpenMP reads when it loads. A user's own choice stands."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within the block, OpenMP all but stops spinning whenever other processes compete for its cores.

    This also works in a program that had loaded OpenMP before `limit_spinning` was called.
    """
    openmp = None
    with suppress(OSError):
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    if not openmp or os.environ.get("GOMP_SPINCOUNT") != _SPINS or openmp.omp_get_max_threads() == 1:
        yield
        return
    has_ended = threading.Event()
    arguments = (openmp, openmp.omp_get_max_threads(), has_ended)
    watcher = threading.Thread(target=_watch, args=arguments, name="rec-openmp", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _watch(openmp: ctypes.CDLL, threads: int, has_ended: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    spare = max(len(cores) - threads, 0) + _CORES_OF_NOISE

    def are_contested() -> bool:
        began, used = time.monotonic(), _seconds_of_others(cores)
        if has_ended.wait(_SECONDS_PER_LOOK):
            return False
        return _seconds_of_others(cores) - used > spare * (time.monotonic() - began)

    with suppress(OSError):  # The system may keep its times to itself.
        while not has_ended.is_set():
            if are_contested():
                with _hardly_spinning(openmp):
                    while are_contested():
                        pass


def _seconds_of_others(cores: set[int]) -> float:
    """How long these cores have worked for other processes."""
    names = {f"cpu{core}" for core in cores}
    lines = map(str.split, _TIMES.read_text().splitlines())
    # A core's first three figures are its time in programs, in programs of low priority, and in the kernel.
    ticks = sum(int(figure) for name, *figures in lines if name in names for figure in figures[:3])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


@contextmanager
def _hardly_spinning(openmp: ctypes.CDLL) -> Iterator[None]:
    """OpenMP has no call for this, but it spins only 100 times while it has more threads than cores.

    So a second team of threads is started, which sleeps until the block ends.
    """
    may_end = threading.Event()

    def hold_team() -> None:
        # Each thread of the team makes one call that has no effect.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        may_end.wait()

    holder = threading.Thread(target=hold_team, name="rec-openmp-team", daemon=True)
    holder.start()
    try:
        yield
    finally:
        may_end.set()
        holder.join()
