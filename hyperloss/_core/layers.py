"""The kinds of layer whose weights are matrices."""

import sys

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D: a linear layer whose weight is `[in, out]`."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def output_axis(module: nn.Module) -> int:
    """The axis of a layer's weight that counts its outputs."""
    return int(isinstance(module, TRANSPOSED) or is_conv1d(module))
