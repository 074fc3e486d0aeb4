"""Freeing the tensors that code saves for backward, and recomputing them when backward runs.

The autograd graph itself stays, so gradients of any order reach every tensor that the code used.
`torch.utils.checkpoint` has the same idea, but is not used for two reasons: it reruns the code
during the forward if the code calls `autograd.grad`, as an optimiser step does; and it accepts a
recomputation that gives different values.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from hyperloss._engine.sandbox.guard import tensors_in
from hyperloss._torch.autocast import autocast_dtype, autocast_to

T = TypeVar("T")


class Replay(Generic[T]):
    """Runs code now, and again later under the same autocast state, checking that nothing changed.

    Args:
        device: Where the code runs.
        witnesses: Selects the parts of a result that a second run must reproduce.
    """

    def __init__(self, device: torch.device, witnesses: Callable[[T], Iterable[Any]]) -> None:
        self.device = device
        self.dtype = autocast_dtype(device)
        self.witnesses = witnesses
        self.expected: list[Tensor] = []

    def remember(self, result: T) -> T:
        self.expected = self._fingerprint(result)
        return result

    def again(self, run: Callable[[], T]) -> T:
        with torch.enable_grad(), autocast_to(self.device, self.dtype):
            result = run()
        found = self._fingerprint(result)
        if len(found) != len(self.expected) or not all(map(self._close, found, self.expected)):
            raise _mismatch_error()
        return result

    def _fingerprint(self, result: T) -> list[Tensor]:
        tensors = [t.detach() for t in tensors_in(self.witnesses(result)) if t.requires_grad]
        return [t.abs().nanmean() for t in tensors]

    def _close(self, a: Tensor, b: Tensor) -> bool:
        # Kernels that use atomics differ in the last digits from run to run.
        tolerance = torch.finfo(a.dtype).eps ** 0.6
        return torch.allclose(a, b, rtol=tolerance, atol=tolerance**2, equal_nan=True)


def _mismatch_error() -> RuntimeError:
    return RuntimeError(
        "Backward had to run the model again, and got a different result, so the gradients would "
        "be wrong. Either something that the model or loss_fn reads has changed since the call, "
        "or they draw random numbers from NumPy, `random` or their own generator. Pass such "
        "values as arguments, and call backward before changing them in place."
    )


class _Saved:
    """One tensor that autograd saved. Autograd owns this object, and frees it with the node."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()


class Recomputer:
    """Runs regions of code such that the saved tensors of only one are in memory at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._filled: list[weakref.ref[_Saved]] = []

    def run(
        self, now: Callable[[], T], later: Callable[[], T], witnesses: Callable[[T], Iterable[Any]]
    ) -> T:
        """Return `now()` and free its saved tensors. Backward calls `later()` to recompute them."""
        replay = Replay(self.device, witnesses)
        slots: list[weakref.ref[_Saved]] = []

        def pack(tensor: Tensor) -> _Saved:
            saved = _Saved(tensor)
            slots.append(weakref.ref(saved))
            return saved

        def unpack(saved: _Saved) -> Tensor:
            if saved.tensor is None:
                self._refill(slots, lambda: replay.again(later))
            assert saved.tensor is not None
            return saved.tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            result = now()
        _free(slots)
        return replay.remember(result)

    def _refill(self, slots: list[weakref.ref[_Saved]], run: Callable[[], object]) -> None:
        _free(self._filled)
        recomputed: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            recomputed.append(tensor.detach())
            return recomputed[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run()
        if len(recomputed) != len(slots):
            raise _mismatch_error()
        for slot, tensor in zip(slots, recomputed, strict=True):
            if (saved := slot()) is not None:
                saved.tensor = tensor
        self._filled = slots


def _free(slots: list[weakref.ref[_Saved]]) -> None:
    for slot in slots:
        if (saved := slot()) is not None:
            saved.tensor = None
