"""Using the large blocks of a long run again, so that its resident memory stays flat.

torch asks glibc for aligned memory, which takes a slightly larger hole than a freed block of the
same size leaves. Where blocks are freed in no particular order, as snapshots are, the heap would
grow to several times what is in use, and each new page would cost a fault.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.devices import memory

SMALLEST = 2**17  # Bytes.

_CPU = torch.device("cpu")
_ACTIVE: ContextVar["Pool | None"] = ContextVar("pool", default=None)


class Pool:
    """Holds each block that it has given out, and gives it out again once no tensor uses it."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, deque[torch.UntypedStorage]] = defaultdict(deque)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def block(self, size: int) -> torch.UntypedStorage:
        blocks = self._blocks[size]
        # The newest comes first, since it is the likeliest to be in the cache.
        found = next(filter(_torch.is_unused, blocks), None)
        if found is None:
            found = torch.UntypedStorage(size, device=_CPU)
        else:
            blocks.remove(found)
        blocks.appendleft(found)
        return found


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large tensor on the CPU, from the pool that is in use, if any."""
    size = math.prod(shape) * dtype.itemsize
    if (pool := _ACTIVE.get()) is None:
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    else:
        tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(pool.block(size))
        tensor.resize_(tuple(shape))
    memory.prefer_huge_pages(tensor)
    return tensor
