"""`find_mask`: from a module and some data to a mask."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, cast

import torch
from torch import nn

from hyperloss._core.errors import check_count, listing, suggestion
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import Mask, maskable, pruned_names
from hyperloss._core.selection import Selection, select_names
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine.losses import LossFn
from hyperloss._engine.target import Backend
from hyperloss._io.progress import progress_bar
from hyperloss._io.storage import PathLike
from hyperloss._training.batches import Stream
from hyperloss._training.hyperparameters import check_optimizer, for_rows
from hyperloss._training.unrolling import check_training
from hyperloss.optim import SGD, Optimizer
from hyperloss.pruning._checkpoint import Checkpoint
from hyperloss.pruning._criteria import CRITERIA, ByCriterion
from hyperloss.pruning._patterns import NOfM, Pattern, make_pattern
from hyperloss.pruning._problem import Problem
from hyperloss.pruning._scorer import Scorer, describe
from hyperloss.pruning._search import search

_SEARCH_ROUNDS = 60
_DENSE_BY_DEFAULT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def find_mask(
    module: nn.Module,
    loss_fn: LossFn | None,
    loader: Iterable[Any] | None,
    sparsity: float | Sequence[float] | None,
    method: str = "search",
    *,
    pattern: str = "global",
    select: Selection = None,
    exclude: Selection = None,
    optimizer: Optimizer | None = None,
    steps: int = 3,
    rounds: int | None = None,
    population: int = 4,
    trial_steps: int = 100,
    seed: int | None = None,
    checkpoint_path: PathLike | None = None,
    backend: Backend = "auto",
    memory_limit: float | str | None = None,
    distributed: Distributed = False,
    progress: bool = True,
) -> Any:
    """Find which weights of `module` to keep, for training from its present weights.

    Returns name -> bool tensor, True to keep; for a list of sparsities, a list of such masks. The
    module is not changed: pass the result to `apply_mask`.

    >>> mask = hl.pruning.find_mask(nn.Linear(10, 10), None, None, 0.9, method="magnitude")
    >>> int(mask["weight"].sum())
    10

    Args:
        module: The network, in the train or eval mode in which it is to be judged.
        loss_fn: `loss_fn(model, *batch)`, a scalar. "magnitude", "random" and "synflow" need none.
        loader: Any iterable of batches, which is read again if it runs out. "magnitude" and
            "random" need none.
        sparsity: The share to prune, from 0 up to but not including 1, or a list of them. It may
            be None for an N:M pattern.
        method: "search", "prospr", "snip", "grasp", "synflow", "force", "iterative_snip",
            "magnitude" or "random".
        pattern: "global" keeps exactly `round((1 - sparsity) * n)` weights in all, and "layer" in
            each layer. "2:4" and the like keep N of every M inputs. "units" prunes that share of
            each layer's output units or channels, with their biases. No layer is emptied.
        select: Which weights to prune, as for `Target`; only those with two or more axes count.
            None is all but embeddings and norms, and for "units" all but the last layer too.
        exclude: Which of those to leave dense.
        optimizer: For the steps of "search", by default `SGD(0.05, momentum=0.9)`, and of
            "prospr", by default `SGD(0.1)`.
        steps: How many steps a meta-gradient looks ahead.
        rounds: In how many rounds to reach the sparsity. Each method has its own default.
        population: How many candidates "search" keeps for each sparsity.
        trial_steps: For how many steps "search" trains candidates to judge them.
        seed: Makes the result repeatable, a DataLoader's shuffling included, and leaves torch's
            random state as it was.
        checkpoint_path: A file to save to after every round. If it exists, the same call resumes
            from there, to the mask that it would have found without the interruption.
        backend: As for `Target`.
        memory_limit: As for `score_masks`.
        distributed: True, or a process group, splits the candidates over the ranks. Methods other
            than "search" have one candidate for each sparsity.
        progress: Whether to show a progress bar once the work has lasted two seconds.
    """
    with Ranks(distributed, module).together() as ranks:
        if method != "search" and method not in CRITERIA:
            raise ValueError(
                f"There is no method {method!r}. {suggestion(method, ['search', *CRITERIA])}"
            )
        criterion = CRITERIA.get(method)
        if rounds is None:
            rounds = criterion.rounds if criterion else _SEARCH_ROUNDS
        check_count("rounds", rounds, 1)
        check_count("steps", steps, 0)
        check_count("population", population, 1)
        check_count("trial_steps", trial_steps, 0)
        if optimizer is None:
            optimizer = SGD(0.1) if criterion else SGD(0.05, momentum=0.9)
        loss_fn = cast(LossFn, loss_fn)  # None only for the methods that never call it.
        check_optimizer(optimizer)
        if criterion is None or criterion.uses_loss:
            check_training(loss_fn, optimizer)

        inventory = maskable(module)
        names = _prunable(inventory, select, exclude, keep_last=pattern == "units")
        structure = make_pattern(pattern, inventory, names)
        sparsities, several = _read_sparsities(sparsity, structure)
        device = inventory.parameters[names[0]].device
        scorer = Scorer(module, names, loss_fn, backend, memory_limit)
        stream = Stream(loader, device, ranks)
        count = len(sparsities) * (1 if criterion else population)
        settings: dict[str, Any] = {"method": method, "sparsity": sparsities, "pattern": pattern}
        settings |= {"rounds": rounds, "steps": steps, "population": population}
        settings |= {"trial_steps": trial_steps, "seed": seed, "the selection": names}
        make_digest = partial(digest, settings | describe(inventory, optimizer))
        ranks.agree("find_mask", make_digest)

        with (
            _seeded(seed, device),
            torch.enable_grad(),
            progress_bar(method, rounds, progress and ranks.rank == 0) as bar,
        ):
            saved = None
            if checkpoint_path is not None:
                saved = Checkpoint(checkpoint_path, make_digest(), stream, ranks)
            local = for_rows(optimizer, ranks.rows(count), count)
            allowed = _allowed(inventory, names)
            problem = Problem(
                scorer, stream, structure, allowed, local, steps, rounds, bar, ranks, saved
            )
            if criterion is None:
                found = search(problem, sparsities, population, trial_steps)
            else:
                kept = problem.prune(sparsities, ByCriterion(criterion, problem))
                found = ranks.gather(kept, count)

    originals = pruned_names(inventory)
    masks = [
        structure.complete({n: found[n][k].clone() for n in names}) for k in range(len(sparsities))
    ]
    masks = [{originals.get(name, name): kept for name, kept in mask.items()} for mask in masks]
    return masks if several else masks[0]


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices, enabled=seed is not None):
        if seed is not None:
            (torch.manual_seed if devices else torch.default_generator.manual_seed)(seed)
        yield


def _allowed(inventory: Inventory, names: list[str]) -> Mask:
    """The entries that are not pruned already."""
    original_names = pruned_names(inventory)
    return {
        name: inventory.tensors[inventory.aliases[f"{original_names[name]}_mask"]] != 0
        if name in original_names
        else torch.ones_like(inventory.parameters[name], dtype=torch.bool)
        for name in names
    }


def _prunable(
    inventory: Inventory, select: Selection, exclude: Selection, keep_last: bool
) -> list[str]:
    names = [n for n in select_names(inventory, select) if inventory.parameters[n].ndim >= 2]
    if select is None:
        dense = select_names(inventory, _DENSE_BY_DEFAULT)
        names = [name for name in names if name not in dense]
        names = names[:-1] if keep_last else names
    if exclude is not None:
        excluded = select_names(inventory, exclude, "exclude")
        names = [name for name in names if name not in excluded]
    if not names:
        raise ValueError(
            "There is nothing to prune: no weight with two or more axes is selected and not "
            f"excluded. The module has {listing(inventory.parameters) or 'no parameters'}."
        )
    return names


def _read_sparsities(sparsity: Any, pattern: Pattern) -> tuple[list[float], bool]:
    """The sparsities, and whether they came as a list."""
    if sparsity is None and isinstance(pattern, NOfM):
        return [pattern.sparsity], False
    given = sparsity.tolist() if hasattr(sparsity, "tolist") else sparsity
    several = isinstance(given, Sequence) and not isinstance(given, str)
    values = list(given) if several else [given]
    if not values:
        raise ValueError("sparsity is an empty list.")
    for value in values:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"sparsity must be a number such as 0.98, but got {value!r}.")
        if not 0 <= (share := float(value)) < 1:
            fix = f" For {share:g}%, pass {share / 100:g}." if 1 < share < 100 else ""
            raise ValueError(
                f"sparsity is the share of weights to prune, from 0 to below 1, "
                f"but got {value}.{fix}"
            )
        pattern.check(share)
    return [float(value) for value in values], several
