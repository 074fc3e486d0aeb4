"""Keeping each member's best sets, and replacing some members by others."""

from collections.abc import Sequence
from itertools import filterfalse

import torch
from torch import Tensor

from hyperloss._core.sets import SetsLike
from hyperloss._core.settings import as_rows
from hyperloss._training.run import Best, Run
from hyperloss._training.starting import check_same_parts, read_start
from hyperloss._training.state import GATE, State, copy_of, is_about_members, is_mask
from hyperloss._training.uneven import column, with_rows


def keep_best(run: Run, scores: Tensor) -> Tensor:
    """Keep the sets of the members whose score has improved, and return their flags."""
    if run.options.shared is not None:
        raise ValueError(
            "keep_best cannot be used with `shared=`: a member's earlier sets would not fit the "
            "present shared parameters. Keep `run.state_dict()` at the best score instead."
        )
    before = torch.full_like(scores, torch.inf) if run.best is None else run.best.scores
    improved = scores < before
    _take_as_best(run, improved, torch.where(improved, scores, before))
    return improved


def _take_as_best(run: Run, flags: Tensor, scores: Tensor) -> None:
    """Store the present sets of the members with `flags`, or the first time, those of all."""
    tensors, flags = {}, flags[run.members.rows or slice(None)]
    for key, present in run.sets().items():
        old = present if run.best is None else run.best.tensors.get(key)
        old = _module_rows(run, key, len(present)) if old is None else old
        tensors[key] = torch.where(column(flags, present), present.detach(), old.detach())
    run.best = Best(scores, tensors)


def best_sets(run: Run) -> dict[str, Tensor]:
    """Copies of the best sets, since a Target would update the buffers among them."""
    if run.best is None:
        raise RuntimeError("There are no best sets yet. Call `keep_best(scores)` first.")
    with run.members.ranks.together():
        tensors = run.members.gather(run.best.tensors)
    return run.assembled({key: copy_of(tensor) for key, tensor in tensors.items()})


def _module_rows(run: Run, name: str, count: int) -> Tensor:
    """`count` rows of the module's buffer or setting, which a member has until it differs."""
    inventory = run.current_inventory()
    if name in inventory.buffers:
        return inventory.buffers[name].detach().expand(count, *inventory.buffers[name].shape)
    return as_rows([inventory.settings[name].value] * count, inventory.device)


def put(run: Run, indices: Sequence[int], part: State, in_place: bool = False) -> None:
    """Replace the members at `indices` by those of `part`, a dense state that all ranks have."""
    local, state = range(run.members.total)[run.members.rows or slice(None)], run.dense_state()
    places = [i for i, index in enumerate(indices) if index in local]
    if len(places) < len(indices):
        part = part.map(lambda tensor: tensor[places])
    missing = {n: _module_rows(run, n, len(local)) for n in part.buffers if n not in state.buffers}
    state = state._replace(buffers=state.buffers | missing)
    missing = {n: _module_rows(run, n, len(places)) for n in state.buffers if n not in part.buffers}
    part = part._replace(buffers=part.buffers | missing)
    rows = torch.tensor([indices[i] - local.start for i in places], dtype=torch.int64)
    keys = {*state.weights, *filterfalse(is_about_members, state.slots)} - state.masks().keys()
    own = run.unshared(state) & keys if in_place else ()
    run.restart_from_dense(with_rows(state, rows, part, own))
    if in_place:  # All are new now, or were this run's own before.
        run.overwritable = keys


def reset(run: Run, indices: list[int], sets: SetsLike, seeds: Sequence[int]) -> None:
    """Start the members at `indices` afresh. An error may leave `run` half changed."""
    count, state = len(indices), run.dense_state()
    given = _new_members(run, sets, count)
    masks = {key: t for key, t in state.weights.items() if is_mask(key)} | state.masks()
    masks |= {n: t for n, t in state.buffers.items() if n in run.inventory.settings.keys() - given}
    kept = {key: tensor[indices] for key, tensor in run.members.gather(masks).items()}
    weights = {key: (kept | given)[key] for key in state.weights}
    for name in weights:
        if (name, GATE) in kept:
            weights[name] = weights[name] * kept[name, GATE]
    buffers = {n: t for n, t in (kept | given).items() if type(n) is str and n not in weights}
    starts = {name: weights[name] for name in state.starts}
    if run.options.first_order:
        weights = {name: weight.detach() for name, weight in weights.items()}
    fresh = State(weights, {}, buffers, starts, {})
    if not torch.is_grad_enabled():
        fresh = fresh.map(Tensor.detach)
    with torch.inference_mode(False):  # The other members keep their graph.
        put(run, indices, fresh)

    def replaced(values: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
        changes = dict(zip(indices, new, strict=False))
        return tuple([changes.get(k, value) for k, value in enumerate(values)])

    behind = replaced(run.roster.behind or [0] * run.members.total, [run.steps] * count)
    run.roster = run.roster._replace(behind=behind, seeds=replaced(run.roster.seeds, seeds))
    if run.best is not None:
        flags = torch.zeros_like(run.best.scores, dtype=torch.bool)
        flags[indices] = True
        _take_as_best(run, flags, run.best.scores.masked_fill(flags, torch.inf))


def _new_members(run: Run, sets: SetsLike, count: int) -> dict[str, Tensor]:
    """`count` rows of each weight, in the form that the run has, and of any buffer or setting."""
    named, state = read_start(run.evaluator, sets, run.state.buffers)[1], run.state
    first = next(iter(named.values()))
    if len(first) not in (1, count):
        raise ValueError(f"reset got {count} indices, but {len(first)} sets. Give one for each.")
    parts, bases = run.in_parts(named)
    check_same_parts(parts, {k: t for k, t in state.weights.items() if not is_mask(k)})
    for name, base in bases.items():
        if not base.equal(run.setup.bases[name]):
            raise ValueError(f"The new {name!r} has another base than the one that members share.")
    return {key: tensor.expand(count, *tensor.shape[1:]) for key, tensor in parts.items()}
