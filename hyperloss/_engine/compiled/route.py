"""Running a job on compiled tiles."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from hyperloss._core.sets import unflattened
from hyperloss._engine import outputs
from hyperloss._engine.backward import per_tile
from hyperloss._engine.backward.attach import Gradients, attach
from hyperloss._engine.backward.recompute import Replay
from hyperloss._engine.call import Job
from hyperloss._engine.compiled import fingerprint
from hyperloss._engine.compiled.capture import Kind, Program, Swap
from hyperloss._engine.compiled.fingerprint import NotCompilable
from hyperloss._engine.executors import tiled
from hyperloss._engine.executors.tile_plan import Plan
from hyperloss._engine.outputs import Tile
from hyperloss._engine.signature import signature

# More kinds of call than this mean that some number in the code changes at every step.
_MOST_VARIANTS = 16

# For each kind of call, its programs, or why it has none.
Cache = dict[Hashable, dict[Kind, Program] | str]


def run(job: Job, plan: Plan, cache: Cache) -> tiled.Outcome:
    """Raises `NotCompilable` if the general path has to run instead."""
    call = _Call(job, plan, cache)
    closed = plan.eager and not any(tensor.requires_grad for tensor in call.mark.shared)
    if closed and torch.is_grad_enabled():
        return tiled.run_eagerly(job, plan, call.tiles, call.step, exact=False)
    return call.forward()


def describe(job: Job, plan: Plan, cache: Cache) -> str:
    try:
        call = _Call(job, plan, dict(cache))
    except NotCompilable as reason:
        return f"not used, because {reason}"
    return "done" if cache.get(call.key) else "to be tried at the first call"


class _Call:
    def __init__(self, job: Job, plan: Plan, cache: Cache) -> None:
        self.job, self.plan, self.cache = job.for_later(), plan, cache
        self.job.compiling = True
        self.own = unflattened(job.stacked, job.layout)
        # One graph serves every tile, so they are made alike, and the last is padded.
        self.size = -(-job.count // len(plan.tiles(job.count)))
        starts = range(0, job.count, self.size)
        self.tiles = [range(start, min(start + self.size, job.count)) for start in starts]
        try:
            self.mark = fingerprint.take(self.job, plan)
        except NotCompilable:
            raise
        except Exception as error:  # The general path will name the cause.
            raise NotCompilable("it fails under vmap") from error
        self.key = (signature(job), self.mark.key, self.size)
        if self.key not in cache and len(cache) >= _MOST_VARIANTS:
            raise NotCompilable(
                f"it has already been compiled {_MOST_VARIANTS} times, for other shapes or Python "
                "numbers. Pass a number that changes as a tensor"
            )
        if isinstance(reason := cache.setdefault(self.key, {}), str):
            raise NotCompilable(reason)

    def step(self, leaves: dict[str, Tensor], sets: range) -> tuple[Tile, dict[str, Tensor]]:
        program, tensors, gradients = self._run("loss", leaves, sets)
        names = [list(leaves)[i] for i in program.used]
        return program.tile(len(sets), tensors), dict(zip(names, gradients, strict=True))

    def forward(self) -> tiled.Outcome:
        tiles = []
        for sets in self.tiles:
            program, tensors, _ = self._run("forward", self._rows(sets), sets)
            tiles.append(program.tile(len(sets), tensors))
        whole = outputs.merge(tiles)
        places = [i for i, leaf in enumerate(whole.leaves) if isinstance(leaf, Tensor)]
        live = [i for i, flag in zip(places, program.differentiable, strict=True) if flag]
        if live and "backward" not in self.cache[self.key]:
            # By the time of backward, Python state that the code reads may have moved on.
            first = self.tiles[0]
            incoming = [torch.zeros_like(whole.leaves[i][: len(first)]) for i in live]
            self._run("backward", self._rows(first), first, incoming)
        if live:
            inputs = [*self.own.values(), *self.mark.shared]
            # An input that the results do not depend on must get no gradient, not even a zero.
            inputs = [t if i in program.used else t.detach() for i, t in enumerate(inputs)]
            replay: Replay[list[Tensor]] = Replay(self.job.device, list, exact=False)
            again = partial(self._again, replay, live)
            attached = attach([whole.leaves[i] for i in live], inputs, self._pull_back, again)
            for i, tensor in zip(live, replay.remember(list(attached)), strict=True):
                whole.leaves[i] = tensor
        return outputs.join([whole])

    def _pull_back(self, kept: Sequence[Tensor], incoming: Sequence[Tensor]) -> Gradients:
        own = list(self.own.values())
        totals: list[Tensor | None] = [None] * (len(own) + len(self.mark.shared))
        for sets in self.tiles:
            rows = slice(sets.start, sets.stop)
            own_rows, slopes = self._rows(sets), [g[rows] for g in incoming]
            program, _, found = self._run("backward", own_rows, sets, slopes)
            for i, gradient in zip(program.used, found, strict=True):
                total = totals[i]
                if i < len(own):
                    total = torch.empty_like(own[i]) if total is None else total
                    total[rows] = gradient
                else:
                    total = gradient if total is None else total + gradient
                totals[i] = total
        return totals

    def _again(
        self, replay: Replay[list[Tensor]], live: list[int], inputs: list[Tensor]
    ) -> list[Tensor]:
        def general() -> list[Tensor]:
            stacked = dict(zip(self.own, inputs, strict=False))
            with Swap(self.mark.shared, inputs[len(stacked) :]):
                leaves = outputs.merge(tiled.run_tiles(self.job, self.plan, stacked)).leaves
            return [leaves[i] for i in live]

        return replay.again(general)

    def _rows(self, sets: range) -> dict[str, Tensor]:
        return per_tile.as_leaves({name: v[sets.start : sets.stop] for name, v in self.own.items()})

    def _run(
        self, kind: Kind, own: dict[str, Tensor], sets: range, incoming: Sequence[Tensor] = ()
    ) -> tuple[Program, list[Tensor], list[Tensor]]:
        """The program, what it gives for `sets`, and the gradients."""
        job, extra = self.job, self.size - len(sets)

        def padded(rows: Tensor, zeros: bool = False) -> Tensor:
            """With copies of the last set, whose incoming gradient is 0."""
            filler = torch.zeros_like(rows[-1:]) if zeros else rows[-1:]
            return torch.cat([rows, *[filler] * extra]) if extra else rows.contiguous()

        own = per_tile.as_leaves({name: padded(rows) for name, rows in own.items()})
        incoming = [padded(rows, zeros=True) for rows in incoming]
        draws = job.draws(range(sets.start, sets.stop + extra))
        noise = [draws.draw(request) for request in self.mark.requests]
        programs = self.cache[self.key]
        assert not isinstance(programs, str)
        fresh = kind not in programs
        try:
            if fresh:
                programs[kind] = Program(
                    kind, job, self.plan.private, self.mark, own, noise, incoming
                )
            tensors, gradients = programs[kind]([*own.values(), *self.mark.shared], noise, incoming)
        except Exception as error:
            if kind == "backward" and not fresh:
                raise
            reason = str(error) if isinstance(error, NotCompilable) else _why(error)
            if fresh:
                self.cache[self.key] = reason
            raise NotCompilable(reason) from error
        per_set = [i < len(own) for i in programs[kind].used]
        gradients = [
            g[: len(sets)] if flag else g for g, flag in zip(gradients, per_set, strict=False)
        ]
        return programs[kind], [tensor[: len(sets)] for tensor in tensors], gradients


def _why(error: Exception) -> str:
    if "tracing tensor" in str(error):
        return "it reads a tensor's value in Python"
    return f"torch could not compile or run it ({' '.join(str(error).split())[:200]})"
