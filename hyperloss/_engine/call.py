"""One call to the engine: a function of one module, K sets, and perhaps an optimiser step."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core import sparse
from hyperloss._core.factors import part_label, weight_of
from hyperloss._core.in_place import InPlace
from hyperloss._core.layout import Layout
from hyperloss._core.sets import FLAT, Sets, assembled, in_parts, unflattened
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.autograd_nodes import Boundary
from hyperloss._engine.sandbox import stand_ins, strides
from hyperloss._engine.sandbox.attributes import Place, is_own_array
from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.closures import frozen
from hyperloss._engine.sandbox.draws import Draws, Seed
from hyperloss._engine.sandbox.guard import TRACKED, Guard, NeedsCopies, is_attribute
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.sandbox.prefix import Prefix

Tensors = dict[Any, Tensor]


class Rule(NamedTuple):
    """An optimiser's arithmetic, which an executor may build into the graph of a step.

    `apply(weights, gradients, tensors, numbers)` gives a dict of new `[K, ...]` tensors, under the
    keys of the weights and tensors that they replace. It is hashable, depends on nothing but its
    arguments, and takes scalar tensors for `numbers` too.
    """

    apply: Callable[[Tensors, Tensors, Tensors, list[Any]], Tensors]
    tensors: Tensors  # Each is a scalar, or leads with K.
    numbers: list[float]
    in_place: InPlace | None = None  # Which of those and of the weights may be overwritten.


@dataclass
class Memo:
    """Where the engine may keep, from step to step, what the trained weights do not affect."""

    kept: Any = None
    # Whether the user's code runs between the steps, and so might write through `.data` or NumPy.
    is_exposed: bool = True


class Update(NamedTuple):
    """Makes a call of a loss into a training step, which gives a `Stepped`."""

    trained: tuple[str, ...]  # The weights to train.
    rule: Rule | None
    grad_enabled: bool  # Whether the updated tensors should be differentiable.
    exact: bool  # Whether the losses and their gradients should be too.
    # The caller may promise to run backward at once or never, and to read no values.
    transient: bool = False
    needs_values: bool = True
    memo: Memo | None = None


class Stepped(NamedTuple):
    """An executor gives either the gradients, or what the rule makes of them."""

    result: Any  # Of the loss function.
    gradients: Tensors | None = None
    updated: Tensors | None = None
    # `[K]` flags, for each weight that only some sets' losses use. The other rows are zeros.
    reached: Mapping[str, Tensor] = MappingProxyType({})
    # For each tensor in the result, whether it would require a gradient in an exact step.
    differentiable: Sequence[bool] = ()


class Call:
    """`fn(model, *args, **kwargs)` for each of K sets, checked and ready for any executor.

    Running a call changes nothing outside it, and running it again gives the same result.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        layout: Layout,
        sets: Sets,
        fn: Callable[..., Any],
        arguments: Arguments,
        is_loss: bool,
        randomness: str,
        seed: Seed,
        update: Update | None = None,
    ) -> None:
        self.blueprint, self.inventory, self.layout = blueprint, blueprint.inventory, layout
        self.fn, self.arguments, self.is_loss, self.update = fn, arguments, is_loss, update
        self.randomness, self.seed = randomness, seed
        self.hoists = update is not None and update.memo is not None
        self.count = self.total = sets.count  # The total is that of all ranks.
        self.first = 0  # Where its sets begin among those of all ranks, which decides their draws.
        self.sparse = tuple(sets.positions)  # The weights that are lists of entries.
        # Every tensor that has a K axis, by label, and what the sets share of each factored weight.
        self.stacked, self.bases = in_parts(sets.tensors)
        self.bases |= sets.bases
        for name in sets.buffers:
            # The caller's buffers are overwritten when the call ends, and backward may need the
            # values that they began with.
            self.stacked[name] = sets.tensors[name].clone()
        for name, positions in sets.positions.items():
            self.stacked[part_label(name, "positions")] = positions
        for position, value in arguments.per_set.items():
            self.stacked[_argument_label(position)] = value
        self.device = self.inventory.parameters[next(iter(layout.shapes))].device
        self.boundary: Boundary | None = None  # It is shown the tensors that the code uses.
        self.prefix: Prefix | None = None
        self.keeps_writes = False  # Whether sets that the code writes to come back, as buffers do.
        # Whether each set must run exactly once, in turn, and what to do before each if so.
        self.in_turn: Callable[[], object] | None = None
        # For a training step: the run's `LaterSteps.check`.
        self.check_later_steps: Callable[[Call], None] | None = None
        # For a trial: attributes to give the module's copy. It ends with those that have changed.
        self.carried: dict[Place, Any] | None = None
        # What tiles have seen the code do.
        self.stored: set[Place] = set()  # Only in a training step.
        self.written: set[str] = set()
        self.unreached: dict[str, set[int]] = {}  # For some weights, the sets that do not use them.
        self.pure = True

    def for_later(self) -> "Call":
        """A copy of the call that is safe to run again after it has returned."""
        later = shallow_copy(self)
        later.fn, later.prefix, later.boundary = frozen(self.fn), None, None
        return later

    def with_stacked(self, stacked: dict[str, Tensor]) -> "Call":
        changed = shallow_copy(self)
        changed.stacked = stacked
        return changed

    def part(self, rows: slice, stacked: dict[str, Tensor], arguments: list[Any]) -> "Call":
        """A copy of the call for some of its sets, with their tensors and argument leaves."""
        part = self.with_stacked(stacked)
        part.first, part.count = self.first + rows.start, rows.stop - rows.start
        part.arguments = shallow_copy(self.arguments)
        part.arguments.leaves = arguments
        return part

    def requires_grad(self, label: str) -> bool:
        """Whether a gradient will be taken in one of `stacked`."""
        if self.update is not None and label in self.update.trained:
            return True
        return self.stacked[label].requires_grad

    def reached(self) -> dict[str, Tensor]:
        """After a run, for each weight in `unreached` that only some sets use: which sets do."""
        return {
            name: torch.tensor([k not in skipped for k in range(self.count)], device=self.device)
            for name, skipped in self.unreached.items()
            if 0 < len(skipped) < self.count
        }

    def factored(self) -> list[str]:
        """The weights that have a base, and parts that differ between the sets."""
        return [name for name in dict.fromkeys(map(weight_of, self.stacked)) if name in self.bases]

    def draws(self, sets: range, anchor: Tensor | None = None, trial: bool = False) -> Draws:
        places = range(self.first + sets.start, self.first + sets.stop)
        return Draws(self.seed, self.randomness, places, anchor, trial, self.total)

    def by_name(self, stacked: Mapping[str, Tensor], exact_strides: bool) -> dict[str, Tensor]:
        """Rows of `self.stacked`, with each parameter in its own shape and dtype."""
        named = unflattened(stacked, self.layout) if FLAT in stacked else dict(stacked)
        for name in self.sparse:
            positions = named.pop(part_label(name, "positions"))
            named[name] = sparse.dense(named[name], positions, self.layout.shapes[name])
        for name in self.layout.shapes:
            if name in named:
                parameter = self.inventory.parameters[name]
                if named[name].dtype != parameter.dtype:  # Under autocast, or if dtypes are mixed.
                    named[name] = named[name].to(parameter.dtype)
                if exact_strides and named[name].layout == parameter.layout == torch.strided:
                    named[name] = strides.laid_out(named[name], parameter.stride())
        return named

    def shared_tensors(self) -> dict[str, Tensor]:
        """The module's tensors and the arguments that all sets share, by label."""
        leaves = enumerate(self.arguments.leaves)
        found = {
            name: t for name, t in self.inventory.tensors.items() if name not in self.layout.shapes
        }
        found |= {_argument_label(i): leaf for i, leaf in leaves if isinstance(leaf, Tensor)}
        return {label: tensor for label, tensor in found.items() if label not in self.stacked}

    # The rest gives one set its tensors. `per_set` holds its rows of `stacked`, by name.

    def function_for(self, copy: ModuleCopy, guard: Guard) -> Callable[..., Any]:
        """`fn`. In a training step, it also notes what the code stores on its `copy`."""
        if self.check_later_steps is None:
            return self.fn

        def noting(*args: Any, **kwargs: Any) -> Any:
            copy.attributes.assign(self.carried or {})
            result = self.fn(*args, **kwargs)
            changed = copy.attributes.changed(any(map(is_attribute, guard.written)))
            self.stored.update(changed)
            if self.carried is not None:
                self.carried = changed
            return result

        return noting

    def lend_state(self, per_set: Mapping[str, Tensor], guard: Guard) -> dict[str, Tensor]:
        """The parameters and buffers for a copy of the module."""
        state = {
            name: self._assemble(name, per_set, guard)
            if name in self.bases
            else guard.lend(name, per_set.get(name, value), name if name in per_set else "module")
            for name, value in self.inventory.tensors.items()
        }
        if TRACKED in guard.private:
            for name, parameter in self.inventory.parameters.items():
                if parameter.requires_grad and not stand_ins.is_tracked(state[name]):
                    state[name] = guard.tracked(state[name])
        return state

    def _assemble(self, name: str, per_set: Mapping[str, Tensor], guard: Guard) -> Tensor:
        """A factored weight stays in parts, unless the code is known to need it whole."""
        base = self.bases[name]
        weight = assembled(name, base, per_set)
        if isinstance(weight, Tensor):
            return weight
        if not weight.parts():
            # Only a tensor of the engine's own may be made to look like the parameter.
            own = base is self.inventory.tensors[name]
            return guard.lend(name, base if own else base.view_as(base))
        if name in guard.private:
            guard.written.add(name)
            return weight.dense()
        return Placeholder(weight.cast(), partial(NeedsCopies, [name]))

    def argument_labels(self) -> list[str]:
        return [_argument_label(i) for i in range(len(self.arguments.leaves))]

    def lend_arguments(
        self, per_set: Mapping[str, Tensor], guard: Guard, copy: ModuleCopy
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.arguments.leaves)
        # A tensor that is passed twice stays one tensor: attention checks `query is key`.
        lent: dict[tuple[int, bool], Tensor] = {}
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                label = _argument_label(i)
                key = (id(leaf), i in self.arguments.per_set)
                if key not in lent:
                    # One of the module's own tensors may be passed on purpose. It goes in as a
                    # view, so that it is not mistaken for one that the model reached by accident.
                    shared = leaf.view_as(leaf) if id(leaf) in copy.replaced else leaf
                    lent[key] = guard.lend(label, per_set.get(label, shared), "arguments")
                    if lent[key] is not shared and type(leaf) not in (Tensor, nn.Parameter):
                        stand_ins.dress(lent[key], leaf)
                leaves[i] = lent[key]
            elif is_own_array(leaf):
                leaves[i] = shallow_copy(leaf)
        return self.arguments.rebuild(
            leaves, lambda parts: copy.counterparts(self.blueprint.names(self.fn), parts)
        )

    def final_buffers(
        self, state: Mapping[str, Tensor], assigned: Mapping[str, Tensor], guard: Guard
    ) -> dict[str, Tensor]:
        """The values that the private buffers end with. `assigned` is what the code set anew."""
        buffers, final = self.inventory.buffers, dict(state)
        for name, value in assigned.items():
            if name not in buffers:
                continue
            if isinstance(value, Tensor) and value.shape == state[name].shape:
                final[name] = value
                guard.written.add(name)
            elif name in self.stacked:
                raise ValueError(
                    f"The model replaces buffer {name!r} with a value of another shape, so it "
                    "cannot be updated in place. Leave it out of the sets."
                )
        if not guard.written <= guard.private:
            raise NeedsCopies(guard.written)
        if not guard.private:
            return {}
        kept = [
            *buffers,
            *(n for n in self.layout.shapes if self.keeps_writes and n in self.stacked),
        ]
        return {name: final[name].detach() for name in kept if name in guard.private}


def _argument_label(position: int) -> str:
    return f"<argument {position}>"
