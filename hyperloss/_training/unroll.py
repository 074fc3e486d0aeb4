"""`unroll`: training K sets at once, differentiably."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import MasksLike, maskable, read_masks
from hyperloss._core.sets import SetsLike, unflattened
from hyperloss._engine.evaluator import Evaluator
from hyperloss._engine.losses import LossFn
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._engine.target import Target, evaluator_of
from hyperloss._training.batches import read_batches
from hyperloss._training.unrolling import Unrolling
from hyperloss.optim import Optimizer


def unroll(
    target: Target,
    sets: SetsLike,
    loss_fn: LossFn,
    batches: Iterable[Any],
    optimizer: Optimizer,
    *,
    masks: MasksLike | None = None,
    first_order: bool = False,
    checkpoint: bool = False,
) -> dict[str, Tensor]:
    """Train all K sets, one optimiser step a batch, and return the trained sets.

    The result is differentiable, exactly, in everything that it depends on: the starting sets,
    shared parameters, batches and hyper-parameters. Under `torch.no_grad()` this is plain training
    of K models, in constant memory. `sets` is left as it is; its buffers come back updated.

    >>> target = hl.Target(nn.Linear(1, 1, bias=False))
    >>> loss_fn = hl.supervised(F.mse_loss)
    >>> batch = (torch.ones(1), torch.ones(1))
    >>> optimizer = hl.optim.SGD(lr=torch.tensor([0.1, 0.5]))
    >>> hl.unroll(target, torch.zeros(2, 1), loss_fn, [batch], optimizer)
    {'weight': tensor([[[0.2000]],
    <BLANKLINE>
            [[1.0000]]])}

    Args:
        target: The module. Only its selected parameters are trained. Without a `select`, those
            with `requires_grad=False` are left alone, unless all are frozen.
        sets: Where each set starts.
        loss_fn: `loss_fn(model, *batch)`, a scalar.
        batches: Any iterable. A batch that is not a tuple or list is passed as one argument.
            Mark tensors with `PerSet` to give each set its own data.
        optimizer: One from `hyperloss.optim`.
        masks: K masks, to train sparse networks: they multiply the starting sets and every
            gradient.
        first_order: Treat the steps as constants, so that the result's derivative in the starting
            sets is the identity. This needs no second derivatives and keeps no activations.
        checkpoint: Keep the activations of only one step, and repeat each during backward. The
            gradients are the same.
    """
    evaluator = evaluator_of(target, "unroll")
    inventory, checked = evaluator.read(sets)
    start = unflattened(checked.tensors, target.layout)
    start = {name: value.to(inventory.tensors[name].dtype) for name, value in start.items()}
    named = {} if masks is None else _read_masks(masks, target, checked.count)
    options = named, first_order, checkpoint, _frozen(evaluator, inventory)
    run = Unrolling(evaluator, inventory, start, loss_fn, optimizer, *options)
    for batch in read_batches(batches, "batches"):
        run.step(batch, Seed())
    return {name: value for name, value in run.sets().items() if name in start}


def _frozen(evaluator: Evaluator, inventory: Inventory) -> set[str]:
    """The parameters that `requires_grad=False` keeps from being trained.

    A selection overrides the flags. A wholly frozen module is only a template for the sets.
    """
    frozen = {name for name, p in inventory.parameters.items() if not p.requires_grad}
    return set() if evaluator.has_selection or len(frozen) == len(inventory.parameters) else frozen


def _read_masks(masks: MasksLike, target: Target, count: int) -> dict[str, Tensor]:
    inventory = maskable(target.module)
    named, found = read_masks(masks, inventory)
    if found != count:
        raise ValueError(f"There are {found} masks, but {count} sets. Give one mask for each set.")
    if shared := [name for name in named if name not in target.layout.shapes]:
        raise ValueError(f"masks has {listing(shared)}, which this Target does not select.")
    return named
