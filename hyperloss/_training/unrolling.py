"""K sets in training, one differentiable step at a time."""

from collections.abc import Collection, Mapping
from itertools import product
from typing import Literal

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.compact import Compact, Sparse, sparsify
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import spread
from hyperloss._core.sets import Sets
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.backward.recompute import Recomputer
from hyperloss._engine.call import Call, Tensors, Update, part_label
from hyperloss._engine.devices import policy
from hyperloss._engine.evaluator import Evaluator
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.losses import LossFn, check_function
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._torch.autocast import autocast_dtype
from hyperloss._training.batches import Batch
from hyperloss._training.update import GATE, formula_for
from hyperloss.optim import Optimizer

# A weight is trained as a list of its kept entries if it is this large, and keeps at most so much.
_SMALLEST_SPARSE = 2**13
_DENSEST_SPARSE = 0.1


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TypeError(
            "optimizer must come from `hyperloss.optim`, as in `hyperloss.optim.SGD(lr=0.1)`, "
            f"but got {kind.__module__}.{kind.__name__}."
        )


def check_training(loss_fn: LossFn, optimizer: Optimizer) -> None:
    check_function(loss_fn, "loss_fn")
    check_optimizer(optimizer)
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Training steps need gradients, which `inference_mode` forbids. Use `torch.no_grad()`."
        )


class Unrolling:
    """K sets in training.

    Args:
        masks: Factors for the start of some parameters.
        gating: Whether their gradients are multiplied by the masks too, by the masks as constants,
            or by nothing.
        fixed: The selected parameters that are not trained.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        inventory: Inventory,
        start: Mapping[str, Tensor],
        loss_fn: LossFn,
        optimizer: Optimizer,
        masks: Mapping[str, Tensor],
        first_order: bool,
        checkpoint: bool,
        fixed: Collection[str] = (),
        gating: Literal["masks", "constants", "none"] = "masks",
    ) -> None:
        check_training(loss_fn, optimizer)
        self.evaluator, self.loss_fn, self.optimizer = evaluator, loss_fn, optimizer
        self.start = {name: start[name] for name in evaluator.layout.shapes}
        self.state: Tensors = {}  # The optimiser's, and the gates. See `Formula`.
        # For these, the weights, gates and optimiser state hold the kept entries alone.
        self.sparse: dict[str, Sparse] = {}
        for name, mask in masks.items():
            weights = self.start[name]
            if gating != "none" and _gains_from_sparsity(inventory, name, mask):
                self.sparse[name], gate = sparsify(weights, mask)
                self.start[name] = self.sparse[name].values
            else:
                gate = spread(mask, inventory.parameters[name])
                self.start[name] = weights * gate
            if gating != "none":
                self.state[name, GATE] = gate if gating == "masks" else gate.detach()
        first = next(iter(self.start.values()))
        self.count = len(first)
        self.exact = _is_differentiated() and not first_order
        recomputes = checkpoint and self.exact and torch.is_grad_enabled()
        self.recomputer = Recomputer(first.device) if recomputes else None
        self.steps = 0
        self.weights = {name: w if self.exact else w.detach() for name, w in self.start.items()}
        # Those that were given, and later any that the module writes to.
        self.buffers = {
            name: value.clone() for name, value in start.items() if name not in self.start
        }
        # For each weight to train: its label in a call, and the steps that gave it a gradient.
        self.labels = {
            n: part_label(n, "values") if n in self.sparse else n
            for n in self.start
            if n not in fixed
        }
        self.steps_of = dict.fromkeys(self.labels, 0)
        for name, slot in product(self.labels, optimizer._slots()):
            weights = self.weights[name]
            self.state[name, slot] = torch.zeros_like(weights[:1].detach()).expand_as(weights)

    def sets(self) -> dict[str, Tensor]:
        tensors = self._tensors()
        return tensors | {name: form.dense() for name, form in self._compact(tensors).items()}

    def losses(self, batch: Batch, seed: Seed) -> Tensor:
        """Of the sets as they are now."""
        call, grad_enabled = self._call(self._tensors(), batch, seed), torch.is_grad_enabled()
        with torch.enable_grad():  # The loss may take derivatives of its own.
            losses = self.evaluator.planner.run(call)[0]
        return losses if grad_enabled else losses.detach()

    def plan(self, batch: Batch) -> TilePlan:
        """How many sets the engine would run at once in the next step, and what each would keep."""
        call = self._call(self.weights | self.buffers, batch, Seed(0), self._update())
        with torch.enable_grad():
            return self.evaluator.planner.prepare(call)[0].plan

    def step(self, batch: Batch, seed: Seed) -> None:
        planner, update = self.evaluator.planner, self._update()
        if update is not None and _torch.transformed():
            updated, buffers = self._transformed_step(batch, seed, update)
        else:
            keeps_activations = self.exact and self.recomputer is None and planner.limit is not None
            if keeps_activations and self.plan(batch).exceeds_limit(self.count * (self.steps + 1)):
                planner.warn_once("unroll", _OVER_LIMIT)
            call = self._call(self.weights | self.buffers, batch, seed, update)
            with torch.enable_grad():
                updated, buffers = planner.run(call)
        for key, value in updated.items() if update else ():
            if key in self.weights:
                self.weights[key] = value
                self.steps_of[key] += 1
            else:
                self.state[key] = value
        self.buffers |= buffers
        self.steps += 1

    def _update(self) -> Update | None:
        """The next optimiser step. None if there is nothing to train."""
        optimizer = self.optimizer._at(self.steps, self.count)
        if not self.labels:
            return None
        like = self.weights[next(iter(self.labels))]
        formula, tensors, numbers = formula_for(optimizer, self.steps_of, like)
        options = (torch.is_grad_enabled(), self.exact, self.recomputer)
        return Update(formula, formula, self.labels, tensors | self.state, numbers, *options)

    def _compact(self, tensors: dict[str, Tensor]) -> dict[str, Compact]:
        return {name: form._replace(values=tensors[name]) for name, form in self.sparse.items()}

    def _tensors(self) -> dict[str, Tensor]:
        weights = dict(self.weights)
        if _is_differentiated() and not self.exact:  # The derivative in the start is the identity.
            for name, start in self.start.items():
                if start.requires_grad or _torch.transformed():
                    weights[name] = weights[name] + (start - start.detach())
        return weights | self.buffers

    def _call(
        self, tensors: dict[str, Tensor], batch: Batch, seed: Seed, update: Update | None = None
    ) -> Call:
        dense = {name: value for name, value in tensors.items() if name not in self.sparse}
        sets = Sets(self.count, dense, compact=self._compact(tensors))
        return self.evaluator.call(
            sets, self.loss_fn, Arguments(batch, {}, self.count), True, seed, update
        )

    def _transformed_step(self, batch: Batch, seed: Seed, update: Update) -> Outcome:
        """Under the user's own `torch.func` transform, where autograd is not available."""

        def total(weights: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            losses, buffers = self.evaluator.planner.run(
                self._call(weights | self.buffers, batch, seed)
            )
            return losses.sum(), buffers

        gradients, buffers = torch.func.grad(total, has_aux=True)(self.weights)
        gradients = {name: g if self.exact else g.detach() for name, g in gradients.items()}
        return update.apply(self.weights, gradients, update.tensors, update.numbers), buffers


def _is_differentiated() -> bool:
    """`no_grad` does not turn forward mode off."""
    return torch.is_grad_enabled() or _torch.transformed()


def _gains_from_sparsity(inventory: Inventory, name: str, masks: Tensor) -> bool:
    """A derivative in the masks would need the pruned entries, so this is for plain training."""
    weight = inventory.parameters[name]
    return (
        not _is_differentiated()
        and isinstance(inventory.owners[name], nn.Linear)
        and masks.shape[1:] == weight.shape
        and weight.ndim == 2
        and weight.numel() >= _SMALLEST_SPARSE
        and policy.trains_sparse_weights(weight.device)
        and masks.device == weight.device
        and weight.dtype in (torch.float32, torch.float64)
        and autocast_dtype(weight.device) is None
        and max(int(mask.count_nonzero()) for mask in masks) <= _DENSEST_SPARSE * weight.numel()
    )


_OVER_LIMIT = (
    "Exact unrolling keeps the activations of every step, which passes memory_limit. "
    "Use checkpoint=True, first_order=True, or fewer sets a call."
)
