"""The engine: one function of one module, at K parameter sets.

The rest of the package imports it through these names only. To follow a call, read `target`,
`evaluator`, `planner` and `plan`, in that order. A warm call skips the middle two.
"""

from hyperloss._engine import outputs, sharding, structure, target
from hyperloss._engine.arguments import Arguments, PerSet, Ragged, for_sets
from hyperloss._engine.autograd import matmul
from hyperloss._engine.autograd.left_out import partial_derivatives
from hyperloss._engine.autograd.node import attach
from hyperloss._engine.autograd.walking import Boundary, behind, leaves_of
from hyperloss._engine.call import (
    LONGEST_LOOP,
    Call,
    Lookahead,
    Memo,
    Stepped,
    Tensors,
    Update,
    UpdateRule,
)
from hyperloss._engine.changes import Watched
from hyperloss._engine.devices import memory, policy
from hyperloss._engine.devices.pool import Pool
from hyperloss._engine.evaluator import Evaluator
from hyperloss._engine.losses import LossFn, check_function, supervised, without_extra
from hyperloss._engine.plan import GuardedPlan
from hyperloss._engine.planner import Planner
from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.closures import frozen
from hyperloss._engine.sandbox.comparison import first_difference
from hyperloss._engine.sandbox.draws import Seed, SeedForEach
from hyperloss._engine.stacked import Stacked
from hyperloss._engine.target import Backend, Target, check_target, distribution_of, evaluator_of
from hyperloss._engine.trace.graph import Node, Value, substitute, values_in
from hyperloss._engine.trace.tracer import Tracer
from hyperloss._engine.vmap.later_steps import LaterSteps
from hyperloss._engine.vmap.one_node import row_by_row, with_hooks
from hyperloss._engine.vmap.per_tile import (
    as_leaf,
    check_differentiable,
    differentiate,
    unreached,
    warn_of_no_gradients,
)
from hyperloss._engine.vmap.recompute import Setting, mismatch_error
from hyperloss._engine.vmap.tile_plan import TilePlan
