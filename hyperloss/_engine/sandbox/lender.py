"""Keeping the model's in-place operations away from tensors that it does not own.

A tile borrows the caller's sets and arguments and the module's parameters and buffers. Copying
them all for every tile would be slow, and writing to them would be wrong. So they are lent as they
are, and an operation that is about to write to one is stopped before it does. The call then starts
again, with private copies of just those tensors, and the plan remembers them.

Other precautions that are too slow for every call are asked for, and remembered, in the same way.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in, writes_first_argument
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox import strides
from hyperloss._engine.sandbox.aliases import COPIED, OVERLAPS, Aliases, overlap


class Precautions(NamedTuple):
    """What some code needs in order to run correctly, but is too slow to give to every call."""

    copy: frozenset[str] = frozenset()  # The labels of the tensors that need a private copy.
    exact_strides: bool = False  # Under vmap, each tensor has the strides of a single model's.
    track_gradients: bool = False  # Autograd follows the parameters, even if the sets need no grad.

    def union(self, other: "Precautions") -> "Precautions":
        return Precautions(
            self.copy | other.copy,
            self.exact_strides or other.exact_strides,
            self.track_gradients or other.track_gradients,
        )


NO_PRECAUTIONS = Precautions()


class NeedsPrecautions(BaseException):
    """The call must start again with these. The model's `except Exception` must not catch it."""

    def __init__(self, copy: Iterable[str] = (), **flags: bool) -> None:
        self.needed = Precautions(frozenset(copy), **flags)

    def added_to(self, taken: Precautions) -> Precautions:
        if (more := taken.union(self.needed)) == taken:
            raise self  # It comes from an outer call, whose model is making this one.
        return more


class Lender:
    """Lends the caller's tensors to one tile, and stops writes to them.

    Args:
        precautions: Those that the tile takes.
        anchor: Under vmap, a tensor that is batched in every way that a written value can be.
    """

    def __init__(self, precautions: Precautions, anchor: Tensor | None) -> None:
        self.precautions, self.private = precautions, precautions.copy
        self.anchor = anchor
        self.written: set[str] = set()
        self.writes = 0
        self.lent: list[tuple[str, Tensor]] = []
        self.aliases = Aliases()
        self._labels: dict[int, list[str]] | None = None
        self._loans: dict[str, tuple[str, Tensor, Tensor]] = {}  # Owner, original, and as lent.
        self._neighbours: defaultdict[tuple[str, int], list[str]] = defaultdict(list)

    def lend(self, label: str, tensor: Tensor, owner: str = "module") -> Tensor:
        """What the model gets in place of `tensor`.

        With a real copy of the module, only tensors of the same `owner` could share memory.
        """
        original = tensor
        if label in self.private:
            if self.anchor is None or is_counter(tensor):
                tensor = tensor.clone()
            else:
                tensor = self.for_each_set(tensor)
        self.lent.append((label, tensor))
        self._loans[label] = owner, original, tensor
        return tensor

    def for_each_set(self, tensor: Tensor) -> Tensor:
        """Under vmap, a clone that has room for a value for each set."""
        assert self.anchor is not None
        options: Any = {"dtype": tensor.dtype, "device": tensor.device}
        order = strides.outermost_first(tensor.stride())
        blank = self.anchor.new_empty([tensor.shape[axis] for axis in order], **options)
        return blank.permute(strides.inverse(order)).copy_(tensor)

    def require(self, label: str) -> None:
        """Start the call again unless this tensor is a private copy."""
        if label not in self.private:
            raise NeedsPrecautions([label])
        self.written.add(label)

    def require_exact_strides(self) -> None:
        if not self.precautions.exact_strides:
            raise NeedsPrecautions(exact_strides=True)

    def require_tracking(self) -> None:
        if not self.precautions.track_gradients:
            raise NeedsPrecautions(track_gradients=True)

    def tracked(self, tensor: Tensor) -> Tensor:
        """A leaf with the values of `tensor`, in which the code can take a gradient."""
        self.require_tracking()
        return tensor.detach().requires_grad_()

    def before_read(self, tensors: Iterable[Tensor]) -> None:
        if self.aliases.outdated and (reason := self.aliases.missed_writes(tensors)):
            if reason is COPIED:
                self.require_exact_strides()
            raise ValueError(" ".join(reason)) if reason is OVERLAPS else Unbatchable(*reason)

    def before_write(self, tensor: Tensor) -> None:
        key = _torch.memory_key(tensor)
        if key in self.aliases.doubtful:
            self.require_exact_strides()
        self.aliases.wrote(key)
        self.writes += 1
        for label in self.require_own_memory(key):
            if label in self._loans:
                self._outdate_overlapping(label)

    def require_own_memory(self, key: int) -> Sequence[str]:
        """Start the call again if this memory is borrowed. Returns the labels of copies in it."""
        labels = self._labels_by_memory().get(key, ())
        if not self.private.issuperset(labels):
            raise NeedsPrecautions(labels)
        self.written.update(labels)
        return labels

    def _labels_by_memory(self) -> dict[int, list[str]]:
        if self._labels is None:
            self._labels = {}
            for label, lent in self.lent:
                self._labels.setdefault(_torch.memory_key(lent), []).append(label)
            for label, (owner, original, _) in self._loans.items():
                self._neighbours[owner, _torch.memory_key(original)].append(label)
        return self._labels

    def _outdate_overlapping(self, written: str) -> None:
        """A write to a private copy does not reach the tensors that its original overlaps."""
        owner, original, _ = self._loans[written]
        for label in self._neighbours[owner, _torch.memory_key(original)]:
            _, other, lent = self._loans[label]
            if label != written and overlap(original, other):
                self.require(label)
                self.aliases.skipped_write(lent, OVERLAPS)

    def before_call(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if func is Tensor.requires_grad_ and _torch.physical(args[0]) is not args[0]:
            return  # The flag is that of a `torch.func` transform's own wrapper.
        if writes_first_argument(func):
            for tensor in tensors_in(args[:1] or list(kwargs.values())[:1]):
                self.before_write(tensor)
                line = self.aliases.origins.get(_torch.memory_key(tensor))
                if line and any(map(_torch.is_batched, tensors_in([*args, *kwargs.values()]))):
                    self.require(line)
        if "out" in kwargs:
            for tensor in tensors_in([kwargs["out"]]):
                self.before_write(tensor)
        if func is torch.fused_moving_avg_obs_fake_quant:  # Its name does not say that it writes.
            for tensor in args[3:7]:
                self.before_write(tensor)

    def before_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """As `before_call`, for an ATen or custom operator that may have bypassed Python."""
        if _torch.is_mutating(op) and torch.Tag.inplace_view not in op.tags:
            with _torch.untransformed():
                for tensor in tensors_in(_torch.written_arguments(op, args, kwargs)):
                    self.require_own_memory(_torch.memory_key(tensor))


class HiddenWrites(_torch.OperatorMode):
    """In a first run, stops the writes of TorchScript, C++ extensions and custom operators too."""

    def __init__(self, lender: Lender) -> None:
        super().__init__()
        self._lender = lender
        self._needed: NeedsPrecautions | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            self._lender.before_operator(op, args, kwargs or {})
        except NeedsPrecautions as needed:
            self._needed = needed
            raise
        return op(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._needed is not None:  # TorchScript has turned it into a RuntimeError.
            raise NeedsPrecautions(self._needed.needed.copy)


def may_write(func: Any) -> bool:
    """Whether `Lender.before_call` must see a call of `func` that has no `out=`."""
    return writes_first_argument(func) or func is torch.fused_moving_avg_obs_fake_quant


def is_attribute(label: str) -> bool:
    """Whether `label` is that of a tensor that a module holds as a plain attribute."""
    return label.startswith("<attribute")


def is_counter(tensor: Tensor) -> bool:
    """Counters and flags stay shared when they are written, so that Python can branch on them."""
    return tensor.numel() == 1 and not tensor.is_floating_point()
