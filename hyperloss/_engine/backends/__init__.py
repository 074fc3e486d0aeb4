"""The backends, which each turn one set's graph into a kernel that runs K sets.

`cpu` is the native executor, and `aten` runs torch's own operators. A `program` is a kernel with
its derivatives, and `apply` runs one under autograd.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._engine.backends import aten, cpu
from hyperloss._engine.backends.batching import UnderVmap
from hyperloss._engine.backends.program import Kernel
from hyperloss._engine.call import Call
from hyperloss._engine.ir.formulas import FORMULAS
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.trace.graph import Graph
from hyperloss._engine.trace.record import MOST_OPERATORS, Limits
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
_ANY_GRAPH = Limits(accepts=lambda node: True, operators=MOST_OPERATORS, bytes=math.inf)
_LARGEST_BASE = 2**19  # Elements of a factored weight. Vmap multiplies by it once for all sets.


class KernelBuilder(NamedTuple):
    """One backend, for one call. Each of its methods raises `Unsupported` to decline."""

    name: str  # "native", "replay" or "compile".
    choice: str  # The user's `backend`.
    limit: int | None  # The user's `memory_limit`.
    num_sets: int
    device: torch.device

    def limits(self, is_hot: bool) -> Limits:
        """The largest graph that is worth recording. A call that `is_hot` may be longer."""
        limits = (cpu.LIMITS if self.choice == "auto" else _ANY_GRAPH).under(self.limit)
        return limits._replace(operators=MOST_OPERATORS) if is_hot else limits

    def formulas(self) -> dict[Any, Any]:
        """The functions that this backend traces in place of some operators."""
        return FORMULAS if self.name == "native" else {}

    def check_call(self, call: Call) -> None:
        """Decline a call that is not worth recording."""
        sizes = map(Tensor.numel, call.bases.values())
        if self.choice == "auto" and max(sizes, default=0) > _LARGEST_BASE:
            raise Unsupported("its factored weights are large, and better multiplied once")
        if self.name == "native":
            cpu.check_call(call)
        elif self.choice == "auto":
            aten.check_call(call)

    def check_record(self, call: Call, record: Record, recomputes: bool) -> None:
        """Decline if the backend lacks an operator, or the general path would be faster."""
        if self.name == "native":
            cpu.check_record(call, record)
        elif self.name == "compile":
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
            return UnderVmap(graph, examples, per_set)
