"""Getting along with the allocators: an accelerator's, and on Linux glibc's for the CPU.

Nothing here changes a setting, and the functions for glibc are harmless with any other.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from itertools import count

import torch
from torch import Tensor

_TILES_PER_TRIM = 8
_tiles = count(1)
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_libc, "malloc_trim", None)
# glibc maps a block of this size anew each time, and never reuses a freed one.
_FRESH_BYTES = 2**25
# Of the free memory. The rest is left for the hypernetwork, the optimiser, and scratch space.
_DEVICE_SHARE = 0.75
_MADV_HUGEPAGE = 14  # Linux's number, which some builds of Python leave out of `mmap`.
# What torch says where it raises a plain RuntimeError for lack of memory.
_OUT_OF_MEMORY = (
    "can't allocate memory",  # The CPU.
    "not enough memory",  # The CPU on Windows, or with mimalloc.
    "std::bad_alloc",  # A kernel's own scratch space.
    "out of memory",  # MPS, and CUDA's driver.
    "Invalid buffer size",  # MPS, for one tensor that is too large.
    "_ALLOC_FAILED",  # cuBLAS and cuDNN.
)


def room_on(device: torch.device) -> int | None:
    """The bytes that a call may take on an accelerator. None elsewhere, or if torch cannot tell."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return None
    try:
        free = torch.accelerator.get_memory_info(device)[0]
        reserved = torch.accelerator.memory_reserved(device)
        free += reserved - torch.accelerator.memory_allocated(device)
    except RuntimeError:
        return None
    return int(_DEVICE_SHARE * free)


def ran_out(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


def can_hold(device: torch.device, size: int) -> bool:
    """False if `size` bytes are more than the device has in all."""
    if size < 2**28:  # Not worth asking the device.
        return True
    if device.type == "cpu":
        return _libc is None or size <= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return room_on(device) is None or size <= torch.accelerator.get_memory_info(device)[1]


@cache
def reuse_between_tiles() -> None:
    """Let each tile reuse the memory of the one before.

    glibc returns freed memory to the system once there is twice as much of it as the largest block
    (up to 32 MiB) that the process has freed so far. Every tile would then fault its pages in
    again, which can take longer than its arithmetic. This block is never touched, so it is free.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def prefer_huge_pages(tensor: Tensor) -> None:
    """As NumPy does for a large new array, whose page faults may take longer than filling it."""
    if tensor.nbytes >= _FRESH_BYTES and _libc is not None and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), tensor.nbytes - skipped
        _libc.madvise(start, ctypes.c_size_t(length), _MADV_HUGEPAGE)


def release_holes(device: torch.device) -> None:
    """Now and then, return the freed memory between live blocks to the system.

    The few small objects that outlive a tile land between its freed activations, and leave holes
    that are just too small for the next tile's. Resident memory would creep up with K.
    """
    if device.type == "cpu" and next(_tiles) % _TILES_PER_TRIM == 0:
        trim_heap()


def trim_heap() -> None:
    """Hand the free pages of glibc's heap back to the system.

    Where lasting tensors lie between freed ones, it would grow to several times their size.
    """
    if _trim is not None:
        _trim(0)
