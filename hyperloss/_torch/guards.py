"""The quick checks that `torch.compile` guards its own code with. They import no compiler."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hyperloss._torch.modes import default_device
from hyperloss._torch.patches import namespace_versions

_C: Any = torch._C
_guards = _C._dynamo.guards
_function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
_transformed = _C._are_functorch_transforms_active

empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu  # (shape, strides, dtype).


def tensor_guard(tensors: Sequence[Tensor], any_length: Container[int] = ()) -> Callable[..., bool]:
    """A check that as many other tensors are like these, and that none of them is given twice.

    It compares their class, shape, strides, dtype, device, layout and `requires_grad`. The first
    axis may have any size in the tensors whose ids are in `any_length`.
    """
    sizes = [[None, *t.shape[1:]] if id(t) in any_length else [*t.shape] for t in tensors]
    strides = [[*t.stride()] if t.layout == torch.strided else [None] * t.ndim for t in tensors]
    check = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return check.check


class SettingsGuard:
    """This thread's settings in torch, at a moment when no mode or transform is active.

    They are the grad mode, inference mode, autocast, the number of threads, the default dtype
    and device, and the functions that torch's operators are named for.
    """

    def __init__(self) -> None:
        self._check, self._device = _guards.GlobalStateGuard().check, default_device()
        self._modes, self._inference = _function_modes(), torch.is_inference_mode_enabled()
        self._versions = namespace_versions()

    def hold(self) -> bool:
        """Whether they are still the same, with still no mode or transform."""
        return (
            self._check()
            and namespace_versions() == self._versions
            and _function_modes() == self._modes
            and not (_dispatch_modes() or _transformed() or forward_ad._current_level >= 0)
            and torch.is_inference_mode_enabled() is self._inference
            and (not self._modes or default_device() == self._device)
        )
