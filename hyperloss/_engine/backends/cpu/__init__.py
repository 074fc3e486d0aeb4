"""The native executor: each set's whole graph on one thread, in memory that stays in its cache.

One fixed C++ library (`csrc`, compiled by `build`) interprets a list of instructions, so a new
model needs no compiler. A `kernel` makes that list from the graph's expressions in two steps:

1. `blocking` splits a long batch into loops over its samples.
2. `lowering` has `kernels` write the `instructions`, with the help of `fusion`, `layouts` and
   `strips`.
"""

from hyperloss._engine.backends.cpu import build
from hyperloss._engine.backends.cpu.kernel import Kernel
from hyperloss._engine.call import Call
from hyperloss._engine.devices import policy
from hyperloss._engine.ir.translation import may_translate
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.trace.record import Limits
from hyperloss._torch.autocast import autocast_dtype

__all__ = ["LIMITS", "Kernel", "check_call"]

LIMITS = Limits(accepts=may_translate, operators=4000, bytes=2**27)


def check_call(call: Call) -> None:
    if not policy.runs_native_code(call.device):
        raise Unsupported("it runs on the CPU only")
    if autocast_dtype(call.device) is not None:
        raise Unsupported("autocast is on")
    if declined := build.switched_off():
        raise Unsupported(declined.reason)
