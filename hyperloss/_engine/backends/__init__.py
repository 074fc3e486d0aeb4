"""The backends, which each turn one set's graph into a kernel that runs K sets.

`cpu` is the native executor, and `aten` runs torch's own operators. A `program` is a kernel with
its derivatives, and `apply` runs one under autograd.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperloss._engine.backends import aten, cpu
from hyperloss._engine.backends.program import Kernel
from hyperloss._engine.call import Call
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.trace.graph import Graph
from hyperloss._engine.trace.record import Limits
from hyperloss._engine.trace.tape import Record

# For each of the user's choices, the backends to try before the general path.
ORDER: dict[str, tuple[str, ...]] = {
    "auto": ("native", "replay"),
    "vmap": (),
    "loop": (),
    "compile": ("native", "compile"),
    "replay": ("replay",),
    "cudagraphs": ("replay",),
}
_ANY_GRAPH = Limits(accepts=lambda node: True, operators=50_000, bytes=math.inf)


class KernelBuilder(NamedTuple):
    """One backend, for one call. Each of its methods raises `Unsupported` to decline."""

    name: str  # "native", "replay" or "compile".
    choice: str  # The user's `backend`.
    limit: int | None  # The user's `memory_limit`.
    num_sets: int
    device: torch.device

    def limits(self) -> Limits:
        """What is worth recording."""
        return (cpu.LIMITS if self.choice == "auto" else _ANY_GRAPH).under(self.limit)

    def check_call(self, call: Call) -> None:
        """Before the code is recorded."""
        if self.name == "native":
            cpu.check_call(call)
        elif self.choice == "auto":
            aten.check_call(call)

    def check_record(self, call: Call, record: Record, recomputes: bool) -> None:
        """Whether the general path would be faster."""
        if self.name == "compile":
            aten.check_compiling_pays(call, record)
        elif self.name == "replay" and self.choice == "auto":
            aten.check_replaying_pays(call, record, recomputes)

    def build(
        self, graph: Graph, examples: Sequence[Tensor], per_set: Sequence[bool], required: bool
    ) -> Kernel:
        """A `required` kernel is one for a backward pass, which is too late to decline."""
        try:
            if self.name == "native":
                return cpu.Kernel(self.num_sets, self.limit, graph, examples, per_set)
            way = "replay" if self.choice == "auto" else self.choice
            return aten.Kernel(
                way, self.num_sets, self.device, self.limit, graph, examples, per_set
            )
        except Unsupported:
            if not required:
                raise
            return aten.UnderVmap(graph, examples, per_set)
