"""Scoring many masks at once by training each for a few steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hyperloss._batches import Batch, describe_batches, read_batches
from hyperloss._digest import digest
from hyperloss._engine import structure
from hyperloss._engine.arguments import PerSet
from hyperloss._engine.draws import Seed
from hyperloss._engine.losses import LossFn
from hyperloss._engine.target import Backend, Target
from hyperloss._errors import check_choice, listing, warn
from hyperloss._inventory import Inventory
from hyperloss._masks import Mask, MasksLike, maskable, read_masks, spread
from hyperloss._progress import progress_bar
from hyperloss._ranks import Distributed, Ranks
from hyperloss._unroll import Unrolling, check_training, differentiate
from hyperloss.optim import Optimizer

# Without a memory_limit, a tile of candidates keeps about this much for its meta-gradient at most.
_DEFAULT_BYTES = 2**30
# An exact step keeps its forward and backward, which is about this many times a plain call's bytes.
_STEP_FACTOR = 3
# The most copies of the weights that a step holds at once, with gradients, gates and Adam's state.
_COPIES = 14


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """What `score_masks` found for K candidates.

    Attributes:
        losses: `[K]`, each candidate's loss on the last batch, after its steps.
        gradients: name -> `[K, ...]`, the signed derivative of that loss in the mask. None with
            `gradients=False`.
    """

    losses: Tensor
    gradients: Mask | None

    @cached_property
    def saliency(self) -> Mask | None:
        """The absolute value of `gradients`."""
        if self.gradients is None:
            return None
        return {name: gradient.abs() for name, gradient in self.gradients.items()}

    @property
    def diverged(self) -> Tensor:
        """`[K]`, True where the loss is not finite."""
        return ~self.losses.isfinite()

    @property
    def ranking(self) -> Tensor:
        """The candidates' indices from best to worst, with those that diverged last."""
        return self.losses.masked_fill(self.diverged, torch.inf).argsort(stable=True)

    @property
    def best(self) -> int:
        """The index of the lowest finite loss."""
        if self.diverged.all():
            raise ValueError("Every candidate diverged, so none is best. Lower the learning rate.")
        return int(self.ranking[0])

    def __repr__(self) -> str:
        count, diverged = len(self.losses), int(self.diverged.sum())
        best = "" if diverged == count else f", best={self.best} at {self.losses[self.best]:.4g}"
        return f"Scores({count} candidates{best}, {diverged} diverged)"


def score_masks(
    module: nn.Module,
    masks: MasksLike,
    loss_fn: LossFn,
    batches: Iterable[Any],
    optimizer: Optimizer,
    *,
    masking: Literal["every_step", "first_step"] = "every_step",
    first_order: bool = False,
    gradients: bool = True,
    checkpoint: bool = False,
    backend: Backend = "auto",
    memory_limit: float | str | None = None,
    distributed: Distributed = False,
    progress: bool = True,
) -> Scores:
    """Train the module briefly under each of K masks; report the losses and their meta-gradients.

    Each candidate starts from the module's weights times its mask, and takes one step on each
    batch but the last, which gives its loss. All see the same batches and dropout draws. With an
    all-ones mask the saliency is that of ProsPr (Alizadeh et al. 2022, arXiv:2202.08132), and with
    a single batch that of SNIP. The module is not changed.

    >>> module = nn.Linear(2, 1, bias=False)
    >>> masks = {"weight": torch.tensor([[[True, False]], [[False, True]]])}
    >>> x = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    >>> batches = [(x, 3 * x[:, 1:])] * 6  # Only the second input matters.
    >>> loss_fn = hl.supervised(nn.MSELoss())
    >>> hl.pruning.score_masks(module, masks, loss_fn, batches, hl.optim.SGD(0.2)).best
    1

    Args:
        module: The network, in the train or eval mode in which it is to be judged.
        masks: name -> `[K, *shape]`, bool or float, or a list of K masks. An axis may be shorter
            than the parameter's by a whole factor; an entry then covers a block, such as a unit,
            a channel or an attention head.
        loss_fn: `loss_fn(model, *batch)`, a scalar.
        batches: A finite iterable, as for `unroll`.
        optimizer: One from `hyperloss.optim`. It trains every parameter that requires gradients.
        masking: "every_step" masks each gradient too, so that a candidate stays sparse.
            "first_step" masks only the starting weights, which then regrow.
        first_order: Give `weight * gradient of the last loss`, instead of the exact meta-gradient.
        gradients: False gives the losses only, for any number of steps in constant memory.
        checkpoint: Keep the activations of only one step, as for `unroll`.
        backend: As for `Target`.
        memory_limit: A bound on the working memory, beside the masks and the results.
        distributed: True, or a process group, splits the candidates over the ranks. Each gets all
            the results, so with `gradients=False` only K numbers travel.
        progress: Whether to show a progress bar once the work has lasted two seconds.
    """
    with Ranks(distributed, module).together() as ranks:
        check_choice("masking", masking, ("every_step", "first_step"))
        check_training(loss_fn, optimizer)
        inventory = maskable(module)
        named, count = read_masks(masks, inventory)
        scorer, data = Scorer(module, named, loss_fn, backend, memory_limit), _read_all(batches)
        job: dict[str, Any] = {f"the mask for {name!r}": mask for name, mask in named.items()}
        job |= {"masking": masking, "first_order": first_order, "gradients": gradients}
        job |= describe(inventory, optimizer)
        ranks.agree("score_masks", lambda: digest(job | describe_batches(data)))
        rows = ranks.rows(count)
        own = scorer.score(
            {name: mask[rows] for name, mask in named.items()},
            data,
            optimizer._for_rows(rows, count),
            every_step=masking == "every_step",
            first_order=first_order,
            gradients=gradients,
            checkpoint=checkpoint,
            progress=progress and ranks.rank == 0,
        )
        losses = ranks.gather({"losses": own.losses}, count)["losses"]
        scores = Scores(losses, own.gradients and ranks.gather(own.gradients, count))
    if scores.diverged.any():
        diverged = scores.diverged.nonzero()[:, 0].tolist()
        warn(
            f"The loss is not finite for candidates {listing(diverged)}. "
            "They are marked in `diverged`, and are never `best`.",
            RuntimeWarning,
        )
    if scores.gradients is None:
        return scores
    given = masks if isinstance(masks, Mapping) else masks[0]
    return Scores(
        scores.losses, {name: scores.gradients[inventory.aliases[name]] for name in given}
    )


def describe(inventory: Inventory, optimizer: Optimizer) -> dict[str, Any]:
    """What training starts from, for a `digest`."""
    tensors = {f"the module's {name!r}": tensor for name, tensor in inventory.tensors.items()}
    return tensors | {"train mode": inventory.root.training} | optimizer._described()


def _read_all(batches: Iterable[Any]) -> list[Batch]:
    found = list(read_batches(batches, "batches"))
    if not found:
        raise ValueError("batches is empty, but the last batch is needed to give the loss.")
    if any(isinstance(leaf, PerSet) for leaf in structure.flatten(found)[0]):
        raise TypeError("All candidates see the same batches, so these cannot hold a PerSet.")
    return found


class Scorer:
    """Scores masks over the named parameters of one module."""

    def __init__(
        self,
        module: nn.Module,
        masked: Iterable[str],
        loss_fn: LossFn,
        backend: Backend,
        memory_limit: float | str | None,
    ) -> None:
        self.inventory = maskable(module)
        self.loss_fn = loss_fn
        parameters = self.inventory.parameters
        self.fixed = {name for name in masked if not parameters[name].requires_grad}
        chosen = {n: p for n, p in parameters.items() if p.requires_grad or n in self.fixed}
        self.weights = {name: parameter.detach() for name, parameter in chosen.items()}
        self.target = Target(
            module,
            list(chosen.values()),
            randomness="same",
            backend=backend,
            memory_limit=memory_limit,
        )
        self.target._runner = self.target._runner.kept_for(module)

    def start(self, masks: Mask) -> Mask:
        """Sets of the module's weights, masked."""
        sets = self._repeated(masks)
        return sets | {n: sets[n] * spread(mask, self.weights[n]) for n, mask in masks.items()}

    def train(
        self,
        masks: Mask,
        optimizer: Optimizer,
        weights: Mask | None = None,
        *,
        every_step: bool = True,
        first_order: bool = False,
        checkpoint: bool = False,
    ) -> Unrolling:
        """From the module's weights, unless `[K, ...]` others are given."""
        start = weights or self._repeated(masks)
        gating: Any = "constants" if every_step else "none"
        options = (masks, first_order, checkpoint, self.fixed, gating)
        return Unrolling(self.target, self.inventory, start, self.loss_fn, optimizer, *options)

    def score(
        self,
        masks: Mask,
        batches: list[Batch],
        optimizer: Optimizer,
        weights: Mask | None = None,
        *,
        every_step: bool = True,
        first_order: bool = False,
        gradients: bool = True,
        checkpoint: bool = False,
        progress: bool = False,
    ) -> Scores:
        """Each tile of candidates takes all its steps, and its meta-gradient, before the next."""
        count = len(next(iter(masks.values())))
        seeds = [Seed() for _ in batches]
        kept = 0 if first_order or not gradients else len(batches) - 1
        losses = []
        found = {n: self.weights[n].new_empty(m.shape) for n, m in masks.items() if gradients}
        with torch.set_grad_enabled(gradients):
            tiles = self._tiles(masks, batches[0], optimizer, kept, checkpoint, every_step)
        bar = progress_bar("scoring", len(tiles) * len(batches), progress)
        with bar, torch.set_grad_enabled(gradients):
            for rows in tiles:
                copies = {name: mask[rows].detach() for name, mask in masks.items()}
                if gradients:
                    copies = {n: m.to(self.weights[n]).requires_grad_() for n, m in copies.items()}
                run = self.train(
                    copies,
                    optimizer._for_rows(rows, count),
                    weights and {name: weight[rows] for name, weight in weights.items()},
                    every_step=every_step,
                    first_order=first_order,
                    checkpoint=checkpoint,
                )
                for batch, seed in zip(batches[:-1], seeds, strict=False):
                    run.step(batch, seed)
                    bar.update()
                loss = run.losses(batches[-1], seeds[-1])
                slopes = differentiate(loss, copies if gradients else {})
                for name, home in found.items():
                    home[rows] = slopes.get(name, 0)
                losses.append(loss.detach())
                bar.update()
        return Scores(torch.cat(losses), found if gradients else None)

    def _repeated(self, masks: Mask) -> Mask:
        count = len(next(iter(masks.values())))
        return {name: w.expand(count, *w.shape) for name, w in self.weights.items()}

    def _tiles(
        self,
        masks: Mask,
        batch: Batch,
        optimizer: Optimizer,
        steps: int,
        checkpoint: bool,
        every_step: bool,
    ) -> list[slice]:
        """Runs of candidates that suit the engine, and whose `steps` exact steps fit in memory."""
        count = len(next(iter(masks.values())))
        first = {name: mask[:2].detach() for name, mask in masks.items()}
        plan = self.train(first, optimizer, every_step=every_step).plan(batch)
        own = sum(weight.nbytes for weight in self.weights.values())
        live = min(steps, 1) if checkpoint else steps
        needed = (_STEP_FACTOR * live + 1) * plan.set_bytes + _COPIES * (steps + 1) * own
        size = max(min(plan.tile or count, (plan.limit or _DEFAULT_BYTES) // needed), 1)
        return [slice(sets.start, sets.stop) for sets in replace(plan, tile=size).tiles(count)]
