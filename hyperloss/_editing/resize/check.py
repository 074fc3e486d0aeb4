"""Testing an edit on copies before it is applied.

The graph does not show which sizes are written into the Python code, and an unusual operator may
mix units unnoticed. So each edit is tested with random weights: every layer's output must match
that of the unedited module with the outgoing weights of the removed units set to zero. The
copies are lazy, so only the weights of the layer that is running take memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, combinations, islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._editing.resize import attributes
from hyperloss._editing.resize.attributes import Attribute
from hyperloss._editing.resize.borrowing import borrow, in_float32, replace
from hyperloss._editing.resize.comparing import Differs, Expected, agree, sketch, weighted_layers
from hyperloss._editing.resize.edit import Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.structure import removed_prefixes
from hyperloss._engine import memory

Part = TypeVar("Part")
_MOST_GUESSES = 24  # How many sets of attributes are tried at each place where the module fails.
_LARGE = 2**20  # A random Linear or Embedding weight with more entries stays a strided view.
# What a forward may raise when one of its sizes is wrong.
_SIZE_ERRORS = RuntimeError, ValueError, IndexError, AssertionError, TypeError, AttributeError


class _Failure(NamedTuple):
    seen: list[str]  # The layers whose outputs were right before it.
    message: str


class Checker:
    """Tests edits of one module, which it does not change."""

    @torch.no_grad()
    def __init__(self, module: nn.Module, example: Example) -> None:
        self.module, self.example = _randomised(module), example.widened()
        if example.row_count() > 2:  # Two rows show as much, if they run the same layers.
            few = self.example.rows(slice(2))
            if layers_run(self.module, few) == (layers_run(self.module, self.example) or set()):
                self.example = few
        other = self.example.in_mode(not example.training)
        self.runs_in_other_mode = layers_run(self.module, other) is not None
        self._following: set[Attribute] = set()  # Those that earlier edits needed.

    @torch.no_grad()
    def complete(self, edit: Edit, exact: bool) -> Edit:
        """Add the attributes that must follow to the edit. Raise ValueError if it cannot work.

        Args:
            exact: Whether the outputs must stay as they are. Otherwise, norms may see fewer units,
                and routers fewer experts.
        """
        before = borrow(self.module, lazy=True)
        edit.disconnect(before)
        expected = Expected(before, self.example, edit, exact)
        options = attributes.candidates(edit.units, edit.new_size)
        gone = removed_prefixes(edit.records)

        def records(chosen: set[Attribute]) -> dict[str, Tensor]:
            items = (item for attribute in chosen for item in options[attribute].items())
            return edit.records | {key: value for key, value in items if not key.startswith(gone)}

        def attempt(chosen: set[Attribute]) -> _Failure | None:
            after, seen = borrow(self.module, lazy=True), list[str]()
            edit.disconnect(after, only_emptied=True)
            edit.apply(after, self.example, records(chosen))
            message = self._difference(after, edit, expected, seen)
            return None if message is None else _Failure(seen, message)

        chosen = {a for a in options if a.is_count() or a in self._following}
        failure = attempt(chosen)
        while failure:
            suspects = _running_after(edit, failure.seen)
            for guess in _guesses(chosen, [a for a in options if a.owner in suspects]):
                if (outcome := attempt(guess)) is None or len(outcome.seen) > len(failure.seen):
                    chosen, failure = guess, outcome
                    break
            else:
                raise ValueError(failure.message)
        memory.trim_heap()
        self._following |= chosen
        edit.records = records(chosen)
        return edit

    def _difference(
        self, after: nn.Module, edit: Edit, expected: Expected, seen: list[str]
    ) -> str | None:
        """Why `after` fails the test, or None. Adds each layer whose output is right to `seen`."""
        example, reason = edit.example_after(self.example), edit.units.why_fixed(edit.copies != 1)
        try:
            results = example.watch(after, expected.watched(after), partial(expected.compare, seen))
        except Differs as layer:
            cause = reason or "something before it computes across units, or relies on their order"
            return f"The resize would change what reaches '{layer}': {cause}."
        except _SIZE_ERRORS as error:
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            return f"The resized module would not run ({cause}). {_hint(edit)}"
        other = example.in_mode(not example.training)
        if self.runs_in_other_mode and layers_run(after, other) is None:
            mode = "train" if other.training else "eval"
            return (
                f"The resized module would not run in {mode} mode, "
                "where its forward uses other layers or has a size written into it."
            )
        for (shape, old), new in zip(expected.results, results, strict=False):
            is_same = new.shape == shape and agree(sketch(torch.atleast_1d(new), -1), old)
            if edit.grows and new.shape == shape and not is_same:
                return (
                    "The new units would change the module's output: they are summed into it, as "
                    "by a dot product, with no later layer whose weights could start at zero."
                )
            if not edit.grows and not is_same:
                return "Removing the units would change the module's output."
        return None


def _hint(edit: Edit) -> str:
    owners = edit.units.inventory.owners
    for slot in edit.sources:
        if slot.axis == 0 and isinstance(owners.get(slot.name), nn.Embedding):
            return (
                f"The resize also removes rows of {slot.layer!r}, and renumbers the others. "
                "The example may have only ids that are left."
            )
    return (
        "Its forward may have a size written into it, as in `x.view(-1, 400)`, or take it from "
        "another layer. Or it may need as many units in each piece of a `chunk`."
    )


def _running_after(edit: Edit, seen: list[str]) -> set[type]:
    """The classes whose forward runs between the last layer that was `seen` and the next one."""
    recording, root = edit.units.recording, edit.units.inventory.root
    calls = recording.calls.get(seen[-1], []) if seen else []
    start = calls[min(seen.count(seen[-1]), len(calls)) - 1].nodes.start if calls else 0
    gone = removed_prefixes(edit.records)
    later = [n for n in weighted_layers(root) if not f"{n}.".startswith(gone)]
    ends = (
        c.nodes.stop for n in later for c in recording.calls.get(n, ()) if c.nodes.start > start
    )
    stop = min(ends, default=len(recording.nodes))
    return {
        type(root.get_submodule(name))
        for name, calls in recording.calls.items()
        if any(call.nodes.start <= stop and call.nodes.stop >= start for call in calls)
    }


def _guesses(chosen: set[Attribute], options: list[Attribute]) -> Iterator[set[Attribute]]:
    """Other choices among the options, the nearest first."""
    changes = chain.from_iterable(combinations(options, count) for count in (1, 2, 3))
    return (chosen.symmetric_difference(change) for change in islice(changes, _MOST_GUESSES))


def failing(parts: Sequence[Part], attempt: Callable[[list[Part]], object]) -> dict[int, str]:
    """Bisect for the parts that make `attempt` raise ValueError. Returns index -> message."""
    accepted: list[Part] = []

    def search(start: int, stop: int) -> dict[int, str]:
        try:
            attempt([*accepted, *parts[start:stop]])
        except ValueError as error:
            if stop - start == 1:
                return {start: str(error)}
            return search(start, (start + stop) // 2) | search((start + stop) // 2, stop)
        accepted.extend(parts[start:stop])
        return {}

    return search(0, len(parts)) if parts else {}


def layers_run(module: nn.Module, example: Example) -> set[str] | None:
    """The names of the weighted layers that run, or None if the module raises."""
    names: set[str] = set()
    try:
        example.watch(module, weighted_layers(module), lambda name, *_: names.add(name))
    except Exception as error:  # In train mode, it may want labels that the example lacks.
        _torch.raise_hidden_interrupt(error)
        return None
    return names


def _randomised(module: nn.Module) -> nn.Module:
    """A copy with random weights, because zeros in the real ones could hide a mistake."""
    copy, generator = in_float32(module), torch.Generator().manual_seed(0)
    inventory = Inventory(copy)
    for name, tensor in inventory.tensors.items():
        is_learned = name in inventory.parameters or "running_" in name
        if tensor.is_floating_point() and tensor.numel() and is_learned:
            # The rows are windows that slide over one sequence, which takes little memory.
            length = tensor.shape[-1] if tensor.ndim else 1
            rows, fan_in = tensor.numel() // length, tensor.shape[1:].numel()
            noise = torch.rand(7 * rows + length, generator=generator, device="cpu")
            noise = (noise - 0.5) * (24 / fan_in) ** 0.5 if tensor.ndim > 1 else noise / 2 + 0.25
            windows = noise.to(tensor).unfold(0, length, 7)[:rows]
            is_plain = type(inventory.owners[name]) in (nn.Linear, nn.Embedding)
            replace(tensor, partial(_from_windows, windows, tensor.shape, is_plain))
    return copy


def _from_windows(windows: Tensor, shape: torch.Size, is_plain: bool) -> Tensor:
    """The weight, made contiguous unless it is large and only torch's own layer reads it."""
    if is_plain and windows.numel() > _LARGE:
        return windows
    return windows.clone(memory_format=torch.contiguous_format).view(shape)
