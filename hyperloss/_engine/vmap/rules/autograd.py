"""Code that looks at, or takes part in, the backward pass."""

from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op, calling_module

_TENSOR: Any = Tensor


@rule(_TENSOR.requires_grad.__get__)
def requires_grad(mode: Mode, op: Op, tensor: Tensor) -> bool:
    """Under vmap `requires_grad` is False, which would silently skip code that depends on it."""
    return _torch.requires_grad(tensor)


@rule(Tensor.requires_grad_)
def set_requires_grad(mode: Mode, op: Op, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    # Hugging Face models set the flag only for activation checkpointing, which is bypassed here.
    is_unchanged = _torch.requires_grad(tensor) == requires_grad
    if is_unchanged or calling_module().startswith("transformers."):
        return tensor
    return op(tensor, requires_grad)


@rule(Tensor.register_hook, Tensor.retain_grad, _TENSOR.grad_fn.__get__, always=True)
def watch_gradient(mode: Mode, op: Op, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A hook must see the gradient of a single set, at its true scale."""
    if op != _TENSOR.grad_fn.__get__ and mode.stand_ins.any_untracked([tensor]):
        mode.lender.require_tracking()
    if _torch.requires_grad(tensor):
        mode.pure = False
        if mode.level:
            raise Unbatchable(
                "it hooks into the backward pass, where each set has a gradient of its own",
                "Put the hook on the sets, or use an `autograd.Function` with a vmap rule.",
            )
    return op(tensor, *args, **kwargs)


@rule(torch.autograd.grad, always=True)
def grad(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Any:
    """The code may take a gradient in its parameters even if the sets want none."""
    if mode.stand_ins.any_untracked(tensors_in([*args, *kwargs.values()])):
        mode.lender.require_tracking()
    return op(*args, **kwargs)


@rule(Tensor.backward, torch.autograd.backward, always=True)
def backward(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "The model or loss_fn calls `backward()`, which would add to the gradients of the module "
        "and of whatever made the sets, once for each time that it is run. Call it on the result "
        "instead. For a derivative inside the loss, use `torch.func.grad` or `torch.autograd.grad`."
    )
