"""K sets in training, one differentiable step at a time."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.compact import Compact, Sparse, sparsify
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import spread
from hyperloss._core.sets import Sets
from hyperloss._engine.backward import per_tile
from hyperloss._engine.backward.recompute import Recomputer
from hyperloss._engine.call import Job
from hyperloss._engine.executors import tiled
from hyperloss._engine.executors.tile_plan import Plan
from hyperloss._engine.losses import LossFn, check_function
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._engine.target import Target
from hyperloss._torch.autocast import autocast_dtype
from hyperloss._training.batches import Batch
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


class _Progress(NamedTuple):
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]  # Those that were given, and any that the module writes to.
    states: dict[str, tuple[Tensor, ...]]  # The optimiser's.


class Unrolling:
    """K sets in training.

    Only the forward pass runs under vmap. Its gradient is taken outside, by ordinary autograd, so
    a step works for every model that the engine can run, set by set included.

    Args:
        masks: Factors for the start of some parameters.
        gating: Whether their gradients are multiplied by the masks too, by the masks as constants,
            or by nothing.
        fixed: The selected parameters that are not trained.
    """

    def __init__(
        self,
        target: Target,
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
        self.target, self.inventory, self.loss_fn = target, inventory, loss_fn
        self.optimizer, self.fixed = optimizer, fixed
        self.start = {name: start[name] for name in target.layout.shapes}
        self.gates: dict[str, Tensor] = {}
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
                self.gates[name] = gate if gating == "masks" else gate.detach()
        first = next(iter(self.start.values()))
        self.count = len(first)
        self.exact = torch.is_grad_enabled() and not first_order
        self.recomputer = Recomputer(first.device) if checkpoint and self.exact else None
        self.steps = 0
        self.now = _Progress(
            {name: w if self.exact else w.detach() for name, w in self.start.items()},
            {name: value.clone() for name, value in start.items() if name not in self.start},
            dict.fromkeys(self.start, ()),
        )

    def sets(self) -> dict[str, Tensor]:
        tensors = self._tensors()
        return tensors | {name: form.dense() for name, form in self._compact(tensors).items()}

    def _compact(self, tensors: dict[str, Tensor]) -> dict[str, Compact]:
        return {name: form._replace(values=tensors[name]) for name, form in self.sparse.items()}

    def _tensors(self) -> dict[str, Tensor]:
        weights = dict(self.now.weights)
        if torch.is_grad_enabled() and not self.exact:
            for name, start in self.start.items():
                if start.requires_grad or _torch.transformed():
                    weights[name] = weights[name] + (start - start.detach())
        return weights | self.now.buffers

    def losses(self, batch: Batch, seed: Seed) -> Tensor:
        """Of the sets as they are now."""
        job, recording = self.job(self._tensors(), batch, seed), torch.is_grad_enabled()
        with torch.enable_grad():  # The loss may take derivatives of its own.
            losses = self.target._runner.evaluate(job)[0]
        return losses if recording else losses.detach()

    def plan(self, batch: Batch) -> Plan:
        """How the engine would run a step."""
        weights = {name: w.detach().requires_grad_() for name, w in self.now.weights.items()}
        with torch.enable_grad():
            return self.target._runner.plan(self.job(weights | self.now.buffers, batch, Seed(0)))

    def job(self, tensors: dict[str, Tensor], batch: Batch, seed: Seed) -> Job:
        dense = {name: value for name, value in tensors.items() if name not in self.sparse}
        sets = Sets(self.count, dense, compact=self._compact(tensors))
        return self.target._job(self.inventory, sets, self.loss_fn, batch, {}, True, seed)

    def step(self, batch: Batch, seed: Seed) -> None:
        optimizer = self.optimizer._at(self.steps, self.count)
        if _torch.transformed():
            self.now = self._update(self.now, optimizer, *self._transformed_gradients(batch, seed))
        else:
            self.now = self._step(self.now, optimizer, batch, seed)
        self.steps += 1

    def _step(self, now: _Progress, optimizer: Optimizer, batch: Batch, seed: Seed) -> _Progress:
        recording, runner = torch.is_grad_enabled(), self.target._runner
        tracked = self.exact and any(weight.requires_grad for weight in now.weights.values())

        def advance(job: Job, plan: Plan) -> _Progress:
            losses, buffers = (
                tiled.run(job, plan, "keep") if self.exact else runner.execute(job, plan)
            )
            wanted = {name: handles[name] for name in handles if name not in self.fixed}
            # If nothing outside wants a gradient, a graph would only pile up.
            graph = tracked or (
                self.exact and not per_tile.ends_at(per_tile.graph(losses), wanted.values())
            )
            gradients = differentiate(losses, wanted, graph)
            with torch.set_grad_enabled(recording):
                return self._update(now, optimizer, gradients, buffers)

        def work(plan: Plan) -> _Progress:
            if self.recomputer is None:
                limited = self.exact and runner.limit is not None
                if limited and plan.exceeds_limit(self.count * (self.steps + 1)):
                    runner.warn_once("unroll", _OVER_LIMIT)
                return advance(job, plan)
            first, later = partial(advance, job, plan), partial(advance, job.for_later(), plan)
            return self.recomputer.run(first, later, lambda new: new.weights.values())

        with torch.enable_grad():
            # A view keeps the derivative partial, if `loss_fn` also closes over the same tensor.
            handles = {
                name: w.view_as(w) if self.exact and w.requires_grad else w.detach()
                for name, w in now.weights.items()
            }
            for name, handle in handles.items():
                if name not in self.fixed:
                    handle.requires_grad_()
            job = self.job(handles | now.buffers, batch, seed)
            return runner.run(job, work)

    def _transformed_gradients(
        self, batch: Batch, seed: Seed
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Under the user's own `torch.func` transform, where autograd is not available."""

        def total(weights: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            job = self.job(weights | self.now.buffers, batch, seed)
            losses, buffers = self.target._runner.evaluate(job)
            return losses.sum(), buffers

        gradients, buffers = torch.func.grad(total, has_aux=True)(self.now.weights)
        trained = {name: g for name, g in gradients.items() if name not in self.fixed}
        return {name: g if self.exact else g.detach() for name, g in trained.items()}, buffers

    def _update(
        self,
        now: _Progress,
        optimizer: Optimizer,
        gradients: dict[str, Tensor],
        buffers: dict[str, Tensor],
    ) -> _Progress:
        weights, states = dict(now.weights), dict(now.states)
        for name, gradient in gradients.items():
            weights[name], states[name] = optimizer._step(
                weights[name], gradient, states[name], self.gates.get(name)
            )
        return _Progress(weights, now.buffers | buffers, states)


def _gains_from_sparsity(inventory: Inventory, name: str, masks: Tensor) -> bool:
    """A derivative in the masks would need the pruned entries, so this is for plain training."""
    weight = inventory.parameters[name]
    return (
        not (torch.is_grad_enabled() or _torch.transformed())
        and isinstance(inventory.owners[name], nn.Linear)
        and masks.shape[1:] == weight.shape
        and weight.ndim == 2
        and weight.numel() >= _SMALLEST_SPARSE
        and weight.is_cpu
        and masks.is_cpu
        and weight.dtype in (torch.float32, torch.float64)
        and autocast_dtype(weight.device) is None
        and max(int(mask.count_nonzero()) for mask in masks) <= _DENSEST_SPARSE * weight.numel()
    )


_OVER_LIMIT = (
    "Exact unrolling keeps the activations of every step, which passes memory_limit. "
    "Use checkpoint=True, first_order=True, or fewer sets a call."
)


def differentiate(
    losses: Tensor, inputs: Mapping[str, Tensor], graph: bool = False
) -> dict[str, Tensor]:
    """Each set's gradient. Like `torch.optim`, this skips inputs that the loss does not use."""
    if inputs and not losses.requires_grad:
        raise ValueError(
            "The loss does not depend on the parameters. loss_fn must use the `model` that it is "
            "given, without `detach`, `no_grad` or `torch.tensor(...)`."
        )
    return per_tile.gradients_of(losses, inputs, graph) if inputs else {}
