"""Casting an operator's operands as autocast would.

vmap takes many operators apart before autocast sees them, and the engine's rules write others out.
On CUDA, `softmax` would then stay in half precision, and a float32 bias would promote `addmm`.

torch says which operators autocast handles on a device. It runs those in `_LOWERED` in its own
dtype, those in `_PROMOTED` in that of their widest operand, and all the others in float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyperloss._torch.autocast import autocast_dtype, autocast_operators, autocast_to

_LOWERED = frozenset(
    """addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear
    matmul mm mv prelu scaled_dot_product_attention conv1d conv2d conv3d conv_tbc convolution
    conv_transpose1d conv_transpose2d conv_transpose3d gru_cell lstm_cell rnn_relu_cell
    rnn_tanh_cell""".split()  # noqa: SIM905
)
_PROMOTED_ON_THE_CPU = frozenset({"cat", "stack", "index_copy"})
_PROMOTED = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
    vdot""".split()  # noqa: SIM905
)
# These have rules that cast for themselves, since a factored weight or a recurrent state must not.
_LEFT_ALONE = frozenset(
    """linear conv2d scaled_dot_product_attention gru_cell lstm_cell rnn_relu_cell
    rnn_tanh_cell""".split()  # noqa: SIM905
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def call(run: Callable[..., Any], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`run(*args, **kwargs)`, which does what the torch function `func` does."""
    given = [*args, *kwargs.values()]
    given += [item for value in given if type(value) in (list, tuple) for item in value]
    floats = [value for value in given if isinstance(value, Tensor) and value.dtype in _FLOATS]
    narrow = autocast_dtype(device := floats[0].device) if floats else None
    name = getattr(func, "__name__", "")
    if narrow is None or name not in _handled(device.type) or kwargs.get("out") is not None:
        return run(*args, **kwargs)
    dtype = narrow if name in _LOWERED else torch.float32
    if name in (_PROMOTED_ON_THE_CPU if device.type == "cpu" else _PROMOTED):
        dtype = narrow if all(tensor.dtype == narrow for tensor in floats) else dtype

    def cast(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        is_cast = isinstance(value, Tensor) and value.dtype in _FLOATS and value.dtype != dtype
        return value.to(dtype) if is_cast and value.device.type == device.type else value

    with autocast_to(device, None):
        return run(*cast(args), **{key: cast(value) for key, value in kwargs.items()})


@cache
def _handled(kind: str) -> frozenset[str]:
    # On CUDA, autocast meets only the parts of cross-entropy, of which the last is in float32.
    names = (autocast_operators(kind) | {"cross_entropy_loss"}) - _LEFT_ALONE
    return frozenset(name for name in names if not name.startswith(("_", "cudnn", "mkldnn")))
