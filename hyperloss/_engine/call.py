"""One call to the engine: a function of one module, K sets, and perhaps an optimiser step."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core import sparse
from hyperloss._core.factors import part_label, weight_of
from hyperloss._core.in_place import InPlace
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.sets import FLAT, Sets, assembled, in_parts, unflattened
from hyperloss._engine.arguments import Arguments, argument_label
from hyperloss._engine.autograd.walking import Boundary
from hyperloss._engine.sandbox import stand_ins, strides
from hyperloss._engine.sandbox.attributes import Place, is_own_array
from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.closures import frozen
from hyperloss._engine.sandbox.draws import Draws, Seed
from hyperloss._engine.sandbox.lender import Lender, NeedsPrecautions, is_attribute
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.sandbox.numbers import Number, call_with_numbers
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.sandbox.prefix import Prefix

Tensors = dict[Any, Tensor]

LONGEST_LOOP = 16  # The most training steps in one launch.


class UpdateRule(NamedTuple):
    """An optimiser's arithmetic, which a backend may build into the graph of a step.

    `apply(weights, gradients, tensors, numbers)` gives a dict of new `[K, ...]` tensors, under the
    keys of the weights and tensors that they replace. It is hashable, and depends on nothing but
    its arguments. With `set_axes=0` it takes one set's tensors, and scalar tensors for `numbers`.
    """

    apply: Callable[..., Tensors]
    tensors: Tensors  # Each is a scalar, or leads with K.
    numbers: list[float]
    dtype: torch.dtype  # Of the tensor in which a kernel gets the `numbers`.
    in_place: InPlace | None = None  # Which of the `tensors` and weights may be overwritten.


@dataclass
class Memo:
    """Where the engine may keep, from step to step, what the trained weights do not affect."""

    kept: Any = None
    # Whether the user's code runs between the steps, and so might write through `.data` or NumPy.
    is_exposed: bool = True


class Lookahead(NamedTuple):
    """The steps that will follow a training step, which the engine may run in the same launch."""

    batches: Sequence[tuple[Any, ...]]
    seeds: Sequence[Seed]
    # The rule for the step with `batches[i]`, or None if its formula differs from this step's.
    rule: Callable[[int], UpdateRule | None]
    total: int  # The steps of the whole loop, counting those that are done.
    ends_in_loss: bool  # Whether only the loss on the last batch is wanted, and no final state.


class Update(NamedTuple):
    """Makes a call of a loss into a training step, which gives a `Stepped`."""

    trained: tuple[str, ...]  # The weights to train.
    rule: UpdateRule | None
    grad_enabled: bool  # Whether the updated tensors should be differentiable.
    exact: bool  # Whether the losses and their gradients should be too.
    transient: bool = False  # Whether the caller promises to run backward at once or never.
    needs_values: bool = True  # False if the caller only runs backward from the results.
    memo: Memo | None = None
    lookahead: Lookahead | None = None


class Stepped(NamedTuple):
    """The result of a training step: either the gradients, or what the rule makes of them."""

    result: Any  # Of the loss function, on the last batch that was used.
    gradients: Tensors | None = None
    updated: Tensors | None = None
    # `[K]` flags, for each weight that only some sets' losses use. The other rows are zeros.
    reached: Mapping[str, Tensor] = MappingProxyType({})
    # For each tensor in the result, whether it would require a gradient in an exact step.
    differentiable: Sequence[bool] = ()
    batches: int = 1  # How many were used, counting those of the lookahead.


@dataclass(slots=True)
class Observed:
    """What the user's code has been seen to do. The copies of a call share one."""

    stored: set[Place] = field(default_factory=set)  # Attributes that it sets in a training step.
    written: set[str] = field(default_factory=set)  # The labels of borrowed tensors.
    # For each weight that the caller has entered, the sets that do not use it.
    unreached: dict[str, set[int]] = field(default_factory=dict)
    pure: bool = True  # Whether `Mode.pure` held in every tile.
    # For a trial: attributes to give the module's copy. It ends with those that have changed.
    carried: dict[Place, Any] | None = None
    plan: Any = None  # The `GuardedPlan` that ran the call, if calls like it need no planning.
    has_float16: bool = False  # Whether any operator gives a float16 result.
    has_answers: bool = False  # Whether that plan holds only for the present values of settings.


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """`fn(model, *args, **kwargs)` for each of K sets, checked and ready to be planned.

    Running a call changes nothing outside it, and running it again gives the same result.
    """

    blueprint: Blueprint
    layout: Layout
    fn: Callable[..., Any]
    arguments: Arguments
    stacked: dict[str, Tensor]  # Every tensor that has a K axis, by label. See `stacked_tensors`.
    bases: dict[str, Tensor]  # What the sets share of each factored weight.
    sparse: tuple[str, ...]  # The weights that are lists of entries.
    # Buffers that each set has just as the module does, which are read from the module instead.
    # Each has its position among the tensors of the sets.
    constant: dict[str, int]
    settings: tuple[str, ...]  # Those of `stacked` that stand for plain attributes of the module.
    count: int  # K.
    total: int  # K, counting the sets of all ranks.
    device: torch.device
    randomness: str
    seed: Seed
    is_loss: bool
    first: int = 0  # Where its sets begin among those of all ranks, which decides their draws.
    update: Update | None = None
    # Expressions in the settings, each with the value that it has in all sets. See `groups`.
    answers: tuple[tuple[Any, Any], ...] = ()
    # Collects the outside tensors that the code reads, so that their gradients can be returned.
    boundary: Boundary | None = None
    prefix: Prefix | None = None
    keeps_writes: bool = False  # Whether sets that the code writes to come back, as buffers do.
    # If each set must run exactly once, in turn: what to do before each.
    in_turn: Callable[[], object] | None = None
    check_later_steps: "Callable[[Call], bool] | None" = None  # `LaterSteps.check`, in training.
    observed: Observed = field(default_factory=Observed)

    @property
    def inventory(self) -> Inventory:
        return self.blueprint.inventory

    @property
    def hoists(self) -> bool:
        """Whether it is a training step that may reuse what the trained weights do not affect."""
        return self.update is not None and self.update.memo is not None

    def numbers(self) -> tuple[str, ...]:
        """The settings that are Python numbers in the module."""
        own = self.inventory.settings if self.settings else {}
        return tuple([name for name in self.settings if not isinstance(own[name].value, Tensor)])

    def may_overflow(self) -> bool:
        """Once it is planned: whether it is in mixed precision, with float16 as the narrow dtype.

        A set whose gradients are not finite must then skip its step, as with a GradScaler.
        """
        own = self.inventory.parameters
        return self.observed.has_float16 and any(
            own[name].dtype != torch.float16 for name in self.layout.shapes
        )

    def for_later(self) -> "Call":
        """A copy of the call that is safe to run again after it has returned."""
        return replace(self, fn=frozen(self.fn), prefix=None, boundary=None)

    def part(self, rows: slice, stacked: dict[str, Tensor], leaves: list[Any]) -> "Call":
        """A copy of the call for some of its sets, with their tensors and argument leaves."""
        first, count = self.first + rows.start, rows.stop - rows.start
        arguments = self.arguments.with_leaves(leaves, rows.start)
        return replace(self, stacked=stacked, arguments=arguments, first=first, count=count)

    def requires_grad(self, label: str) -> bool:
        """Whether a gradient will be taken in one of `stacked`."""
        if self.update is not None and label in self.update.trained:
            return True
        return self.stacked[label].requires_grad

    def reached(self) -> dict[str, Tensor]:
        """After a run, for each weight in `unreached` that only some sets use: which sets do."""
        return {
            name: torch.tensor([k not in skipped for k in range(self.count)], device=self.device)
            for name, skipped in self.observed.unreached.items()
            if 0 < len(skipped) < self.count
        }

    def factored(self) -> list[str]:
        """The weights that have a base, and parts that differ between the sets."""
        names = dict.fromkeys(map(weight_of, self.stacked)) if self.bases else ()
        return [name for name in names if name in self.bases]

    def factored_bases(self) -> list[Tensor]:
        return [self.bases[name] for name in self.factored()]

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
        found |= {argument_label(i): leaf for i, leaf in leaves if isinstance(leaf, Tensor)}
        return {label: tensor for label, tensor in found.items() if label not in self.stacked}

    # The rest gives one set its tensors. `per_set` holds its rows of `stacked`, by name.

    def on_copy(self, fn: Any, copy: ModuleCopy, lender: Lender) -> Callable[..., Any]:
        """`fn`, ready to run on `copy`. In a training step, it notes what the code stores there."""
        if names := [name for name in self.settings if type(copy.tensors[name]) is Number]:
            fn = partial(call_with_numbers, names, dict(self.answers), fn)
        if self.check_later_steps is None:
            return fn

        def noting(*args: Any, **kwargs: Any) -> Any:
            copy.attributes.assign(self.observed.carried or {})
            result = fn(*args, **kwargs)
            changed = copy.attributes.changed(any(map(is_attribute, lender.written)))
            self.observed.stored.update(changed)
            if self.observed.carried is not None:
                self.observed.carried = changed
            return result

        return noting

    def lend_state(
        self, per_set: Mapping[str, Tensor], lender: Lender, is_alone: bool = False
    ) -> dict[str, Tensor]:
        """The parameters, buffers and settings for a copy of the module.

        Args:
            is_alone: Whether the copy is for one set's values, and so can have its real numbers.
        """
        state = {
            name: self._lend_factored(name, per_set, lender)
            if name in self.bases
            else lender.lend(name, per_set.get(name, value), name if name in per_set else "module")
            for name, value in self.inventory.tensors.items()
        }
        if lender.precautions.track_gradients:
            for name, parameter in self.inventory.parameters.items():
                if parameter.requires_grad and not stand_ins.is_tracked(state[name]):
                    state[name] = lender.tracked(state[name])
        for name in self.settings:
            state[name] = self._lend_setting(name, per_set[name], lender, is_alone)
        return state

    def _lend_setting(self, name: str, value: Tensor, lender: Lender, is_alone: bool) -> Any:
        if isinstance(self.inventory.settings[name].value, Tensor):
            return lender.lend(f"<attribute {name}>", value, name)
        if name in (answers := dict(self.answers)):
            return answers[name]
        return value.item() if is_alone else Number(name, value, not value.is_floating_point())

    def _lend_factored(self, name: str, per_set: Mapping[str, Tensor], lender: Lender) -> Tensor:
        if name in per_set:  # A recording has assembled it already.
            return per_set[name]
        return self.assemble(name, self.bases[name], per_set, lender)

    def assemble(
        self, name: str, base: Tensor, per_set: Mapping[str, Tensor], lender: Lender
    ) -> Tensor:
        """A factored weight stays in parts, unless the code is known to need it whole."""
        weight = assembled(name, base, per_set)
        if isinstance(weight, Tensor):
            return weight
        if not weight.parts():
            # Only a tensor of the engine's own may be made to look like the parameter.
            own = base is self.inventory.tensors[name]
            return lender.lend(name, base if own else base.view_as(base))
        if name in lender.private:
            lender.written.add(name)
            return weight.dense()
        return Placeholder(weight.cast(), partial(NeedsPrecautions, [name]))

    def argument_labels(self) -> list[str]:
        return [argument_label(i) for i in range(len(self.arguments.leaves))]

    def lend_arguments(
        self, per_set: Mapping[str, Tensor], lender: Lender, copy: ModuleCopy
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.arguments.leaves)
        # A tensor that is passed twice stays one tensor: attention checks `query is key`.
        lent: dict[tuple[int, bool], Tensor] = {}
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                label = argument_label(i)
                key = (id(leaf), i in self.arguments.per_set)
                if key not in lent:
                    # One of the module's own tensors may be passed on purpose. It goes in as a
                    # view, so that it is not mistaken for one that the model reached by accident.
                    shared = leaf.view_as(leaf) if id(leaf) in copy.replaced else leaf
                    lent[key] = lender.lend(label, per_set.get(label, shared), "arguments")
                    if lent[key] is not shared and type(leaf) not in (Tensor, nn.Parameter):
                        stand_ins.dress(lent[key], leaf)
                leaves[i] = lent[key]
            elif is_own_array(leaf):
                leaves[i] = shallow_copy(leaf)
        return self.arguments.rebuild(
            leaves, lambda parts: copy.counterparts(self.blueprint.names(self.fn), parts)
        )

    def final_buffers(
        self, state: Mapping[str, Tensor], assigned: Mapping[str, Tensor], lender: Lender
    ) -> dict[str, Tensor]:
        """The values that the private buffers end with. `assigned` is what the code set anew."""
        buffers, final = self.inventory.buffers, dict(state)
        for name, value in assigned.items():
            if name not in buffers:
                continue
            if isinstance(value, Tensor) and value.shape == state[name].shape:
                final[name] = value
                lender.written.add(name)
            elif name in self.stacked or name in self.constant:
                raise ValueError(
                    f"The model replaces buffer {name!r} with a value of another shape, so it "
                    "cannot be updated in place. Leave it out of the sets."
                )
        if not lender.written <= lender.private:
            raise NeedsPrecautions(lender.written)
        if not lender.private:
            return {}
        kept = [
            *buffers,
            *(n for n in self.layout.shapes if self.keeps_writes and n in self.stacked),
        ]
        return {name: final[name].detach() for name in kept if name in lender.private}


def stacked_tensors(
    sets: Sets, constant: Collection[str], arguments: Arguments
) -> tuple[Tensors, Tensors]:
    """A call's `stacked` and `bases`. The sets come first, and the `PerSet` arguments last."""
    stacked, bases = in_parts({k: t for k, t in sets.tensors.items() if k not in constant})
    for name in sets.buffers.keys() & stacked.keys():
        # The caller's buffers are overwritten when the call ends, and backward may need the
        # values that they began with.
        stacked[name] = sets.tensors[name].clone()
    for name, positions in sets.positions.items():
        stacked[part_label(name, "positions")] = positions
    return stacked | arguments.stacked(), bases | sets.bases
