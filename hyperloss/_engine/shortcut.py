"""From the sets, as the user gives them, straight to a guarded plan."""

from typing import Any
from weakref import ref

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.sets import Sets, SetsLike
from hyperloss._engine.call import Call
from hyperloss._engine.devices import policy
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.plan import GuardedPlan
from hyperloss._engine.stacked import Stacked


class Shortcut:
    """Runs calls whose sets, and torch's settings, are like those of an earlier call."""

    def __init__(self, call: Call, sets: SetsLike, checked: Sets) -> None:
        self.is_loss, self._type, self._settings = call.is_loss, type(sets), _torch.SettingsGuard()
        self._plan: GuardedPlan = call.observed.plan
        self._keys, tensors = _items(sets)
        self._first, self._stacked = ref(tensors[0]), Stacked.behind(tensors[0])
        self._check = _torch.tensor_guard(tensors)
        places = {id(tensor): i for i, tensor in enumerate(tensors)}
        order = {name: places[id(tensor)] for name, tensor in checked.tensors.items()}
        buffers = [name for name in checked.buffers if name not in call.constant]
        self._order, self._buffers = [*order.values()], {n: order[n] for n in buffers}
        self._count, self._may_capture = call.count, policy.is_accelerator(call.device)

    def run(self, sets: Any, *call: Any) -> Outcome | None:
        """None if the call must be planned. `call` is `(module, fn, args, kwargs, seed)`."""
        if type(sets) is not self._type or not self._settings.hold():
            return None
        keys, tensors = _items(sets)
        if keys != self._keys or not self._check(*tensors):
            return None
        stacked = Stacked.behind(tensors[0]) if keys and tensors[0] is not self._first() else None
        is_new = stacked is not self._stacked
        if stacked and is_new and (stacked.logged or not stacked.includes(call[0])):
            return None  # Its modules have not been compared with the Target's.
        if self._may_capture and policy.is_capturing(tensors[0].device):
            return None
        if not self._buffers:
            return self._plan.run([*map(tensors.__getitem__, self._order)], *call)
        buffers: Any = {name: tensors[i] for name, i in self._buffers.items()}
        copies = {i: tensors[i].clone() for i in self._buffers.values()}  # See `stacked_tensors`.
        outcome = self._plan.run([copies.get(i, tensors[i]) for i in self._order], *call)
        if outcome is not None and outcome.buffers:
            Sets(self._count, {}, buffers).write_back(outcome.buffers)
        return outcome


def shortcut_for(call: Call, sets: SetsLike, checked: Sets) -> Shortcut | None:
    """None unless the call has guards, and its sets were used just as they were given."""
    if call.observed.plan is None or call.bases or call.observed.has_answers:
        return None
    tensors = _items(sets)[1]
    is_as_given = sorted(map(id, tensors)) == sorted(map(id, checked.tensors.values()))
    is_distinct = len(set(map(id, tensors))) == len(tensors)
    return Shortcut(call, sets, checked) if is_as_given and is_distinct else None


def _items(sets: Any) -> tuple[Any, list[Tensor]]:
    if isinstance(sets, dict):
        return [*sets], [*sets.values()]
    return None, [sets]
