"""One call to the engine, and how a tile of its sets is evaluated."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.low_rank import LowRankTensor
from hyperloss._core.sets import Sets, unflattened
from hyperloss._engine import outputs, rules
from hyperloss._engine.answers import KNOWN, Answers, Opening
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.losses import as_scalar
from hyperloss._engine.outputs import Tile
from hyperloss._engine.sandbox.closures import frozen
from hyperloss._engine.sandbox.draws import Draws, Seed
from hyperloss._engine.sandbox.guard import Guard, NeedsCopies, tensors_in
from hyperloss._engine.sandbox.mode import Mode
from hyperloss._engine.sandbox.module_copy import Blueprint, Shell
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.trace import Trace


class Job:
    """`fn(model, *args, **kwargs)` for each of K sets, checked and ready to run in any tiling.

    Running a job changes nothing outside it, and running it again gives the same result.
    """

    def __init__(
        self,
        inventory: Inventory,
        layout: Layout,
        sets: Sets,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_loss: bool,
        randomness: str,
        seed: Seed,
    ) -> None:
        self.inventory = inventory
        self.blueprint = Blueprint(inventory)
        self.layout = layout
        self.count = sets.count
        self.first = 0  # Where its sets begin among those of the call, which decides their draws.
        self.fn = fn
        self.arguments = Arguments(args, kwargs, sets.count)
        self.is_loss = is_loss
        self.randomness = randomness
        self.seed = seed
        self.compact = dict(sets.compact)
        self.stacked: dict[str, Tensor] = {}  # Everything that has a K axis.
        for key, value in sets.tensors.items():
            if isinstance(value, LowRankTensor) and key not in sets.buffers:
                self.compact[key] = value.factors
            else:
                # The caller's buffers are copied because they are overwritten when the call ends,
                # and backward may need the values that it began with.
                self.stacked[key] = value.clone() if key in sets.buffers else value
        self.parts = {
            _part(name, field): part
            for name, form in self.compact.items()
            for field, part in form.parts().items()
        }
        self.stacked |= self.parts
        self.stacked |= {_argument(i): value for i, value in self.arguments.per_set.items()}
        self.device = inventory.parameters[next(iter(layout.shapes))].device
        self.opening: Opening = ()
        self.compiling = False
        # What tiles have seen the code do.
        self.written: set[str] = set()
        self.pure = True
        self.differentiates = False

    def for_later(self) -> "Job":
        """This job, safe to run again after the call has returned."""
        later = copy.copy(self)
        later.fn = frozen(self.fn)
        return later

    def after(self, opening: Opening, known: Tensor) -> "Job":
        """This job, given what its first operations come to for each set."""
        rest = copy.copy(self)
        rest.opening, rest.stacked = opening, self.stacked | {KNOWN: known}
        return rest

    def part(self, rows: slice, stacked: dict[str, Tensor], arguments: list[Any]) -> "Job":
        """This job for some of its sets, given their `stacked` and the arguments' leaves."""
        part = copy.copy(self)
        part.first, part.count, part.stacked = rows.start, rows.stop - rows.start, stacked
        part.arguments = copy.copy(self.arguments)
        part.arguments.leaves = arguments
        return part

    def draws(self, sets: range, anchor: Tensor | None = None, trial: bool = False) -> Draws:
        places = range(self.first + sets.start, self.first + sets.stop)
        return Draws(self.seed, self.randomness, places, anchor, trial)

    def run_tile(
        self,
        stacked: Mapping[str, Tensor],
        sets: range,
        private: frozenset[str],
        batched: bool,
        trial: bool = False,
        trace: Trace | None = None,
        noise: Iterable[Tensor] | None = None,
    ) -> Tile:
        """Evaluate some sets.

        Args:
            stacked: Their rows of `self.stacked`.
            sets: Their positions in the call. There is one unless `batched`.
            private: The borrowed tensors that the code may write to.
            batched: Whether to use vmap.
            trial: Whether the result will be thrown away.
            trace: Where to record what the code does.
            noise: The values of its random draws, if they were made ahead.
        """
        named = unflattened(stacked, self.layout)
        for name in self.layout.shapes:  # They differ under autocast, or if dtypes are mixed.
            dtype = self.inventory.parameters[name].dtype
            if name in named and named[name].dtype != dtype:
                named[name] = named[name].to(dtype)
        outer = self._outer_anchor()
        found: list[Any] = []

        def evaluate(anchor: Tensor | None, *values: Tensor) -> tuple[Tensor, ...]:
            own = dict(zip(named, values, strict=True))
            draws = self.draws(sets, anchor, trial)
            draws.supplied = None if noise is None else iter(noise)
            guard = Guard(private, outer if anchor is None else anchor)
            found.extend(self._evaluate(own, guard, draws, trace))
            leaves, _, buffers = found
            return (*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *buffers.values())

        if batched:
            rules.script.check_batchable(self.blueprint.scripts.values())
            # Draws are intercepted, so vmap sees only unknown ones, which must not pass silently.
            anchor = torch.empty(len(sets), device=self.device)
            anchor = anchor if outer is None else anchor + outer
            tensors = iter(torch.func.vmap(evaluate, randomness="error")(anchor, *named.values()))
        else:
            alone = evaluate(None, *(value.squeeze(0) for value in named.values()))
            tensors = (tensor.unsqueeze(0) for tensor in alone)
        leaves, node, buffers = found
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return Tile(len(sets), leaves, node, {name: next(tensors) for name in buffers})

    def _outer_anchor(self) -> Tensor | None:
        """Inside a vmap of the user's, a scalar that is batched wherever any input is."""
        if not any(kind == "vmap" for kind, _ in _torch.transforms()):
            return None
        inputs = [*self.stacked.values(), *self.inventory.tensors.values(), *self.arguments.leaves]
        options: Any = {"dtype": torch.float32, "device": self.device}
        return torch.stack([t.new_zeros((), **options) for t in tensors_in(inputs)]).sum()

    def _evaluate(
        self, own: dict[str, Tensor], guard: Guard, draws: Draws, trace: Trace | None
    ) -> tuple[Any, ...]:
        """What one set returns, taken apart, and its buffers. `own` is its part of `stacked`."""
        module = self.inventory.tensors
        state = {
            name: self._assemble(name, own, guard)
            if name in self.compact
            else guard.lend(name, own.get(name, value))
            for name, value in module.items()
        }
        replaced = {id(value): name for name, value in module.items() if state[name] is not value}
        args, kwargs = self._lend_arguments(own, guard, replaced)
        labels = (f"<attribute {i}>" for i in count())
        shell = Shell(self.blueprint, state, lambda tensor: guard.lend(next(labels), tensor))
        mode = Mode(guard, draws, replaced, shell.copies)
        mode.trace, mode.differentiates, mode.compiling = trace, self.differentiates, self.compiling
        if self.opening:
            mode.answers = Answers(self.opening, guard.lend(KNOWN, own[KNOWN]))

        opaque = self.blueprint.scripts and draws.anchor is None
        with draws.seeding_torch() if opaque else nullcontext(), mode:
            result, assigned = shell.evaluate(
                partial(rules.call, shell.copies, self.fn), args, kwargs
            )
        if mode.failure is not None:
            raise mode.failure
        self.pure &= mode.pure
        self.differentiates = mode.differentiates
        if trace is not None:
            trace.inputs, trace.result, trace.draws = guard.lent, result, draws.requests

        leaves, node = outputs.split(as_scalar(result) if self.is_loss else result)
        buffers = self._buffers(state, assigned, own, guard)
        guard.aliases.check(tensors_in([*leaves, *buffers.values()]))
        return leaves, node, buffers

    def _assemble(self, name: str, own: dict[str, Tensor], guard: Guard) -> Tensor:
        """A compact weight stays in parts, unless the code is known to need it whole."""
        form = self.compact[name]
        if not form.parts():
            return guard.lend(name, form.base)
        form = form._replace(**{field: own[_part(name, field)] for field in form.parts()})
        if name in guard.private:
            guard.written.add(name)
            return form.dense()
        return Placeholder(form.base.shape, form.base, partial(NeedsCopies, [name]), form)

    def _lend_arguments(
        self, own: dict[str, Tensor], guard: Guard, replaced: Mapping[int, str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.arguments.leaves)
        # A tensor that is passed twice stays one tensor: attention checks `query is key`.
        lent: dict[tuple[int, bool], Tensor] = {}
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                label = _argument(i)
                key = (id(leaf), label in own)
                if key not in lent:
                    # A view tells one of the module's tensors, passed on purpose, from a stray.
                    shared = leaf.view_as(leaf) if id(leaf) in replaced else leaf
                    lent[key] = guard.lend(label, own.get(label, shared))
                leaves[i] = lent[key]
        return self.arguments.rebuild(leaves)

    def _buffers(
        self,
        state: dict[str, Tensor],
        assigned: dict[str, Tensor],
        own: dict[str, Tensor],
        guard: Guard,
    ) -> dict[str, Tensor]:
        """The values that the private buffers end with."""
        buffers = self.inventory.buffers
        for name, value in assigned.items():
            if name not in buffers:
                continue
            if isinstance(value, Tensor) and value.shape == state[name].shape:
                state[name] = value
                guard.written.add(name)
            elif name in own:
                raise ValueError(
                    f"The model replaces buffer {name!r} with a value of another shape, so it "
                    "cannot be updated in place. Leave it out of the sets."
                )
        if not guard.written <= guard.private:
            raise NeedsCopies(guard.written)
        self.written |= guard.written
        return {name: state[name].detach() for name in buffers if name in guard.private}


def _argument(position: int) -> str:
    return f"<argument {position}>"


def _part(name: str, field: str) -> str:
    return f"<{field} of {name}>"
