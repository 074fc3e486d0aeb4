"""Making a set's tensors look like the parameters that they replace.

A set's tensor is a row of whatever made the sets. It requires a gradient if the sets do, and is
not a leaf. But code may ask a parameter about itself, as a weight penalty that skips frozen
parameters does. It must get the answers that a copy of the module would give.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._engine.sandbox.placeholder import Placeholder

_TENSOR: Any = Tensor
_GET_FLAG, _GET_GRAD = _TENSOR.requires_grad.__get__, _TENSOR.grad.__get__
_AS_A_LEAF = {_TENSOR.is_leaf.__get__: True, _TENSOR.grad_fn.__get__: None}
_SET_FLAG = (_TENSOR.requires_grad.__set__, Tensor.requires_grad_)
QUESTIONS = frozenset({_GET_FLAG, _GET_GRAD, *_AS_A_LEAF, *_SET_FLAG})

# These ask in order to decide what to differentiate, so they need the truth.
_TOLD_THE_TRUTH = ("torch.", "hyperloss.", "torchdiffeq.", "torchsde.")
_ACT_FOR_THE_MODEL = ("hyperloss._engine.vmap.rules.", "torch.nn.modules.module")
_GO_BETWEENS = ("hyperloss._engine.sandbox.", "torch.overrides")


def dress(stand_in: Tensor, original: Tensor) -> None:
    """Give a tensor of the engine's own the class and the Python attributes of `original`."""
    if type(stand_in) is Placeholder:
        vars(stand_in).update(vars(original) | {_torch.IS_PARAMETER: True})
    elif _torch.wraps_tensors(original):
        if isinstance(original, nn.Parameter) and _torch.wraps_tensors(stand_in):
            vars(stand_in)[_torch.IS_PARAMETER] = True  # It needs its class, as a fake tensor does.
        elif isinstance(original, nn.Parameter):
            stand_in.__class__ = nn.Parameter
    else:
        stand_in.__class__, stand_in.__dict__ = type(original), vars(original).copy()


class StandIns:
    """The parameters of one private copy that are not the module's own, each with its original."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.pairs = list(pairs)
        self.reset()

    def reset(self) -> None:
        """Follow the originals as they are now."""
        for stand_in, original in self.pairs:
            dress(stand_in, original)
        self.flags = {id(stand_in): original.requires_grad for stand_in, original in self.pairs}

    def answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of one of `QUESTIONS`, or NotImplemented if the tensor should give its own."""
        tensor = args[0]
        if id(tensor) not in self.flags:
            return NotImplemented
        if func == _GET_GRAD:
            return None
        if func in _SET_FLAG:
            flag = [*args[1:], *kwargs.values(), True][0]
            if self.flags[id(tensor)] and not flag and is_tracked(tensor):
                raise RuntimeError(
                    "The model or loss_fn turns off a parameter's `requires_grad`, which cannot "
                    "keep the gradient from the sets. Call the layer with detached parameters "
                    "instead, through `torch.func.functional_call`."
                )
            self.flags[id(tensor)] = flag
            return tensor if func is Tensor.requires_grad_ else None
        asker = _asker()
        if asker.startswith(_TOLD_THE_TRUTH) and not asker.startswith(_ACT_FOR_THE_MODEL):
            return NotImplemented
        return self.flags[id(tensor)] if func == _GET_FLAG else _AS_A_LEAF[func]

    def any_untracked(self, tensors: Iterable[Tensor]) -> bool:
        """Whether any says that it requires a gradient, although autograd does not follow it."""
        return any(self.flags.get(id(tensor)) and not is_tracked(tensor) for tensor in tensors)


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd follows `tensor`. A view made under `no_grad` only has its base's flag."""
    if tensor.requires_grad and not _torch.transformed():
        return tensor.grad_fn is not None or _torch.view_base(tensor) is None
    return torch.is_grad_enabled() and _torch.requires_grad(tensor)


def _asker() -> str:
    """The Python module whose code is asking."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__" and not name.startswith(_GO_BETWEENS):
            return name
        frame = frame.f_back
    return ""
