"""The native executor: each set's whole graph on one thread, in memory that stays in its cache.

One fixed C++ library (`csrc`, compiled by `build`) interprets a list of instructions, so a new
model needs no compiler. A `kernel` makes that list in three steps:

1. `translation` turns ATen operators into `expressions`, by the table in `operators`. `rewriting`
   and `sparsity` then replace some of them by cheaper ones.
2. `blocking` splits a long batch into loops over its samples.
3. `lowering` has `kernels` write the `instructions`, with the help of `fusion`, `layouts` and
   `strips`.
"""

from functools import partial
from typing import NamedTuple

import torch

from hyperloss._engine.devices import policy
from hyperloss._engine.executors.native import build
from hyperloss._engine.executors.native.kernel import Kernel
from hyperloss._engine.executors.native.translation import may_translate
from hyperloss._engine.executors.protocol import Facts
from hyperloss._engine.executors.recorded import Recorded, why_not
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.graph.hoist import hoisted
from hyperloss._engine.graph.record import Limits
from hyperloss._engine.outcomes import Declined, Outcome, Unsupported
from hyperloss._engine.sizes import format_bytes
from hyperloss._torch.autocast import autocast_dtype

LIMITS = Limits(accepts=may_translate, operators=4000, bytes=2**27)


class Native(NamedTuple):
    recorded: Recorded

    @property
    def plan(self) -> TilePlan:
        return self.recorded.plan

    def run(self) -> Outcome:
        return self.recorded.run()

    def describe(self) -> dict[str, str]:
        kernel = self.recorded.program.kernel
        assert isinstance(kernel, Kernel)
        threads = min(torch.get_num_threads(), self.recorded.call.count)
        where = f"up to {threads} threads" if threads > 1 else "one thread"
        return {
            "runs": f"native, in {len(kernel.instructions)} instructions on {where}",
            "memory": f"{format_bytes(kernel.arena_bytes)} a thread",
            "backward": self.recorded.describe_backward(),
        }


def prepare(facts: Facts) -> Native | Declined:
    call = facts.call
    if not policy.runs_native_code(call.device):
        return Declined("it runs on the CPU only")
    if autocast_dtype(call.device) is not None:
        return Declined("autocast is on")
    match = build.switched_off() or facts.match("native")
    if isinstance(match, Declined):
        return match
    builder = partial(Kernel, call.count, facts.limit)
    try:
        if call.hoists:
            match = hoisted(call, match, builder, LIMITS.accepts, facts.limit)
        recorded = Recorded(call, match, facts.limit, "native", builder)
    except (Unsupported, Exception) as error:
        return why_not(error)
    return Native(recorded)
