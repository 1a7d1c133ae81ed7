"""Giving freed memory back to the system."""

import ctypes

import pyarrow as pa


def release_freed_memory() -> None:
    """Allocators keep what steps have freed, and work on tensors of other sizes cannot use that."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
