"""Private operators that torch's own layers and distributions call."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

NN: Any = torch._C._nn
PACK_SEQUENCE = torch._pack_padded_sequence
PAD_SEQUENCE = torch._pad_packed_sequence
WEIGHT_NORM = torch._weight_norm
VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
DIFFERENTIABLE_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)


def onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on oneDNN's kernels, which torch does not use for float32. No autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, None, "none", [], "")
