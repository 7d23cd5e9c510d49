"""Keeps glibc's heap from growing while torch allocates and frees the same activations repeatedly."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIN_MAPPED_BYTES = 2**20
_MAX_DYNAMIC_THRESHOLD = 2**25  # glibc raises its own threshold up to this size.


@contextmanager
def map_large_allocations() -> Iterator[None]:
    """Make glibc return each large allocation in the block to the system as soon as it is freed.

    glibc cannot reuse a free chunk for an aligned allocation of the same size, so its heap would grow by
    all activations at each call of a module.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MIN_MAPPED_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_THRESHOLD)
        libc.malloc_trim(0)
