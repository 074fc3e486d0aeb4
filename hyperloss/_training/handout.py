"""What `Trainer.sets` gives out, and how writes to it reach the run.

Some of those tensors share the run's memory, and others cannot, such as a sparse weight in its
dense form. So all are watched alike, and one that has changed is assigned before the run is next
used. After a step they belong to the user, and the run has other tensors.
"""

import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.factors import weight_of
from hyperloss._core.in_place import HANDOUTS_BY_BUFFER
from hyperloss._core.numerics import is_differentiated
from hyperloss._core.sets import in_parts, resolve_names
from hyperloss._engine import Tensors, Watched
from hyperloss._torch.pytree import treat_as_dict
from hyperloss._training.current import CurrentRun
from hyperloss._training.run import Run
from hyperloss._training.starting import read_start
from hyperloss._training.state import GATE
from hyperloss._training.window import mark_as_trained

# By the id of each `LiveSets`. The engine copies the attributes of a dict that it gets as data.
_HANDOUTS: weakref.WeakValueDictionary[int, "Handout"] = weakref.WeakValueDictionary()


class LiveSets(dict[str, Tensor]):
    """The dict from `Trainer.sets`. Until the run moves on, it passes assignments to the run."""

    def _handout(self) -> "Handout | None":
        handout = _HANDOUTS.get(id(self))
        known = handout and handout.dicts.get(id(self))
        return handout if known and known() is self else None

    def __setitem__(self, name: str, value: Tensor) -> None:
        self.update({name: value})

    @_torch.entry_point
    def update(self, *args: Any, **kwargs: Any) -> None:
        new = dict(*args, **kwargs)
        if (handout := self._handout()) is not None:
            new = handout.write(new)
        super().update(new)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, name: str, value: Any = None) -> Tensor:
        if name not in self:
            self[name] = value
        return self[name]

    def _check_removal(self) -> None:
        if self._handout() is not None:
            raise TypeError(
                "Nothing can be removed from a Trainer's sets. For a dict of your own, use "
                "`dict(run.sets)`."
            )

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            self._check_removal()
        return super().pop(name, *default)

    def popitem(self) -> tuple[str, Tensor]:
        self._check_removal()
        return super().popitem()

    def clear(self) -> None:
        self._check_removal()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """`torch.load` accepts an OrderedDict with `weights_only=True`, but no call of `dict`."""
        return OrderedDict, (), None, None, iter(self.items())


treat_as_dict(LiveSets)


class _Given(NamedTuple):
    """A tensor that the user has. Its parts are itself, or those of its factors."""

    tensor: Tensor
    addresses: list[int]  # An assignment to `.data` changes these.
    # A factored weight with a mask has parts that are computed from those of the run.
    computed: list[tuple[Watched, Tensor]]

    def is_replaced(self) -> bool:
        moved = list(map(_torch.memory_key, _parts(self.tensor))) != self.addresses
        return moved or not all(watched.stands_for(part) for watched, part in self.computed)


class Handout:
    """The tensors that a run has given out since the last `close`."""

    def __init__(self, current: CurrentRun) -> None:
        self._current = current
        self.dicts: dict[int, weakref.ref[LiveSets]] = {}  # By id, which a later object may reuse.
        # The memory that is given out, for all ranks' members, with the run's graph.
        self._held: dict[str, tuple[Tensor, Watched]] = {}
        self._given: dict[tuple[str, bool], _Given] = {}  # By name, and with a graph or without.

    def read(self) -> LiveSets:
        self.absorb()
        run, with_graph = self._current.guarded(), is_differentiated()
        if run.window is not None and run.window.first_step is not None:
            mark_as_trained(run.state.weights.values())
        with _tracking():
            parts = self._all_held()
            own = set(map(_torch.memory_key, parts.values()))
            aliases = {k: t.view_as(t) if with_graph else t.detach() for k, t in parts.items()}
        sets = LiveSets(run.assembled(aliases))
        for name, tensor in sets.items():
            given = self._given.get((name, with_graph))
            if given is None or (given.tensor.is_leaf and given.tensor.requires_grad):
                keys = {_torch.memory_key(part): part for part in _parts(tensor)}
                computed = [(Watched(t, True), t) for key, t in keys.items() if key not in own]
                addresses = list(map(_torch.memory_key, _parts(tensor)))
                given = self._given[name, with_graph] = _Given(tensor, addresses, computed)
            dict.__setitem__(sets, name, given.tensor)
        self.dicts[id(sets)] = weakref.ref(sets)
        _HANDOUTS[id(sets)] = self
        return sets

    def write(self, new: dict[str, Tensor]) -> dict[str, Tensor]:
        """Assign items. Returns what the run then has for them, which later writes reach too."""
        self.absorb()
        named = self._checked(new)
        run = self._current.assigned(named)
        self._forget(named)
        self._current.set(run)
        sets = self.read()
        return {name: sets[name] for name in named}

    def _checked(self, new: Mapping[str, Tensor]) -> dict[str, Tensor]:
        run = self._current.guarded()
        named, own = resolve_names(new, run.inventory, "sets"), run.inventory.parameters
        shapes = run.evaluator.layout.shapes.items()
        others = {
            name: own[name].detach().expand(run.members.total, *shape) for name, shape in shapes
        }
        checked = read_start(run.evaluator, others | named)[1]
        return {name: checked[name] for name in named}

    def _assign(self, new: Mapping[str, Tensor]) -> None:
        self._current.set(self._current.assigned(self._checked(new)))

    def absorb(self) -> None:
        """Assign whatever has been changed in place."""
        if not self._held:
            return
        for (name, _), given in list(self._given.items()):
            if given.is_replaced():
                try:
                    with _tracking():
                        self._assign({name: given.tensor})
                except (TypeError, ValueError) as error:
                    self._forget([name])
                    error.add_note(f"`run.sets[{name!r}]` was changed in place. That is undone.")
                    raise
                self._forget([name])
        edited = [key for key, (t, watched) in self._held.items() if not watched.stands_for(t)]
        if not edited:
            return
        with _tracking():
            sets = self._current.guarded().assembled(self._all_held())
            self._assign({name: sets[name] for name in map(weight_of, edited)})
            assigned = _gathered(self._current.guarded())
            for key, (tensor, _) in list(self._held.items()):
                if key in edited:
                    tensor.data.copy_(assigned[key].detach())  # A mask may have changed the values.
                self._hold(key, tensor)

    def detach(self) -> None:
        self._given = {}
        for key, (tensor, _) in list(self._held.items()):
            self._hold(key, tensor.detach())

    def close(self) -> set[int]:
        """Stop watching the tensors. Returns their memory keys, as the run may still share them."""
        memory = {_torch.memory_key(tensor) for tensor, _ in self._held.values()}
        self.dicts, self._given, self._held = {}, {}, {}
        return memory

    def let_go(self, memory: int) -> None:
        """A call is about to update a buffer, which from then on is only the user's."""
        self.absorb()
        self._forget([k for k, (t, _) in self._held.items() if _torch.memory_key(t) == memory])

    def _all_held(self) -> Tensors:
        run = self._current.guarded()
        found = _gathered(run)
        for key, tensor in found.items():
            if key not in self._held:
                self._hold(key, tensor.clone() if key in run.state.buffers else tensor)
        return {key: self._held[key][0] for key in found}

    def _hold(self, key: str, tensor: Tensor) -> None:
        state, memory = self._current.guarded().state, _torch.memory_key(tensor)
        # A write through `.data` or NumPy shows only in the values.
        is_shared = key in state.weights and _torch.memory_key(state.weights[key]) == memory
        by_value = not (tensor.is_meta or (is_shared and (key, GATE) not in state.slots))
        self._held[key] = tensor, Watched(tensor, by_value)
        if key in state.buffers:
            HANDOUTS_BY_BUFFER[memory] = self

    def _forget(self, names: Collection[str]) -> None:
        self._given = {key: given for key, given in self._given.items() if key[0] not in names}
        self._held = {key: held for key, held in self._held.items() if weight_of(key) not in names}


def _tracking() -> AbstractContextManager[Any]:
    """Turn gradients on, so that a write keeps the run's graph even if noticed under `no_grad`."""
    return torch.inference_mode(False)


def _gathered(run: Run) -> Tensors:
    with run.members.ranks.together():
        return run.members.gather(run.sets())


def _parts(tensor: Tensor) -> list[Tensor]:
    return list(in_parts({"": tensor})[0].values())
