"""Convolutions, with the sets folded into the channels.

K convolutions are one grouped convolution. vmap knows that too, but it moves K next to the batch
axis for pooling and back for the next convolution, with a copy each time. Here K stays next to the
channels from layer to layer, in the memory format that `policy.image_format` gives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.convolution import convolution
from hyperloss._engine.devices import policy
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._torch.autocast import lowered

_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d
_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}


class Folded(NamedTuple):
    """A rule's result in both its forms, so that the next rule needs no views or autograd nodes."""

    seen: Tensor  # The batched tensor that the model receives.
    strides: tuple[int, ...]
    images: Tensor  # The same data as `[batch, K * channels, height, width]`.
    unrectified: Tensor | None  # If `images` is the output of a ReLU, that ReLU's input.
    writes: int  # The count of in-place operations when this result was made.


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
    if policy.image_format(images.device) == torch.contiguous_format:
        return images.transpose(0, 1).contiguous().flatten(1, 2)
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def fold_parameter(mode: Mode, tensor: Tensor | None) -> Tensor | None:
    """The weights or biases of the tile's sets, concatenated along their first axis."""
    return None if tensor is None else mode.for_each(tensor).flatten(0, 1)


def unfold(mode: Mode, images: Tensor, unrectified: Tensor | None = None) -> Tensor:
    """The inverse of `fold`."""
    batched = mode.unstacked(images.unflatten(1, (mode.count, -1)).transpose(0, 1))
    if images.ndim == 4 and images.is_contiguous(memory_format=policy.image_format(images.device)):
        mode.folded = Folded(batched, batched.stride(), images, unrectified, mode.lender.writes)
    return batched


@rule(torch.conv2d)
def conv2d(
    mode: Mode,
    op: Op,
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

    images = fold(mode, input)
    if images is None and groups == 1:
        images = input  # All sets' filters slide over the same images: one ordinary convolution.
    else:
        images = input.repeat(1, mode.count, 1, 1) if images is None else images
        groups *= mode.count
    # Unlike `contiguous`, `to` sets channels-last strides even for a single channel. torch picks
    # its kernel by the strides.
    filters = weights.flatten(0, 1).to(memory_format=policy.image_format(weights.device))
    biases = fold_parameter(mode, bias)
    if groups > 1 and _needs_own_derivatives(mode, input, padding):
        options = _options(2, stride, padding, dilation, False, 0, groups)
        with _torch.below_transforms():
            output = convolution(images, filters, biases, *options)
    else:
        output = op(images, filters, biases, stride, padding, dilation, groups)
    return unfold(mode, output)


@rule(torch.conv1d, torch.conv3d, *_TRANSPOSED)
def other_convolutions(
    mode: Mode,
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Folds the sets as vmap would, for the sake of the second derivative."""
    names = "stride", "padding", "dilation", "groups"
    if op in _TRANSPOSED:
        names = "stride", "padding", "output_padding", "groups", "dilation"  # type: ignore[assignment]
    given = _DEFAULTS | dict(zip(names, args, strict=False)) | kwargs
    is_usual = mode.stacked(weight) is not None and input.ndim == weight.ndim and input.numel()
    if not (is_usual and _needs_own_derivatives(mode, input, given["padding"])):
        return op(input, weight, bias, *args, **kwargs)
    images = mode.for_each(input).transpose(0, 1).flatten(1, 2)
    filters, biases = fold_parameter(mode, weight), fold_parameter(mode, bias)
    given["groups"] *= mode.count
    options = _options(weight.ndim - 2, transposed=op in _TRANSPOSED, **given)
    with _torch.below_transforms():
        output = convolution(images, filters, biases, *options)  # type: ignore[arg-type]
    return mode.unstacked(output.unflatten(1, (mode.count, -1)).transpose(0, 1))


def _needs_own_derivatives(mode: Mode, input: Tensor, padding: Any) -> bool:
    """torch's second derivative would run a convolution for each set."""
    may_follow = torch.is_grad_enabled() and policy.counts_launches(input.device)
    return may_follow and mode.is_plain() and not isinstance(padding, str)


def _options(
    axes: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> tuple[Any, ...]:
    """As `torch.convolution` takes them."""

    def each(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * axes if len(values) == 1 else values

    return each(stride), each(padding), each(dilation), transposed, each(output_padding), groups
