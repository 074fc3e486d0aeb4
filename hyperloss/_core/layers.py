"""The kinds of layer whose weights are matrices."""

import sys
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from hyperloss._core.errors import warn
from hyperloss._core.inventory import Inventory
from hyperloss._torch.backends import without_cudnn_and_onednn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The operators that multiply by a stack of experts: torch's, and Transformers' own.
GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
# For the Conv1D layers of GPT-2 and its relatives, the axis that has the heads or the hidden units.
_INNER_AXES = {"c_attn": 1, "q_attn": 1, "c_fc": 1, "c_proj": 0}


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D: a linear layer whose weight is `[in, out]`."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def output_axis(module: nn.Module) -> int:
    """The axis of a layer's weight that counts its outputs."""
    return int(isinstance(module, TRANSPOSED) or is_conv1d(module))


def warn_if_transposed(inventory: Inventory, name: str, axis: int, size: int, what: str) -> None:
    """Warn of `size` gates along an axis of a Conv1D's weight that seem meant for a Linear's."""
    owner = inventory.owners[name]
    if size == 1 or not is_conv1d(owner):
        return
    layer = name.rpartition(".")[0].rpartition(".")[2]
    if axis == _INNER_AXES.get(layer) or inventory.parameters[name].shape[1 - axis] % size:
        return
    sides = "inputs", "outputs"
    warn(
        f"{name!r} belongs to a Conv1D, whose weight is [in, out], the transpose of a Linear's. So "
        f"its {what} acts on the layer's {sides[axis]}"
        f"{', which are the residual stream' if layer in _INNER_AXES else ''}. For its "
        f"{sides[1 - axis]}, swap the last two axes, as with `.mT`.",
        UserWarning,
    )


def recurrence_spelled_out(module: nn.Module) -> AbstractContextManager[None]:
    """Turn off the libraries that would run a recurrent layer of `module` as one operator."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    return without_cudnn_and_onednn() if is_recurrent else nullcontext()
