"""Freeing the tensors that code saves for backward, and recomputing them when backward runs.

The autograd graph itself stays, so gradients of any order reach every tensor that the code used.
`torch.utils.checkpoint` has the same idea, but is not used for two reasons: it reruns the code
during the forward if the code calls `autograd.grad`, as a physics-informed loss does; and it
accepts a recomputation that gives different values.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine.changes import Sketch, all_match, sketch
from hyperloss._engine.outcomes import Replan
from hyperloss._engine.sandbox.lender import NeedsPrecautions
from hyperloss._torch.autocast import autocast_dtype, autocast_to

T = TypeVar("T")


class Setting:
    """The autocast dtype and the default device as they are now, to be restored in backward."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._dtype = device, autocast_dtype(device)
        self._default_device = _torch.default_device()

    @contextmanager
    def restored(self) -> Iterator[None]:
        same = self._default_device == _torch.default_device()
        default_device = nullcontext() if same else torch.device(self._default_device or "cpu")
        with torch.enable_grad(), autocast_to(self._device, self._dtype), default_device:
            yield


class Rerun(Generic[T]):
    """Runs code now, and again later in the same setting, checking that nothing changed.

    Args:
        device: Where the code runs.
        witnesses: Selects the parts of a result that a second run must reproduce.
    """

    def __init__(self, device: torch.device, witnesses: Callable[[T], Iterable[Any]]) -> None:
        self.setting = Setting(device)
        self.witnesses = witnesses
        self.expected: list[Sketch] = []

    def remember(self, result: T) -> T:
        self.expected = self._sketches(result)
        return result

    @_torch.entry_point
    def again(self, run: Callable[[], T]) -> T:
        try:
            with self.setting.restored():
                result = run()
        except (Replan, NeedsPrecautions) as revision:  # The plan suited the first run.
            raise mismatch_error() from revision.__cause__
        if not all_match(self._sketches(result), self.expected):
            raise mismatch_error()
        return result

    def _sketches(self, result: T) -> list[Sketch]:
        return [sketch(t) for t in tensors_in(self.witnesses(result)) if t.requires_grad]


def mismatch_error() -> RuntimeError:
    return RuntimeError(
        "Backward had to run the model again, and got a different result, so the gradients would "
        "be wrong. Either something that the model or loss_fn reads has changed since the call, "
        "or they use an iterator or a generator of their own, such as NumPy's. Pass such values as "
        "arguments, and call backward before changing them in place."
    )


class _Saved:
    """One tensor that autograd saved. Autograd owns this object, and frees it with the node."""

    __slots__ = ("__weakref__", "is_activation", "sketch", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        with _torch.ignoring_function_modes():  # TorchScript saves tensors with the mode still on.
            self.tensor: Tensor | None = tensor.detach()
            self.version = _torch.version(self.tensor)
            # The rest are inputs, whose versions tell, or scratch space that is partly unwritten.
            self.is_activation = tensor.grad_fn is not None
        self.sketch: Sketch | None = None


class ActivationRecomputer:
    """Runs regions of code such that the saved tensors of only one are in memory at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._filled: list[weakref.ref[_Saved]] = []

    def run(
        self, now: Callable[[], T], later: Callable[[], T], witnesses: Callable[[T], Iterable[Any]]
    ) -> T:
        """Return `now()` and free its saved tensors. Backward calls `later()` to recompute them."""
        rerun = Rerun(self.device, witnesses)
        slots: list[weakref.ref[_Saved]] = []

        def pack(tensor: Tensor) -> _Saved:
            saved = _Saved(tensor)
            slots.append(weakref.ref(saved))
            return saved

        @_torch.uncompiled
        def unpack(saved: _Saved) -> Tensor:
            if saved.tensor is None:
                self._refill(slots, lambda: rerun.again(later))
            assert saved.tensor is not None
            if _torch.version(saved.tensor) != saved.version:
                raise RuntimeError(
                    f"A tensor of shape {list(saved.tensor.shape)} that backward needs has been "
                    "modified by an inplace operation, so the gradients would be wrong. Call "
                    "backward before changing it, or change a clone."
                )
            return saved.tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            result = now()
        for slot in slots:
            if (saved := slot()) and saved.is_activation and saved.tensor is not None:
                saved.sketch = sketch(saved.tensor)
        _free(slots)
        return rerun.remember(result)

    def _refill(self, slots: list[weakref.ref[_Saved]], run: Callable[[], object]) -> None:
        _free(self._filled)
        recomputed: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor:
            recomputed.append(tensor.detach())
            return recomputed[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run()
        if len(recomputed) != len(slots):
            raise mismatch_error()
        pairs = [(saved, t) for slot, t in zip(slots, recomputed, strict=True) if (saved := slot())]
        # Equal results are not enough: a saturated softmax hides what went into it.
        found = [sketch(tensor) for saved, tensor in pairs if saved.sketch]
        if not all_match(found, [saved.sketch for saved, _ in pairs if saved.sketch]):
            raise mismatch_error()
        for saved, tensor in pairs:
            saved.tensor = tensor
        self._filled = slots


def _free(slots: list[weakref.ref[_Saved]]) -> None:
    for slot in slots:
        if (saved := slot()) is not None:
            saved.tensor = None
