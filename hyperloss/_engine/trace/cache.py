"""Finding the record for a call, and making one if there is none."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.call import Call
from hyperloss._engine.changes import checksum_of
from hyperloss._engine.devices import policy
from hyperloss._engine.fallback import location
from hyperloss._engine.outcomes import Declined, Unsupported
from hyperloss._engine.sandbox.lender import NeedsPrecautions
from hyperloss._engine.trace.check import Observer, Result, Trail, check, where_it_leaves
from hyperloss._engine.trace.record import (
    KEEPS_A_TENSOR,
    Limits,
    RetraceWithSharedOps,
    TooLong,
    record,
)
from hyperloss._engine.trace.tape import Record, Tapes

F = TypeVar("F", bound=Callable[..., Any])

# More records than this for one kind of call mean that the code changes at every step.
_MOST_RECORDS = 16
# The code may fill a cache on its first run, and then turn out to have a number that changes.
_ATTEMPTS = 3
_KEEPS_CHANGING = Unsupported(
    f"it has been recorded {_MOST_RECORDS} times, and differs again. Pass a number that keeps "
    "changing as a tensor, apply a changing mask with `torch.where`, and drop entries of a sparse "
    "matrix by setting their values to 0"
)
_CHANGES = Declined("it does something else each time that it is run")


class Match(NamedTuple):
    """A record that holds for a call, and the call's values for its inputs, less the draws."""

    record: Record
    inputs: list[Tensor]
    result: Result  # Its tensors have no values. All else in it is the call's own.


def why_not_recordable(call: Call) -> str | None:
    """Why no call can be recorded in this setting, whatever its code does."""
    if _torch.transformed():
        return "it runs under a torch.func transform"
    if policy.is_capturing(call.device):
        return "a CUDA graph is being captured around it"
    if call.blueprint.scripts:
        return "it has TorchScript modules"
    if _torch.operators_are_watched() or _torch.functions_are_watched():
        return "a torch function mode or dispatch mode is active, which must see it run"
    if replaced := _torch.replaced_operators():  # A tape would not show torch's own calls of it.
        return f"the program has replaced `{min(replaced)}`"
    if not all(map(_torch.is_strided, call.stacked.values())):
        return "a per-set tensor is sparse or a subclass"
    return None


def _outside_inference_mode(fn: F) -> F:
    """Run `fn` under `no_grad` in place of inference mode, which keeps composite ops whole."""

    @wraps(fn)
    def wrapped(*args: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return fn(*args)
        with torch.inference_mode(False), torch.no_grad():
            return fn(*args)

    return cast(F, wrapped)


@_outside_inference_mode
def find_recorded(call: Call, tapes: Tapes, observer: Observer) -> Match | None:
    """As `find`, among the records that exist, and with an observer."""
    trail = check(call, tapes, observer)
    return trail and _match(call, trail)


@_outside_inference_mode
def find(
    call: Call, tapes: Tapes, limits: Limits, before_recording: Callable[[], None]
) -> Match | Declined:
    """The record that the call's code follows. If there is none, the code is recorded."""
    trail = check(call, tapes) if tapes.count else None
    if trail and (match := _match(call, trail)):
        return match
    before_recording()
    declined = _CHANGES
    for _ in range(_ATTEMPTS):
        if tapes.count >= _MOST_RECORDS:
            return Declined(_KEEPS_CHANGING.at(where_it_leaves(call, tapes)))
        try:
            _record(call, tapes, _changing_numbers(trail), limits)
        except Unsupported as reason:
            declined = Declined(reason.at(location(reason)), isinstance(reason, TooLong))
            if str(reason) != KEEPS_A_TENSOR:
                return declined
        except Exception as error:  # The general path raises it again, if it is the user's.
            _torch.raise_hidden_interrupt(error)
            return Declined(f"it raised {type(error).__name__} while it was recorded")
        trail = check(call, tapes)
        if trail and (match := _match(call, trail)):
            seen = _values(call, trail)
            if (again := check(call, tapes)) and _values(call, again) == seen:
                return match
            tapes.start_over()
            return _CHANGES
    return declined


def _values(call: Call, trail: Trail) -> list[Any]:
    """What must come out the same if the code is run twice. The module's tensors are protected."""
    made = trail.shared[len(call.factored()) :]
    given = [tensor for tensor in made if id(tensor) not in call.inventory.names]
    return [id(trail.records), repr(trail.numbers), *(checksum_of(t).tolist() for t in given)]


def _record(call: Call, tapes: Tapes, lift: set[int], limits: Limits) -> None:
    """Each restart adds to what `tapes` knows of the code, so there are few."""
    while True:
        try:
            return record(call, tapes, lift, limits)
        except NeedsPrecautions as needed:
            if (more := tapes.precautions.union(needed.needed)) == tapes.precautions:
                raise Unsupported(
                    "it writes to a tensor that is not a buffer or argument"
                ) from None
            tapes.start_over(precautions=more)
        except RetraceWithSharedOps as needed:
            tapes.start_over(**needed.changes)
        except Unsupported:
            if not tapes.prefers_shared_ops:
                raise
            tapes.start_over(prefers_shared_ops=False, with_shared_ops=False)


def _changing_numbers(trail: Trail | None) -> set[int]:
    if trail is None:
        return set()
    return {
        position
        for position, number in enumerate(trail.numbers)
        if any(known.constants.get(position) != number for known in trail.records)
    }


def _match(call: Call, trail: Trail) -> Match | None:
    numbers = trail.numbers
    for known in trail.records:
        if all([numbers[position] == value for position, value in known.constants.items()]):  # noqa: C419
            inputs = [*call.stacked.values(), *trail.shared]
            for position, dtype in known.lifted.items():
                number = numbers[position]
                inputs.append(torch.scalar_tensor(number, dtype=dtype, device=call.device))
            return Match(known, inputs, trail.result)
    return None
