"""Reads of tensors' values that can be batched after all.

torch and Hugging Face code branch on tensors, for argument checks and shortcuts. If the tensor has
the same value for all the sets of a tile, using that value is exact. The user's own branches are
not treated so, because whether a model batches should not depend on the values that it sees.
"""

from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import tensors_in
from hyperloss._engine import structure
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import (
    Op,
    calling_frame,
    calling_module,
    functions_and_methods,
    require,
)

CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_LIBRARIES = ("torch.", "transformers.")

# These functions ask whether a mask can be left out. Answering False is always correct.
_MASK_SHORTCUTS = {
    "_detect_is_causal_mask",
    "_ignore_bidirectional_mask_sdpa",
    "_ignore_causal_mask_sdpa",
}


def called_by_library() -> bool:
    return calling_module().startswith(_LIBRARIES)


@rule(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.item)
def read_value(mode: Mode, op: Op, tensor: Tensor) -> Any:
    if not called_by_library() or tensor.numel() != 1:
        return op(tensor)
    batched = _torch.is_batched(tensor)
    is_shortcut = op is Tensor.__bool__ and calling_frame().f_code.co_name in _MASK_SHORTCUTS
    if is_shortcut and (batched or mode.recording):
        return False
    if batched:
        with _torch.untransformed():
            values = _torch.physical(tensor).detach().reshape(-1)
            if torch.equal(values, values[:1].expand_as(values)):
                return op(values[0])
    return op(tensor)


@rule(*CONSTRUCTORS)
def from_list(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.tensor([a, b])` would read the values of `a` and `b`. This stacks them instead."""
    owner = args[:1] if op is Tensor.new_tensor else ()
    data = args[len(owner)] if len(args) > len(owner) else kwargs.get("data", kwargs.get("obj"))
    if not isinstance(data, list | tuple) or not any(True for _ in tensors_in(data)):
        return op(*args, **kwargs)
    entries, node = structure.flatten(data)
    if any(isinstance(entry, Tensor) and entry.numel() != 1 for entry in entries):
        raise ValueError("only one element tensors can be converted to Python scalars")
    # With zeros for the tensors, torch works out the dtype, the device and the other entries.
    blanks = [torch.zeros((), dtype=e.dtype) if isinstance(e, Tensor) else e for e in entries]
    options = {name: value for name, value in kwargs.items() if name not in ("data", "obj")}
    requires_grad = options.pop("requires_grad", False)
    blank = op(*owner, structure.unflatten(node, blanks), *args[len(owner) + 1 :], **options)
    if len(entries) != blank.numel():
        raise Unbatchable("it makes a tensor from both tensors and arrays", "Use `torch.stack`.")
    pairs = zip(entries, blank.flatten(), strict=True)
    scalars = [e.detach().reshape(()).to(blank) if isinstance(e, Tensor) else b for e, b in pairs]
    result = torch.stack(scalars).reshape(blank.shape).detach()
    return result.requires_grad_() if requires_grad else result


@rule(*functions_and_methods("quantile nanquantile"))
def quantile(mode: Mode, op: Op, input: Tensor, q: Any, *args: Any, **kwargs: Any) -> Tensor:
    """torch leaves out this check while it is being recorded."""
    if isinstance(q, Tensor):
        require(mode, (q >= 0) & (q <= 1), "quantile() q values must be in the range [0, 1]")
    return op(input, q, *args, **kwargs)


@rule(torch.isclose, Tensor.isclose)
def isclose(
    mode: Mode,
    op: Op,
    input: Tensor,
    other: Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Distributions check their matrices with this, and it has no batching rule."""
    if not input.is_floating_point():
        return op(input, other, rtol, atol, equal_nan)
    gap = (input - other).abs()
    close = (input == other) | (gap.isfinite() & (gap <= atol + rtol * other.abs()))
    return close | (input.isnan() & other.isnan()) if equal_nan else close
