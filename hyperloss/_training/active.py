"""Steps that only some members take.

Those members become a run of their own, which takes ordinary steps for as long as the same ones are
active. It is merged back once anything else is asked of the Trainer.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.numerics import is_continuous
from hyperloss._distributed.digest import digest
from hyperloss._engine import Ragged, Seed, Watched, outputs, policy, structure
from hyperloss._training import divergence, hyperparameters, lifecycle
from hyperloss._training.batches import Batch
from hyperloss._training.run import Run


class Picked:
    """Watches the whole run's hyper-parameters, of which the active members' run has copies."""

    def __init__(self, whole: Run) -> None:
        self._values = _values_of(whole)
        self._watched = [
            Watched(t, by_value=t.ndim == 1 and policy.reads_values_cheaply(t.device))
            for t in self._values
            if isinstance(t, Tensor) and t.ndim
        ]

    def are_current(self, whole: Run) -> bool:
        """The user may change a tensor in place, or an attribute of their own optimiser."""
        values = _values_of(whole)
        are_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return are_same and all(watched.stands_for(watched.tensor) for watched in self._watched)


def _values_of(run: Run) -> list[Any]:
    return [
        run.options.clip_norm,
        *hyperparameters.leaves(hyperparameters.values_of(run.optimizer)),
    ]


def part_of(whole: Run, rows: list[int]) -> Run:
    part = whole.fork()
    part.best, part.numbering = None, rows
    with part.members.ranks.together() as ranks:
        ranks.agree("the active members", partial(digest, {"active": rows}))
        part.select(rows)
    return part


def merged(whole: Run, part: Run) -> Run:
    """A copy of `whole`, with the members of `part` as they are now.

    It is safe to repeat after an interrupt. With several ranks, each receives all of `part`.
    """
    run, rows = whole.fork(), part.numbering
    if part.steps > whole.steps:
        with run.members.ranks.together(), torch.inference_mode(False):
            state = part.whole_state()
            state = state.replaced(part.members.gather(state.flat()))
            lifecycle.put(run, rows, state, in_place=not run.follow_graph_of(part))
    return after_idle_steps(run, part.steps - whole.steps, rows)


def after_idle_steps(run: Run, count: int, active: Sequence[int]) -> Run:
    behind = [each + count for each in run.roster.behind or [0] * run.members.total]
    for k in active:
        behind[k] -= count
    run.roster, run.steps = run.roster._replace(behind=tuple(behind)), run.steps + count
    return run


def with_blanks(result: Any, rows: Tensor, count: int) -> Any:
    """The result of the members at `rows`, with NaN for the others, or 0 where there is no NaN."""

    def spread(leaf: Any) -> Any:
        if type(leaf) is Ragged:
            found = dict(zip(rows.tolist(), leaf, strict=False))
            return Ragged(found.get(k, leaf[0].new_empty(0)) for k in range(count))
        if not isinstance(leaf, Tensor):
            return leaf
        blank = leaf.new_full((count, *leaf.shape[1:]), torch.nan if is_continuous(leaf) else 0)
        return blank.index_copy(0, rows.to(leaf.device), leaf[: len(rows)])

    if isinstance(result, Tensor):
        return spread(result)
    tile = outputs.as_tile(result, count)
    parts = structure.Parts(structure.unflatten(tile.node, tile.leaves), structure.ATOMS | {Ragged})
    return outputs.join([outputs.Tile(count, [*map(spread, parts.leaves)], parts.node, {})]).result


def blank_result(run: Run, batch: Batch, keywords: dict[str, Any]) -> Any:
    """The result of a step with no active member. One member's loss is run for its structure."""
    result = next(iter(run.state.weights.values())).new_empty(0)
    step = run.next_step(batch, keywords, Seed(0), scheduled=False)
    with suppress(*divergence.ERRORS, TypeError):
        result = outputs.detached(divergence.losses_of(run.state, step, 0, 1))
    return with_blanks(result, torch.empty(0, dtype=torch.int64), run.members.total)
