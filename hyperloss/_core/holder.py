"""A wrapper module that hides some parameters of the wrapped module from training."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hyperloss import _torch


class Holder(nn.Module):
    """`to`, `train` and `state_dict` reach all of `module`, but `parameters()` leaves some out.

    An optimiser has no use for a parameter that the sets replace, and DDP would wait for its
    gradient. A parent's `parameters()` and DDP both find parameters through `named_modules`, and
    torch has no other place to leave some out. So those two callers get proxies there.
    """

    module: nn.Module

    def _replaced(self) -> list[Tensor]:
        raise NotImplementedError

    def _withheld(self) -> set[int]:
        """The ids of the parameters to hide. Frozen ones stay listed, so DDP broadcasts them."""
        return {id(parameter) for parameter in self._replaced() if parameter.requires_grad}

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if not _is_listing_parameters():
            yield from super().named_modules(memo, prefix, remove_duplicate)
            return
        withheld = self._withheld()
        # With a copy of the memo, a parent that also holds `module` itself still lists all of it.
        for name, module in super().named_modules(set(memo or ()), prefix, remove_duplicate):
            rest = {key: p for key, p in module._parameters.items() if id(p) not in withheld}
            yield name, module if len(rest) == len(module._parameters) else _Rest(module, rest)


def _is_listing_parameters() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in ("named_modules", "modules"):
        frame = frame.f_back
    in_ddp = frame.f_globals.get("__name__", "").startswith("torch.nn.parallel.")
    return in_ddp or frame.f_code is _torch.LIST_MEMBERS.__code__


class _Rest(nn.Module):
    """A proxy for a layer in `named_modules`, with the hidden parameters left out."""

    def __init__(self, layer: nn.Module, parameters: dict[str, Any]) -> None:
        vars(self).update(vars(layer), _parameters=parameters)
