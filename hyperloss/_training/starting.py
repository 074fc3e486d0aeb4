"""From the arguments of `Trainer` and `unroll` to a run."""

from collections.abc import Collection
from functools import partial

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import listing, warn
from hyperloss._core.factored import factors_of
from hyperloss._core.factors import part_label, weight_of
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import MasksLike, maskable, read_masks
from hyperloss._core.sets import SetsLike, in_parts, unflattened
from hyperloss._distributed.digest import Digest, digest
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import Evaluator, LossFn
from hyperloss._training import hyperparameters
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.members import Members
from hyperloss._training.run import Options, Run


def start_run(
    evaluator: Evaluator,
    sets: SetsLike,
    loss_fn: LossFn,
    optimizer: Optimizers,
    masks: MasksLike | None,
    options: Options,
    distributed: Distributed,
    factors: bool = True,
) -> Run:
    # A transform's tensors cannot be sent, so under one, each rank trains all the sets.
    ranks = Ranks(False if _torch.transformed() else distributed, evaluator.module)
    with ranks.together():
        _check_options(options)
        inventory, start = read_start(evaluator, sets)
        forms = {name: factors_of(value) for name, value in start.items()}
        start, bases = _trainable_parts(start, inventory, factors)
        if rewritten := [name for name in bases if (form := forms[name]) and form.is_rewritten]:
            warn(
                f"Arithmetic has changed the factors of {listing(rewritten)}, and the changed ones "
                "are trained, which are in their `.factors`. To choose what is trained, give it "
                "straight to `low_rank(weight, left, right)`, `scaled(weight, gates)` or "
                "`low_rank(scaled(weight, gates), left, right)`. Pass fixed gates as `masks`.",
                UserWarning,
            )
        members = Members(ranks, len(next(iter(start.values()))))
        named = {} if masks is None else _read_masks(masks, evaluator, members.total)
        ranks.agree("the start of training", partial(_describe, start | bases, named))
        options = options._replace(
            fixed=None if follows_requires_grad(evaluator, inventory) else ()
        )
        start, named = members.scatter(start), members.scatter(named)
        return Run(evaluator, inventory, start, loss_fn, optimizer, named, options, bases, members)


def _describe(start: dict[str, Tensor], masks: dict[str, Tensor]) -> Digest:
    labelled = {f"sets[{name!r}]": value for name, value in start.items()}
    return digest(labelled | {f"the mask for {name!r}": mask for name, mask in masks.items()})


def _check_options(options: Options) -> None:
    hyperparameters.check_clip_norm(options.clip_norm)
    if not (options.transform is None or callable(options.transform)):
        raise TypeError(
            "transform must be a function from a dict of gradients to another, "
            f"but got {type(options.transform).__name__}."
        )


def read_start(
    evaluator: Evaluator, sets: SetsLike, held: Collection[str] = ()
) -> tuple[Inventory, dict[str, Tensor]]:
    """What the module holds, and the sets by name, in its dtypes.

    Args:
        held: Settings that a run has, which stacked modules replace even if they all agree.
    """
    inventory, checked = evaluator.read(sets, held)
    named = unflattened(checked.tensors, evaluator.layout)
    own = inventory.tensors
    return inventory, {n: t.to(own[n].dtype) if n in own else t for n, t in named.items()}


def _trainable_parts(
    sets: dict[str, Tensor], inventory: Inventory, factors: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """As `in_parts`, but factored buffers are made dense, and without `factors` the weights too."""
    for name, value in sets.items():
        if (form := factors_of(value)) and (not factors or name in inventory.buffers):
            sets = sets | {name: form.dense()}
    parts, bases = in_parts(sets)
    if not any(weight_of(key) in inventory.parameters for key in parts):
        raise ValueError(
            "There is nothing to train: all the sets share every one of their weights."
        )
    return parts, bases


def check_same_parts(given: dict[str, Tensor], held: dict[str, Tensor]) -> None:
    """New sets for a run must have factors of the shapes that it holds."""
    for key in given | held:
        if (name := weight_of(key)) == key:
            continue
        if part_label(name, "mask") in held:
            raise ValueError(f"{name!r} is factored and has a mask, so it cannot be assigned.")
        new, old = (list(side[key].shape[1:]) if key in side else "none" for side in (given, held))
        if new != old:
            raise ValueError(
                f"The optimiser's state is for other factors: in each set, {key!r} has shape "
                f"{old}, but the new sets have {new}. Give the same form, or make a new Trainer."
            )


def follows_requires_grad(evaluator: Evaluator, inventory: Inventory) -> bool:
    """Whether `requires_grad=False` keeps a parameter from being trained.

    A selection overrides the flags. A wholly frozen module is only a template for the sets.
    """
    parameters = inventory.parameters.values()
    return not evaluator.has_selection and any(p.requires_grad for p in parameters)


def _read_masks(masks: MasksLike, evaluator: Evaluator, count: int) -> dict[str, Tensor]:
    named, found = read_masks(masks, maskable(evaluator.module))
    if found != count:
        raise ValueError(f"There are {found} masks, but {count} sets. Give one mask for each set.")
    if shared := [name for name in named if name not in evaluator.layout.shapes]:
        raise ValueError(f"masks has {listing(shared)}, which this Target does not select.")
    return named
