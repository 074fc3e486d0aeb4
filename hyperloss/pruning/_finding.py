"""`find_mask`: from a module and some data to a mask."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._core.masks import Mask, maskable, unpruned_entries, with_original_names
from hyperloss._core.selection import Selection
from hyperloss._distributed.digest import Digest, digest
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import Backend, LossFn
from hyperloss._io.progress import progress_bar
from hyperloss._io.storage import PathLike
from hyperloss._training import hyperparameters
from hyperloss._training.batches import Stream, reusable
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.run import check_training
from hyperloss.optim import SGD
from hyperloss.pruning._axes import Axes, observed_axes
from hyperloss.pruning._calls import device_of, forward_on, seeded
from hyperloss.pruning._checkpoint import Checkpoint, masked_by_an_earlier_release
from hyperloss.pruning._criteria import UserCriterion, by_user, plain_copy
from hyperloss.pruning._fingerprints import FingerprintedStream, of_loss, of_start, same_draws
from hyperloss.pruning._generators import generators_restored
from hyperloss.pruning._groups.finding import BudgetOptions, find_group_masks
from hyperloss.pruning._limits import check_effort, check_memory, check_size
from hyperloss.pruning._methods import METHODS, check_weights, recipe_for
from hyperloss.pruning._patterns import fixed_sparsity, make_pattern
from hyperloss.pruning._problem import Problem, solve
from hyperloss.pruning._prunable import read_selection
from hyperloss.pruning._scorer import Scorer, describe
from hyperloss.pruning._sparsities import as_list


@_torch.entry_point
def find_mask(
    module: nn.Module,
    loss_fn: LossFn | None,
    loader: Iterable[Any] | None,
    sparsity: float | Mapping[str, float] | Sequence[float | Mapping[str, float]] | None,
    method: str | UserCriterion = "search",
    *,
    effort: float = 1.0,
    pattern: str | None = None,
    cost: str | None = None,
    multiple: int = 1,
    uniform: bool = False,
    query_heads: bool = False,
    select: Selection = None,
    exclude: Selection = None,
    optimizer: Optimizers | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    cycles: int | None = None,
    population: int | None = None,
    trial_steps: int | None = None,
    seed: int | None = None,
    checkpoint_path: PathLike | None = None,
    backend: Backend = "auto",
    memory_limit: float | str | None = None,
    distributed: Distributed = False,
    progress: bool = True,
) -> Any:
    """Find which weights of `module` to keep, for training from its present weights.

    Returns name -> bool tensor, True to keep; for a list of sparsities, a list of such masks. The
    module is not changed: pass the result to `apply_mask`, and then train it. The default mask is
    for retraining. To prune a trained module that is to be used as it is, choose "wanda".

    With `pattern="groups"`, it finds which channels, heads and feed-forward units of a trained
    module to keep. Pass that mask to `resize`. Its methods are "search", whose mask also rescales
    the units that stay, "reconstruction", whose mask is for `refit`, "fisher", "magnitude" and a
    function. If you want just the smaller module, `shrink` gives a better one.

    >>> mask = hl.pruning.find_mask(nn.Linear(10, 10), None, None, 0.9, method="magnitude")
    >>> int(mask["weight"].sum())
    10

    Args:
        module: The network, in the train or eval mode in which it is to be judged.
        loss_fn: `loss_fn(model, *batch)`, a scalar. "magnitude", "random", "synflow" and "wanda"
            need none.
        loader: Any iterable of batches, which is read again if it runs out. Of a generator, up to
            256 batches are reused. A last batch under half the size of the one before is skipped.
            "magnitude" and "random" need none.
        sparsity: The share to prune, from 0 up to but not including 1. A dict gives each layer its
            own, by name or glob: the first match wins, and layers with none stay dense. A list
            gives a mask for each item. It may be None for an N:M pattern.
        method: "search", "gmp", "imp" and "movement" train a copy of the module as they prune it.
            "wanda" is for pretrained models. The others are "prospr", "snip", "grasp", "synflow",
            "force", "iterative_snip", "magnitude" and "random". A function is called in each round
            as `method(pruned_copy, loss_fn, loader)`, and gives name -> scores; higher means keep.
        effort: A factor on the work: the steps of the methods that train, or the batches that
            "wanda" and "fisher" read.
        pattern: "global" keeps exactly `round((1 - sparsity) * n)` weights in all, "layer" in each
            layer, and "row" in each output unit. "2:4" and the like keep N of every M inputs,
            and warn of the layers that they cannot fit, which stay dense.
            "units" prunes that share of each layer's output units or channels, with their biases.
            No layer is emptied. None is "row" for "wanda", and otherwise "global".
        cost: For "groups", what `sparsity` is a share of: "flops", the default, or "parameters".
        multiple: For "groups", a number of which every pruned width is a multiple.
        uniform: For "groups", whether all blocks keep the same widths. A Hugging Face model then
            loads with plain `from_pretrained`.
        query_heads: For "groups", as for `shrink`.
        select: Which weights to prune, as for `Target`; only those with two or more axes count.
            None is all but embeddings and norms. Output layers and tied embeddings stay dense
            unless an item here, or a key of `sparsity`, matches them and no other weight.
            For "groups", None is all, and only the cost of the selected layers counts.
        exclude: Which of those to leave dense.
        optimizer: For the methods that train, by default `SGD(0.05, 0.9, weight_decay=2e-3)`; and
            for the steps of "prospr", by default `SGD(0.1)`. For "groups" it trains the gates, and
            is by default Adam at a rate that falls with their number.
        steps: How many steps a meta-gradient looks ahead: by default 3 for "prospr", and 0 for
            the proposals of "search".
        rounds: In how many rounds to reach the sparsity. By default 240 for "movement", 100 for
            "synflow", 60 for "search", "gmp", "force" and "iterative_snip", 15 for "imp", and
            otherwise 1. For "groups", it is 32 for "search".
        cycles: How often "search" regrows weights and prunes back, once it has reached the
            sparsity. By default 0, or 5 if there is a `population` or `steps` to use in them.
        population: How many regrowths "search" tries at once for each sparsity. By default 1, or
            as many as the optimizer has values for. For "groups", the candidates: by default 4.
        trial_steps: For how many steps "search" trains candidates to judge them: by default 100,
            and 8 for "groups".
        seed: Makes the result repeatable, a DataLoader's shuffling included, and leaves torch's
            random state as it was.
        checkpoint_path: A file to save to after every round. If it exists, the same call resumes
            from there, to the mask that it would have found without the interruption. A file
            from another loss, module, data or settings is refused, but "search" may resume with
            more `cycles`.
        backend: As for `Target`.
        memory_limit: As for `score_masks`.
        distributed: True, or a process group, splits the candidates over the ranks. There is one
            for each sparsity, or a `population` of them.
        progress: Whether to show a progress bar once the work has lasted two seconds.
    """
    if pattern == "groups":
        unused = {
            "steps": steps,
            "cycles": cycles,
            "checkpoint_path": checkpoint_path,
            "distributed": distributed or None,
        }
        if names := [name for name, value in unused.items() if value is not None]:
            raise ValueError(f'pattern="groups" takes no {listing(names)}.')
        check_effort(effort)
        given, several = as_list(sparsity)
        cost = "flops" if cost is None else cost
        # "reconstruction" takes gradients only in copies, which can be made outside inference mode.
        mode = torch.inference_mode(
            torch.is_inference_mode_enabled() and method != "reconstruction"
        )
        with seeded(seed, device_of(maskable(module).root)), mode, torch.enable_grad():
            masks = find_group_masks(
                module,
                loss_fn,
                loader,
                given,
                method,
                BudgetOptions(select, exclude, cost, multiple, uniform, query_heads),
                optimizer=optimizer,
                rounds=rounds,
                effort=effort,
                population=population,
                trial_steps=trial_steps,
                progress=progress,
                engine={"backend": backend, "memory_limit": memory_limit},
            )
        return masks if several else masks[0]
    if cost is not None or multiple != 1 or uniform or query_heads:
        raise ValueError('cost, multiple, uniform and query_heads are for pattern="groups" only.')

    with Ranks(distributed, module).together() as ranks:
        trial_steps = 100 if trial_steps is None else trial_steps
        loader = reusable(loader) if callable(method) else loader
        recipe = recipe_for(method, loader)
        # Checkpoints of format version 1 describe their job with the defaults of their release.
        in_version_1 = {"steps": 3 if steps is None else steps, "population": population or 4}
        old_optimizer = optimizer or (SGD(0.05, 0.9) if method == "search" else recipe.optimizer)
        optimizer = recipe.optimizer if optimizer is None else optimizer
        rounds = recipe.rounds if rounds is None else rounds
        steps = recipe.steps if steps is None else steps
        pattern = recipe.pattern if pattern is None else pattern
        check_size("rounds", rounds, 1)
        check_size("steps", steps, 0)
        check_size("trial_steps", trial_steps, 0)
        check_effort(effort)
        if effort != 1 and not recipe.takes_effort:
            takers = listing(name for name, other in METHODS.items() if other.takes_effort)
            raise ValueError(f"Only {takers} take an effort. For this method, change `rounds`.")
        optimizer = hyperparameters.checked(optimizer)
        loss_fn = cast(LossFn, loss_fn)  # None only for the methods that never call it.
        if recipe.uses_loss:
            check_training(loss_fn, optimizer)

        inventory = maskable(module)
        given, several = as_list(fixed_sparsity(pattern) if sparsity is None else sparsity)
        resumed = masked_by_an_earlier_release(checkpoint_path)
        sparsities, names = read_selection(
            given, inventory, select, exclude, pattern == "units", resumed
        )
        weights = {name: inventory.parameters[name] for name in names}
        check_weights(method, weights)
        device = inventory.parameters[names[0]].device

        def observe(unknown: list[str]) -> dict[str, Axes]:
            nonlocal loader
            with generators_restored():
                source: Any = loader
                if isinstance(loader, Iterator):  # Its first batch is put back.
                    loader = chain(source := list(islice(loader, 1)), loader)
                batch = Stream(source, device, ranks).sample(1)[0]
                run = forward_on if loss_fn is None else loss_fn
                return observed_axes(*plain_copy(inventory, unknown), run, batch)

        structure = make_pattern(pattern, weights, inventory, None if loader is None else observe)
        names = list(structure.shapes)
        sparsities = [{n: s[n] for n in names} if isinstance(s, dict) else s for s in sparsities]
        for share in sparsities:
            structure.check(share)
        if population is None:
            population = max(hyperparameters.count_of(optimizer) // len(sparsities), 1)
        check_size("population", population, 1)
        population = population if method == "search" else 1
        cycles = _read_cycles(cycles, method, needs_some=population > 1 or steps > 0)
        lookahead = steps if method in ("search", "prospr") else 0
        _check_candidates(weights, len(sparsities) * population, lookahead, ranks)

        kind = Stream if checkpoint_path is None else FingerprintedStream
        stream = kind(loader, device, ranks)
        scorer = Scorer(module, names, loss_fn, backend, memory_limit)
        allowed = unpruned_entries(inventory, names)
        work = optimizer, steps, rounds, effort, cycles, population, trial_steps
        problem = Problem(scorer, stream, structure, allowed, sparsities, *work, ranks)
        label = method if isinstance(method, str) else getattr(method, "__name__", "a function")
        shares = [list(s.values()) if isinstance(s, dict) else s for s in sparsities]
        settings: dict[str, Any] = {"method": label, "sparsity": shares, "pattern": pattern}
        settings |= {"rounds": rounds, "steps": steps, "population": population}
        settings |= {"trial_steps": trial_steps, "seed": seed, "the selection": names}

        def job(version: int) -> Digest:
            if version == 1:
                return digest(settings | in_version_1 | describe(inventory, old_optimizer))
            found = digest(settings | {"effort": float(effort)} | describe(inventory, optimizer))
            if version == 2:
                return found
            scores: Mask = {}
            if callable(method):  # Its scores stand for the function.
                found["method"] = ["a function"]
                with same_draws(scorer):
                    score = by_user(method, loader, problem)
                    scores = score({name: kept[None] for name, kept in allowed.items()})
            return found | of_start(scorer, optimizer, scores)

        ranks.agree("find_mask", lambda: job(2) | digest({"cycles": cycles}))
        with seeded(seed, device), torch.enable_grad():
            saved = None
            if checkpoint_path is not None and isinstance(stream, FingerprintedStream):
                probe = partial(of_loss, scorer, with_gradient=recipe.uses_loss)
                saved = Checkpoint(checkpoint_path, job, probe, stream, ranks)
            finder = recipe.make(problem)
            with progress_bar(label, finder.rounds, progress and ranks.rank == 0) as bar:
                found = solve(finder, saved, bar)

    masks = [{name: found[name][k].clone() for name in names} for k in range(len(sparsities))]
    masks = [with_original_names(structure.complete(mask), inventory) for mask in masks]
    return masks if several else masks[0]


def _check_candidates(weights: Mask, count: int, steps: int, ranks: Ranks) -> None:
    """Each rank holds its own candidates, and the weights after each step of one look-ahead."""
    check_size("population, times the number of sparsities,", count, 1)
    size = sum(weight.nbytes for weight in weights.values())
    what = f"{count:,} candidates" + f" that look {steps:,} steps ahead" * bool(steps)
    copies = 3 * (len(ranks.share(count, 0)) - 1) + steps  # With scores or gradients, and masks.
    check_memory(what, size * copies, next(iter(weights.values())).device)


def _read_cycles(cycles: int | None, method: Any, needs_some: bool) -> int:
    if cycles is None:
        return 5 if needs_some else 0  # A slower descent does as well as cycles in the same time.
    check_size("cycles", cycles, 0)
    if method != "search":
        raise ValueError('Only "search" takes cycles.')
    return cycles
