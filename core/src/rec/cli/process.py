"""Settings of the whole process, which a command may make but a library must not."""

import ctypes
import os
import platform
import sys

from rec.runtime.resources import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call it before torch loads. What the environment sets is left as it is."""
    if "torch" in sys.modules:
        return
    # torch would start a thread for each of the host's cores, whatever a container allows.
    if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < (os.cpu_count() or 1) // 2:
        # It stays out of os.environ, where --nproc would take it for the user's choice for each rank.
        os.putenv("OMP_NUM_THREADS", str(cores))
    # Huge pages for large tensors: look-ups in tables otherwise miss the TLB on most rows.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        # glibc would hand each step's activations back to the system, and fault them in again at the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
