"""2-D convolution, with the sets folded into channels-last channels.

K convolutions are one grouped convolution. vmap knows that too, but it moves K next to the batch
axis for pooling and back for the next convolution, with a copy each time. Here an image stays in
memory as `[batch, height, width, K, channels]` from layer to layer, which is also the layout for
which torch has its fastest CPU kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._torch.autocast import lowered


class Folded(NamedTuple):
    """A rule's result in both its forms, so that the next rule needs no views or autograd nodes."""

    seen: Tensor  # The batched tensor that the model receives.
    strides: tuple[int, ...]
    images: Tensor  # The same data as `[batch, K * channels, height, width]`.
    unrectified: Tensor | None  # If `images` is the output of a ReLU, that ReLU's input.
    writes: int  # The guard's count of in-place operations when this result was made.


def last_folded(mode: Mode, input: Tensor) -> Folded | None:
    folded = mode.folded
    fits = folded is not None and folded.seen is input and folded.strides == input.stride()
    return folded if fits and _torch.current_level() == 1 else None


def fold(mode: Mode, input: Tensor) -> Tensor | None:
    """A batch of images that varies by set, as `[batch, K * channels, height, width]`."""
    if (folded := last_folded(mode, input)) is not None:
        return folded.images
    images = mode.stacked(input) if input.ndim == 4 and input.numel() else None
    if images is None:
        return None
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def fold_parameter(mode: Mode, tensor: Tensor | None, count: int) -> Tensor | None:
    """The weights or biases of `count` sets, concatenated along their first axis."""
    return None if tensor is None else mode.for_each(tensor, count).flatten(0, 1)


def unfold(mode: Mode, images: Tensor, count: int, unrectified: Tensor | None = None) -> Tensor:
    """The inverse of `fold`."""
    batched = mode.unstacked(images.unflatten(1, (count, -1)).transpose(0, 1))
    if images.ndim == 4 and images.is_contiguous(memory_format=torch.channels_last):
        mode.folded = Folded(batched, batched.stride(), images, unrectified, mode.guard.writes)
    return batched


@rule(torch.conv2d)
def conv2d(
    mode: Mode,
    op: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    input, weight, bias = lowered(input), lowered(weight), lowered(bias)
    weights = mode.stacked(weight)
    if weights is None or input.ndim != 4 or not input.numel():
        return op(input, weight, bias, stride, padding, dilation, groups)

    count = len(weights)
    images = fold(mode, input)
    if images is None and groups == 1:
        images = input  # All sets' filters slide over the same images: one ordinary convolution.
    else:
        images = input.repeat(1, count, 1, 1) if images is None else images
        groups *= count
    # Unlike `contiguous`, `to` sets channels-last strides even for a single channel. torch picks
    # its kernel by the strides.
    filters = weights.flatten(0, 1).to(memory_format=torch.channels_last)
    biases = fold_parameter(mode, bias, count)
    return unfold(mode, op(images, filters, biases, stride, padding, dilation, groups), count)
