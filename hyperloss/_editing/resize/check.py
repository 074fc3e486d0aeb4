"""Testing an edit on copies before it is applied.

The graph does not show which sizes are written into the Python code, and an unusual operator may
mix units unnoticed. So each edit is tested with random weights: every layer's output must match
that of the unedited module with the outgoing weights of the removed units set to zero.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, combinations, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._editing.resize import attributes, layers
from hyperloss._editing.resize.attributes import Attribute
from hyperloss._editing.resize.edit import NEW, Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.structure import removed_layers

Part = TypeVar("Part")
_MOST_GUESSES = 24  # At which attributes must follow, for each place where the module fails.
# What a forward may raise when one of its sizes is wrong.
_SIZE_ERRORS = RuntimeError, ValueError, IndexError, AssertionError, TypeError, AttributeError


class _Failure(NamedTuple):
    progress: int  # How many outputs of layers were right before it.
    message: str


class _Differs(Exception):
    pass


class Checker:
    """Tests edits of one module, which it does not change."""

    def __init__(self, module: nn.Module, example: Example) -> None:
        self.module, self.example = _randomised(module), example.widened()
        other = self.example.in_mode(not example.training)
        self.runs_in_other_mode = layers_run(self.module, other) is not None
        self._following: set[Attribute] = set()  # Those that earlier edits needed.

    @torch.no_grad()
    def complete(self, edit: Edit, exact: bool) -> Edit:
        """Add the attributes that must follow to the edit. Raise ValueError if it cannot work.

        Args:
            exact: Whether the outputs must stay as they are. Otherwise, norms may see fewer units.
        """
        before = copy_module(self.module)
        edit.disconnect(before)
        for layer in () if exact or edit.grows else before.modules():
            if isinstance(layer, layers.MIXING):
                vars(layer)["forward"] = partial(_affine, layer)
        expected: dict[str, list[Tensor]] = {}

        def keep(name: str, arguments: Any, output: Tensor) -> None:
            expected.setdefault(name, []).append(output.clone())

        outputs = self.example.watch(before, _weighted(before), keep)
        outputs = outputs if exact or edit.grows else []
        options = attributes.candidates(edit.units, edit.new_size)
        gone = tuple(f"{path}." for path in removed_layers(edit.records))

        def records(chosen: set[Attribute]) -> dict[str, Tensor]:
            items = (item for attribute in chosen for item in options[attribute].items())
            return edit.records | {key: value for key, value in items if not key.startswith(gone)}

        def attempt(chosen: set[Attribute]) -> _Failure | None:
            after, seen = copy_module(before), list[str]()
            edit.apply(after, self.example, records(chosen))
            message = self._difference(after, edit, expected, outputs, seen)
            return None if message is None else _Failure(len(seen), message)

        chosen = {a for a in options if a.counts_heads() or a in self._following}
        failure = attempt(chosen)
        while failure:
            for guess in _guesses(chosen, list(options)):
                if (outcome := attempt(guess)) is None or outcome.progress > failure.progress:
                    chosen, failure = guess, outcome
                    break
            else:
                raise ValueError(failure.message)
        self._following |= chosen
        edit.records = records(chosen)
        return edit

    def _difference(
        self,
        after: nn.Module,
        edit: Edit,
        expected: Mapping[str, list[Tensor]],
        outputs: Sequence[Tensor],
        seen: list[str],
    ) -> str | None:
        """Why `after` fails the test, or None. Adds each layer whose output is right to `seen`."""

        def compare(name: str, arguments: Any, new: Tensor) -> None:
            axis, number = layers.channel_axis(after.get_submodule(name)), seen.count(name)
            if number >= len(expected.get(name, ())):
                raise _Differs(name)
            old, new = expected[name][number].movedim(axis, 0), new.movedim(axis, 0)
            value = edit.units.recording.calls[name][number].output
            members = edit.units.along(value, axis)
            source = list(range(len(old))) if members is None else edit.source(members)
            if len(source) != len(new):
                raise _Differs(name)
            was_rescaled = edit.normed and NEW in source
            old, new = old[[i for i in source if i != NEW]], new[[i != NEW for i in source]]
            if not was_rescaled and not agree(new, old):
                raise _Differs(name)
            seen.append(name)

        example, reason = edit.example_after(self.example), edit.units.why_fixed(edit.copies != 1)
        try:
            results = example.watch(after, _weighted(after), compare)
        except _Differs as layer:
            cause = reason or "something before it computes across units, or relies on their order"
            return f"The resize would change what reaches '{layer}': {cause}."
        except _SIZE_ERRORS as error:
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            return (
                f"The resized module would not run ({cause}). "
                "Its forward may have a size written into it, as in `x.view(-1, 400)`, or take "
                "it from another layer, as in `x.shape[-1] // self.n_head`. Or it may need as "
                "many units in each piece of a `chunk`."
            )
        other = example.in_mode(not example.training)
        if self.runs_in_other_mode and layers_run(after, other) is None:
            mode = "train" if other.training else "eval"
            return (
                f"The resized module would not run in {mode} mode, "
                "where its forward uses other layers or has a size written into it."
            )
        for old, new in zip(outputs, results, strict=False):
            if edit.grows and new.shape == old.shape and not agree(new, old):
                return (
                    "The new units would change the module's output: they are summed into it, as "
                    "by a dot product, with no later layer whose weights could start at zero."
                )
            if not edit.grows and not agree(new, old):
                return "Removing the units would change the module's output."
        return None


def _guesses(chosen: set[Attribute], options: list[Attribute]) -> Iterator[set[Attribute]]:
    """Other choices among the options, the nearest first."""
    changes = chain.from_iterable(combinations(options, count) for count in (1, 2, 3))
    return (chosen.symmetric_difference(change) for change in islice(changes, _MOST_GUESSES))


def failing(parts: Sequence[Part], attempt: Callable[[list[Part]], object]) -> dict[int, str]:
    """By bisection, the parts without which `attempt` raises no ValueError, with their errors."""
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


def agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.numel():
        return actual.shape == expected.shape
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = torch.finfo(expected.dtype).eps ** 0.45 * largest
    return actual.allclose(expected, 0, tolerance, equal_nan=True)


def layers_run(module: nn.Module, example: Example) -> set[str] | None:
    """The names of the weighted layers that run, or None if the module raises."""
    names: set[str] = set()
    try:
        example.watch(module, _weighted(module), lambda name, *_: names.add(name))
    except Exception as error:  # In train mode, it may want labels that the example lacks.
        _torch.raise_hidden_interrupt(error)
        return None
    return names


def _weighted(module: nn.Module) -> list[str]:
    return [name for name, layer in module.named_modules() if layers.is_weighted(layer)]


@torch.no_grad()
def _randomised(module: nn.Module) -> nn.Module:
    """A copy with random weights, because zeros in the real ones could hide a mistake."""
    copy, generator = copy_module(module), torch.Generator().manual_seed(0)
    inventory = Inventory(copy)
    for name, tensor in inventory.tensors.items():
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.float()
        is_learned = name in inventory.parameters or "running_" in name
        if tensor.is_floating_point() and tensor.numel() and is_learned:
            noise = torch.rand(tensor.shape, generator=generator, device="cpu")
            fan_in = tensor.shape[1:].numel() if tensor.ndim > 1 else 0
            tensor.copy_((noise - 0.5) * (24 / fan_in) ** 0.5 if fan_in else noise / 2 + 0.25)
    return copy


def _affine(layer: Any, input: Tensor) -> Tensor:
    shape = [-1, *[1] * (input.ndim - 2)] if isinstance(layer, nn.GroupNorm) else None
    weight, bias = (getattr(layer, key, None) for key in ("weight", "bias"))
    output = input if weight is None else input * weight.view(shape or weight.shape)
    return output if bias is None else output + bias.view(shape or bias.shape)
