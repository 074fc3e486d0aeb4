"""Batched tensors that outlive their vmap, because the code has put them in a list, say."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import METADATA

_MESSAGE = (
    "This tensor was kept from inside a Target's call, by a hook or through a list or global "
    "variable. There it stood for several sets at once, and it has no values of its own. To keep "
    "an activation, return it from the function that you pass to `Target.map`."
)


class Escaped(Tensor):
    """Using one raises our message, where torch would fail an internal assertion."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An `autograd.Function` may have kept it for its backward, which torch runs under vmap.
        if func not in METADATA and not _torch.in_backward():
            raise RuntimeError(_MESSAGE)
        with _torch.ignoring_subclasses():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{_MESSAGE}>"


def mark(candidates: Iterable[weakref.ref[Tensor]], level: int) -> None:
    """The vmap at `level` has ended. Mark those of its tensors that are still alive."""
    for reference in candidates:
        if (tensor := reference()) is not None and _torch.is_batched(tensor, level):
            tensor.__class__ = Escaped
