"""The native executor: each set's whole graph on one thread, in memory that stays in its cache.

One fixed C++ library (`csrc`, compiled by `build`) interprets a list of instructions, so a new
model needs no compiler. A `kernel` makes that list from the graph's expressions in two steps:

1. `blocking` splits a long batch into loops over its samples.
2. `lowering` has `kernels` write the `instructions`, with the help of `fusion`, `layouts` and
   `strips`.
"""

from hyperloss import _torch
from hyperloss._engine.backends.cpu import build
from hyperloss._engine.backends.cpu.kernel import Kernel
from hyperloss._engine.call import Call
from hyperloss._engine.devices import policy
from hyperloss._engine.ir.translation import may_translate
from hyperloss._engine.outcomes import Unsupported, no_kernel
from hyperloss._engine.trace.graph import Node
from hyperloss._engine.trace.record import Limits
from hyperloss._engine.trace.tape import Record
from hyperloss._torch.autocast import autocast_dtype

__all__ = ["LIMITS", "Kernel", "check_call", "check_record", "may_translate"]


def _has_a_backend(node: Node) -> bool:
    """Without a kernel here, an operator that vmap can batch may still be replayed."""
    return may_translate(node) or _torch.has_batching_rule(node.op)


# For one set. An operator takes about a millisecond to record and build, so longer code is recorded
# only once it has been called several times. Larger activations are faster under vmap.
LIMITS = Limits(accepts=_has_a_backend, operators=4000, bytes=2**27)


def check_call(call: Call) -> None:
    if not policy.runs_native_code(call.device):
        raise Unsupported("it runs on the CPU only")
    if autocast_dtype(call.device) is not None:
        raise Unsupported("autocast is on")
    if reason := build.switched_off():
        raise Unsupported(reason)


def check_record(call: Call, record: Record) -> None:
    """Decline a record with an unknown operator, before time goes into tracing its graph."""
    if call.hoists:  # The operator may yet be hoisted out of the step's graph.
        return
    for op, node in record.operators.items():
        if not may_translate(node):
            raise no_kernel(op)
