"""Training candidates in tiles, for `score_masks` and for every method of finding a mask."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hyperloss._core.factors import gated_axis, spread
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import Mask, maskable
from hyperloss._core.numerics import at_least_float32
from hyperloss._engine import (
    Backend,
    LossFn,
    Seed,
    Target,
    TilePlan,
    as_leaf,
    attach,
    differentiate,
    evaluator_of,
    warn_of_no_gradients,
)
from hyperloss._io.progress import progress_bar
from hyperloss._training import hyperparameters
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.run import Options, Run
from hyperloss._training.uneven import column
from hyperloss.pruning._scores import Scores

# Without a memory_limit, a tile of candidates keeps about this much for its meta-gradient at most.
_DEFAULT_BYTES = 2**30
# An exact step keeps its forward and backward, which is about this many times a plain call's bytes.
_STEP_FACTOR = 3
# The most copies of the weights that a step holds at once, with gradients, gates and Adam's state.
_COPIES = 14
_DENSE_COPIES = 3  # Even if the weights are lists: the masks as floats, and their gradients.
# With fewer weights than this to share, a copy for each candidate is faster.
_FEWEST_SHARED = 100_000


class Scorer:
    """Scores masks over the named parameters of one module.

    Args:
        is_repeatable: As in `Planner`. A search needs it, to end the same if it is resumed.
    """

    def __init__(
        self,
        module: nn.Module,
        masked: Iterable[str],
        loss_fn: LossFn,
        backend: Backend,
        memory_limit: float | str | None,
        is_repeatable: bool = True,
    ) -> None:
        self.inventory = maskable(module)
        self.loss_fn = loss_fn
        parameters = self.inventory.parameters
        self.fixed = {name for name in masked if not parameters[name].requires_grad}
        chosen = {n: p for n, p in parameters.items() if p.requires_grad or n in self.fixed}
        self.weights = {name: parameter.detach() for name, parameter in chosen.items()}
        evaluator = evaluator_of(
            Target(
                module,
                list(chosen.values()),
                randomness="same",
                backend=backend,
                memory_limit=memory_limit,
            ),
            "Scorer",
        )
        evaluator.planner.is_repeatable = is_repeatable
        self.evaluator = evaluator._replace(planner=evaluator.planner.kept_for(module))

    def start(self, masks: Mask) -> Mask:
        """Sets of the module's weights, masked."""
        sets = self._repeated(masks)
        return sets | {n: sets[n] * spread(mask, self.weights[n]) for n, mask in masks.items()}

    def train(
        self,
        masks: Mask,
        optimizer: Optimizers,
        weights: Mask | None = None,
        *,
        every_step: bool = True,
        first_order: bool = False,
        checkpoint: bool = False,
        snapshots: int | None = None,
        steps: int = 0,
        kept_only: bool = False,
        fixed: Collection[str] | None = None,
        shared: Collection[str] = (),
    ) -> Run:
        """From the module's weights, unless `[K, ...]` others are given.

        The `fixed` weights are not trained. By default they are the frozen ones. Of those that are
        also `shared`, all candidates read the module's own values.
        """
        bases = {name: self.weights[name] for name in shared}
        start = {n: w for n, w in (weights or self._repeated(masks)).items() if n not in bases}
        gating: Any = "constants" if every_step else "none"
        options = Options(
            first_order,
            checkpoint,
            snapshots,
            expected_steps=steps,
            fixed=self.fixed if fixed is None else fixed,
            gating=gating,
            kept_only=kept_only,
        )
        return Run(
            self.evaluator, self.inventory, start, self.loss_fn, optimizer, masks, options, bases
        )

    def score(
        self,
        masks: Mask,
        batches: list[Batch],
        optimizer: Optimizers,
        weights: Mask | None = None,
        *,
        every_step: bool = True,
        first_order: bool = False,
        gradients: bool | Literal["kept"] = True,
        checkpoint: bool = False,
        snapshots: int | None = None,
        progress: bool = False,
        judged: int = 1,
    ) -> Scores:
        """Each tile of candidates takes all its steps, and its meta-gradient, before the next.

        The last `judged` batches give the loss, and each of the others a step.
        """
        count, steps = len(next(iter(masks.values()))), len(batches) - judged
        seeds = [Seed() for _ in batches]
        kept = 0 if first_order or not gradients else steps
        losses = []
        like = {name: self.weights[name].real for name in masks if gradients}  # A mask is real.
        found = {name: weight.new_empty(masks[name].shape) for name, weight in like.items()}
        live = min(kept, 1) if checkpoint or snapshots else kept

        fixed = self.fixed if steps else self.weights.keys()
        shared = [] if weights else self._shared(masks, fixed)

        def start(rows: slice) -> tuple[Mask, Run]:
            copies = {name: mask[rows].detach() for name, mask in masks.items()}
            if gradients:
                copies = {n: m.to(like[n]).requires_grad_() for n, m in copies.items()}
            return copies, self.train(
                copies,
                hyperparameters.for_rows(optimizer, rows, count),
                weights and {name: weight[rows] for name, weight in weights.items()},
                every_step=every_step,
                first_order=first_order,
                checkpoint=checkpoint,
                snapshots=snapshots,
                steps=steps,
                kept_only=gradients == "kept",
                fixed=fixed,
                shared=shared,
            )

        with torch.set_grad_enabled(bool(gradients)):
            trial = start(slice(0, 2))[1]
            tiles = self._tiles(
                count, trial, batches[: steps + 1], live, min(kept, snapshots or kept)
            )
        bar = progress_bar("scoring", len(tiles) * len(batches), progress)
        with bar, torch.set_grad_enabled(bool(gradients)):
            for rows in tiles:
                copies, run = start(rows)
                if judged == 1:  # The engine may take the steps and the loss in one launch.
                    loss = run.train(batches, seeds, ends_in_loss=True, progress=bar.update)
                else:
                    run.train(batches[:steps], seeds, progress=bar.update)
                    loss = _mean_losses(run, batches[steps:], seeds[steps:], bar)
                meta_gradients = differentiate(loss, copies if gradients else {})
                if gradients and not meta_gradients:
                    warn_of_no_gradients("masked weights")
                if gradients == "kept":
                    for name, gradient in meta_gradients.items():
                        meta_gradients[name] = gradient.where(masks[name][rows].bool(), 0)
                for name, buffer in found.items():
                    if len(tiles) == 1 and name in meta_gradients:
                        found[name] = meta_gradients[name].contiguous()
                    else:
                        buffer[rows] = meta_gradients.get(name, 0)
                losses.append(loss.detach())
        return Scores(torch.cat(losses), found if gradients else None)

    def _shared(self, masks: Mask, fixed: Collection[str]) -> list[str]:
        """The weights that no step changes, and whose mask, if any, can act on activations."""
        whole = {name for name, mask in masks.items() if gated_axis(mask.shape[1:]) is None}
        shared = [name for name in self.weights if name in fixed and name not in whole]
        return shared if sum(self.weights[n].numel() for n in shared) >= _FEWEST_SHARED else []

    def _repeated(self, masks: Mask) -> Mask:
        count = len(next(iter(masks.values())))
        return {name: w.expand(count, *w.shape) for name, w in self.weights.items()}

    def _tiles(
        self, count: int, trial: Run, batches: list[Batch], live: int, held: int
    ) -> list[slice]:
        """Runs of candidates that suit the engine, and fit in memory.

        Each keeps the activations of `live` exact steps, and the states of `held` ones.
        """
        plan, bases = trial.plan(batches), trial.setup.bases
        size = min(
            plan.tile or count, room_for(plan) // bytes_per_candidate(plan, trial, live, held)
        )
        keeps_nothing = not torch.is_grad_enabled() or (plan.per_tile and not held)
        if bases and keeps_nothing and not (trial.setup.trained or plan.limit):
            # In one call, the first layers run once for all.
            size = _DEFAULT_BYTES // _bytes_of_states(trial, held)
        size = max(min(size, count), 1)
        return [slice(sets.start, sets.stop) for sets in replace(plan, tile=size).tiles(count)]


def _mean_losses(run: Run, batches: list[Batch], seeds: list[Seed], bar: Any) -> Tensor:
    """The mean over the batches. Each is differentiated at once, so no activations add up."""
    weights, judge = run.setup.weights(run.state), run.fork()
    tracked = {name: weight for name, weight in weights.items() if weight.requires_grad}
    leaves = {name: as_leaf(weight) for name, weight in tracked.items() if torch.is_grad_enabled()}
    judge.state = run.state._replace(weights=weights | leaves, starts={})
    losses, sums = [], dict[str, Tensor]()
    for batch, seed in zip(batches, seeds, strict=True):
        loss = judge.losses(batch, seed)
        for name, gradient in differentiate(loss, leaves).items():
            sums[name] = at_least_float32(gradient) + sums.get(name, 0)
        losses.append(loss.detach())
        bar.update(1)
    means = [(total / len(batches)).to(tracked[name].dtype) for name, total in sums.items()]

    def backward(node: Any, saved: Any, grad_outputs: Any) -> list[Tensor]:
        return [mean * column(grad_outputs[0], mean) for mean in means]

    mean_loss = torch.stack(losses).mean(0)
    return attach([mean_loss], [tracked[name] for name in sums], backward)[0] if sums else mean_loss


def room_for(plan: TilePlan) -> int:
    """The bytes that a tile of candidates may take."""
    return plan.limit or _DEFAULT_BYTES


def bytes_per_candidate(plan: TilePlan, run: Run, live: int, held: int) -> int:
    """With the activations of `live` exact steps, and the states of `held` ones."""
    return (_STEP_FACTOR * live + 1) * plan.set_bytes + _bytes_of_states(run, held)


def _bytes_of_states(run: Run, held: int) -> int:
    weights, parameters = run.state.weights, run.inventory.parameters
    whole = sum(parameters[name].nbytes for name in weights if name in parameters)
    own = sum(rows[0].nbytes for rows in weights.values())
    return _COPIES * (held + 1) * own + _DENSE_COPIES * whole


def describe(inventory: Inventory, optimizer: Optimizers) -> dict[str, Any]:
    """What training starts from, for a `digest`."""
    tensors = {f"the module's {name!r}": tensor for name, tensor in inventory.tensors.items()}
    return tensors | {"train mode": inventory.root.training} | hyperparameters.describe(optimizer)
