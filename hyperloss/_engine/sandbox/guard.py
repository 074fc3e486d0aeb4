"""Keeping the model's in-place operations away from tensors that it does not own.

A tile borrows the caller's sets and arguments and the module's parameters and buffers. Copying
them all for every tile would be slow, and writing to them would be wrong. So they are lent as they
are, and an operation that is about to write to one is stopped before it does. The call then starts
again, with private copies of just those tensors, and the plan remembers them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import writes_first_argument
from hyperloss._engine.sandbox.aliases import Aliases


class NeedsCopies(BaseException):
    """The model writes to these borrowed tensors. Its `except Exception` must not catch this."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = frozenset(labels)

    def added_to(self, private: frozenset[str]) -> frozenset[str]:
        if self.labels <= private:  # It comes from an outer call, whose model is making this one.
            raise self
        return private | self.labels


class Guard:
    """The tensors that one tile borrows.

    Args:
        private: The labels of those to copy.
        anchor: Under vmap, a tensor that is batched in every way that a written value can be.
    """

    def __init__(self, private: frozenset[str], anchor: Tensor | None) -> None:
        self.private = private
        self.anchor = anchor
        self.written: set[str] = set()
        self.writes = 0
        self.lent: list[tuple[str, Tensor]] = []
        self.aliases = Aliases()
        self._labels: dict[int, list[str]] | None = None

    def lend(self, label: str, tensor: Tensor) -> Tensor:
        """What the model gets in place of `tensor`."""
        if label in self.private:
            if self.anchor is None or is_counter(tensor):
                tensor = tensor.clone()
            else:
                blank = self.anchor.new_empty(
                    tensor.shape, dtype=tensor.dtype, device=tensor.device
                )
                tensor = blank.copy_(tensor)
        self.lent.append((label, tensor))
        return tensor

    def before_write(self, tensor: Tensor) -> None:
        if self._labels is None:
            self._labels = {}
            for label, lent in self.lent:
                self._labels.setdefault(_torch.memory_key(lent), []).append(label)
        self.aliases.wrote(tensor)
        self.writes += 1
        labels = self._labels.get(_torch.memory_key(tensor), ())
        if not self.private.issuperset(labels):
            raise NeedsCopies(labels)
        self.written.update(labels)

    def before_call(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if func is Tensor.requires_grad_ and _torch.physical(args[0]) is not args[0]:
            return  # The flag is that of a `torch.func` transform's own wrapper.
        if writes_first_argument(func):
            for tensor in tensors_in(args[:1] or list(kwargs.values())[:1]):
                self.before_write(tensor)
        if "out" in kwargs:
            for tensor in tensors_in([kwargs["out"]]):
                self.before_write(tensor)
        if func is torch.fused_moving_avg_obs_fake_quant:  # Its name does not say that it writes.
            for tensor in args[3:7]:
                self.before_write(tensor)


def is_counter(tensor: Tensor) -> bool:
    """Counters and flags stay shared when they are written, so that Python can branch on them."""
    return tensor.numel() == 1 and not tensor.is_floating_point()


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among an operation's arguments."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
