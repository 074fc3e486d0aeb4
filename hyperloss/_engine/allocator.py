"""Getting along with glibc's allocator, which holds torch's CPU tensors on Linux.

Neither function changes a setting, and both are harmless with any other allocator.
"""

import ctypes
import sys
from functools import cache
from itertools import count

import torch

_TILES_PER_TRIM = 8
_tiles = count(1)
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@cache
def reuse_between_tiles() -> None:
    """Let each tile reuse the memory of the one before.

    glibc returns freed memory to the system once there is twice as much of it as the largest block
    (up to 32 MiB) that the process has freed so far. Every tile would then fault its pages in
    again, which can take longer than its arithmetic. This block is never touched, so it is free.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def release_holes() -> None:
    """Now and then, return the freed memory between live blocks to the system.

    The few small objects that outlive a tile land between its freed activations, and leave holes
    that are just too small for the next tile's. Resident memory would creep up with K.
    """
    if _trim is not None and next(_tiles) % _TILES_PER_TRIM == 0:
        _trim(0)
