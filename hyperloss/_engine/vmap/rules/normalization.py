"""Layer, group, batch and instance normalisation.

With a batched scale, vmap's rules for the backward of these operations treat the saved mean and
variance as constants. First derivatives are right, and higher ones silently are not. So the scale
and shift are applied separately. Even without vmap, the kernels' third derivative is wrong. Under
ordinary autograd, `autograd/normalization` corrects it. In a recording, and under a `torch.func`
transform that differentiates, the statistics are computed with ordinary operations instead.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.numerics import at_least_float32, inverse_sqrt
from hyperloss._core.operations import tensors_in
from hyperloss._engine.autograd.normalization import correct_third_derivatives
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules import batch_norm
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.convolution import fold, fold_parameter, unfold

aten = torch.ops.aten  # An exported module calls these forms.
_BATCH_NORMS = (torch.batch_norm, aten.batch_norm.default)


class _Cumulative(NamedTuple):
    """Replaces `momentum=None`, with which BatchNorm calls `float()` on its batch counter."""

    module: Any


def adapt(module: nn.Module) -> None:
    cumulative = isinstance(module, _torch.BatchNorm) and module.momentum is None
    if cumulative and _torch.transformed():
        vars(module)["momentum"] = _Cumulative(module)
    if isinstance(module, torch.jit.ScriptModule):  # No rule sees its norms.
        nn.Module.register_forward_hook(module, _after_script, with_kwargs=True)


def _after_script(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
    with _torch.ignoring_function_modes():
        inputs = tensors_in([*args, *kwargs.values(), *module.parameters()])
        correct_third_derivatives(tensors_in([result]), inputs)


@rule(torch.layer_norm, aten.layer_norm.default, always=True)
def layer_norm(
    mode: Mode,
    op: Op,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = range(-len(normalized_shape), 0)

    def kernel(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        output = op(input, normalized_shape, weight, bias, eps)
        correct_third_derivatives([output], [input, weight, bias])
        return output

    if not mode.general() or input.shape[axes.start :] != tuple(normalized_shape):
        return kernel(input, weight, bias)
    if _can_use_kernel(mode):
        shared = all(_torch.is_ordinary(tensor) for tensor in (weight, bias) if tensor is not None)
        if shared and (rows := mode.stacked(input)) is not None:
            return mode.unstacked(kernel(rows, weight, bias))
        return _affine(kernel(input, None, None), weight, bias)
    return _affine(_normalize(input, axes, eps)[0], weight, bias).to(input.dtype)


@rule(torch.group_norm, aten.group_norm.default)
def group_norm(
    mode: Mode,
    op: Op,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    if _torch.only_vmap() and (images := fold(mode, input)) is not None:
        weights, biases = fold_parameter(mode, weight), fold_parameter(mode, bias)
        groups = _rough_mean(images).unflatten(1, (mode.count * num_groups, -1))
        shift = groups.mean(2, keepdim=True).expand_as(groups).flatten(1)[..., None, None]
        return unfold(mode, op(images - shift, mode.count * num_groups, weights, biases, eps))
    if _can_use_kernel(mode) or input.shape[1] % num_groups or not input.numel():
        return _channel_affine(op(input, num_groups, None, None, eps), weight, bias)
    groups = input.unflatten(1, (num_groups, -1))
    shape = *groups.shape[1:3], *[1] * (input.ndim - 2)
    affine = (None if tensor is None else tensor.reshape(shape) for tensor in (weight, bias))
    output = _normalize(groups, range(2, groups.ndim), eps, *affine)[0]
    return output.flatten(1, 2).to(input.dtype)


@rule(torch.nn.functional.batch_norm)
def batch_norm_function(
    mode: Mode,
    op: Op,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor | _Cumulative = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Intercepts the call before torch's argument parser, which would reject a `_Cumulative`."""
    if eps < 0 or (training and (eps == 0 or 0 < input.numel() == input.shape[1])):
        return op(input, running_mean, running_var, weight, bias, training, 0.1, eps)  # Raises.
    if isinstance(momentum, _Cumulative):
        batches = momentum.module.num_batches_tracked
        momentum = (
            1 / batches.to(running_mean.dtype) if training and running_mean is not None else 0.0
        )
    statistics = (running_mean, running_var)
    return norm_channels(
        mode, torch.batch_norm, input, weight, bias, *statistics, training, momentum, eps, True
    )


@rule(*_BATCH_NORMS, torch.instance_norm, aten.instance_norm.default, always=True)
def norm_channels(
    mode: Mode,
    op: Op,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if training:
        for tensor in running:
            mode.lender.before_write(tensor)
    sizes = {len(tensor) for tensor in (weight, bias, *running) if tensor is not None}
    malformed = not sizes <= set(input.shape[1:2]) or (not training and len(running) < 2)
    if malformed or not input.numel():  # torch raises, or has no statistics to take.
        return op(input, weight, bias, running_mean, running_var, training, 0.0, eps, cudnn_enabled)
    if not mode.general():
        output = op(
            input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled
        )
        correct_third_derivatives([output], [input, weight, bias])
        return output

    if not training:
        mean, variance = (_per_channel(tensor, input) for tensor in running)
        scale = _channel_affine(inverse_sqrt(variance + eps)[None], weight, None)[0]
        return _affine(input - mean, scale, _per_channel(bias, input)).to(input.dtype)

    use_kernel = _can_use_kernel(mode) and all(tensor.dtype == input.dtype for tensor in running)
    # The kernel keeps its statistics in float32 for narrower types, which would need casts.
    same_dtype = all(t is None or t.dtype == input.dtype for t in (weight, bias))
    can_fold = use_kernel and op in _BATCH_NORMS and same_dtype and input.element_size() >= 4
    if can_fold and (images := fold(mode, input)) is not None:
        output, statistics = _batch_norm_folded(mode, images, weight, bias, eps)
    elif use_kernel:
        output, statistics = _by_kernel(op, input, eps)
        output = _channel_affine(output, weight, bias)
    else:
        output, statistics = _by_formula(op, input, weight, bias, eps)
    with torch.no_grad():
        for tensor, value in zip(running, statistics, strict=False):
            tensor.mul_(1 - momentum).add_(value.detach() * momentum)
    return output.to(input.dtype)


# These three kernels also return their statistics.


@rule(torch.native_layer_norm, aten.native_layer_norm.default, always=True)
def native_layer_norm(
    mode: Mode, op: Op, input: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    statistics = op(input, *args, **kwargs)[1:]
    return layer_norm(mode, torch.layer_norm, input, *args, **kwargs), *statistics


@rule(torch.native_group_norm, aten.native_group_norm.default)
def native_group_norm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    given = _torch.named_arguments(aten.native_group_norm.default, args, kwargs)
    statistics = op(**given | {"weight": None, "bias": None})[1:]
    wanted = (given[name] for name in ("input", "group", "weight", "bias", "eps"))
    return group_norm(mode, torch.group_norm, *wanted), *statistics


@rule(torch.native_batch_norm, aten.native_batch_norm.default, always=True)
def native_batch_norm(mode: Mode, op: Op, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    given = _torch.named_arguments(aten.native_batch_norm.default, args, kwargs)
    unwritten = {"running_mean": None, "running_var": None} if given["training"] else {}
    statistics = op(**given | unwritten)[1:]
    return norm_channels(mode, torch.batch_norm, **given, cudnn_enabled=False), *statistics


# The next three functions return the output, and the per-channel mean and unbiased variance.


def _by_kernel(op: Op, input: Tensor, eps: float) -> tuple[Tensor, list[Tensor]]:
    # With momentum 1, the kernel writes this batch's statistics into the running buffers.
    running = [input.new_zeros(input.shape[1]) for _ in range(2)]
    output = op(input, None, None, *running, True, 1.0, eps, torch.backends.cudnn.enabled)
    correct_third_derivatives([output], [input])
    return output, running


def _by_formula(
    op: Op, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, list[Tensor]]:
    axes = [*([0] if op in _BATCH_NORMS else []), *range(2, input.ndim)]
    affine = _per_channel(weight, input), _per_channel(bias, input)
    output, mean, variance = _normalize(input, axes, eps, *affine)
    count = input.numel() // mean.numel()
    unbiased = variance + variance / (count - 1)
    return output, [s.detach().flatten(1).mean(0) for s in (mean, unbiased)]


def _batch_norm_folded(
    mode: Mode, images: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, list[Tensor]]:
    shift = _rough_mean(images).mean(0)
    weight, bias = fold_parameter(mode, weight), fold_parameter(mode, bias)
    output, mean, variance = batch_norm.normalize(images - shift[:, None, None], weight, bias, eps)
    output = unfold(mode, output)
    return output, [mode.unstacked(s.view(mode.count, -1)) for s in (mean + shift, variance)]


def _can_use_kernel(mode: Mode) -> bool:
    return _torch.only_vmap() and not mode.recording


def _rough_mean(images: Tensor) -> Tensor:
    """The mean of a few pixels of each image, as `[batch, channels]`.

    The channels-last kernels lose precision on values that are far from zero. Normalisation is
    invariant to a shift, so subtracting a rough mean first restores the precision. A single pixel
    would not do, since it may be an outlier.
    """
    rows, columns = (slice(size // 8, None, size // 4 + 1) for size in images.shape[2:])
    return images.detach()[:, :, rows, columns].mean((2, 3))


def _normalize(
    input: Tensor,
    axes: Sequence[int],
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the mean and the variance.

    The input is centred by a constant, and `offset`, whose value is 0, carries the derivatives of
    the mean. In this form, autograd's backward makes half as many passes over the input.
    """
    upcast = at_least_float32(input)
    # Unlike that of `mean`, the backward of this divides before it expands.
    count = math.prod(input.shape[axis] for axis in axes)
    mean = upcast.sum(list(axes), keepdim=True) / count
    centred, offset = upcast - mean.detach(), mean - mean.detach()
    variance = centred.square().sum(list(axes), keepdim=True) / count - offset * offset
    scale = _affine(inverse_sqrt(variance + eps), weight, None)
    shift = -offset * scale if bias is None else bias - offset * scale
    return centred * scale + shift, mean, variance


def _affine(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    dtype = output.dtype
    if weight is not None:
        output = output * weight if bias is None else torch.addcmul(bias, output, weight)
    elif bias is not None:
        output = output + bias
    return output.to(dtype)


def _per_channel(tensor: Tensor | None, like: Tensor) -> Any:
    return None if tensor is None else tensor.reshape(like.shape[1], *[1] * (like.ndim - 2))


def _channel_affine(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(output, _per_channel(weight, output), _per_channel(bias, output))
