"""Controls when memory returns to the system: the pages of a large buffer, and the free part of the heap."""

import ctypes
import mmap
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_MOVED_BLOCK_BYTES = 2**22
_M_ARENA_MAX = -8  # A parameter of mallopt(3).
_MAX_RETAINED_BLOCK_BYTES = 31 * 2**20  # A block of 32 MiB or more does not change glibc's thresholds.


def release_free_memory() -> None:
    """Return freed memory to the system. glibc would keep it in the heap."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def use_single_heap() -> None:
    """Make all later threads share glibc's main heap, the only one that `release_free_memory` can shrink."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def retain_free_memory(byte_count: int) -> None:
    """Make glibc reuse freed blocks of up to `byte_count`, instead of faulting in new pages for each run.

    It raises its thresholds to the size of any mapped block that is freed. The block is never touched.
    """
    np.empty(min(byte_count, _MAX_RETAINED_BLOCK_BYTES), np.uint8)


def discard_pages(array: NDArray[Any]) -> None:
    """Free the memory of the contiguous `array` until it is written again. Its values become undefined."""
    _advise_pages(array, mmap.MADV_DONTNEED)


def move_to_file(array: NDArray[np.uint8], file: BinaryIO) -> None:
    """Write `array` to `file`, and discard the pages of each block once it is written."""
    for start in range(0, array.size, _MOVED_BLOCK_BYTES):
        block = array[start : start + _MOVED_BLOCK_BYTES]
        file.write(block.data)
        discard_pages(block)


def disable_huge_pages(array: NDArray[Any]) -> None:
    """Make the contiguous `array` take memory only where it is written. numpy requests pages of 2 MiB."""
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Only Linux has them.
        _advise_pages(array, mmap.MADV_NOHUGEPAGE)


def _advise_pages(array: NDArray[Any], advice: int) -> None:
    """Call madvise(2) for the pages that lie entirely within `array`."""
    assert array.flags.c_contiguous and array.flags.writeable
    offset = -array.ctypes.data % mmap.PAGESIZE
    if (page_count := (array.nbytes - offset) // mmap.PAGESIZE) > 0:
        address = ctypes.c_void_p(array.ctypes.data + offset)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(page_count * mmap.PAGESIZE), advice)
