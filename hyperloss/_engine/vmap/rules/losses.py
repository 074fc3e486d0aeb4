"""Loss functions. Those that have no batching rule are written out from their definitions."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.autograd.node import differentiable_twice
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op, require

_NONE, _MEAN, _SUM = range(3)
_PIECE_BYTES = 2**22
# Older versions of torch lack it.
_LINEAR_CROSS_ENTROPY = [op] if (op := getattr(F, "linear_cross_entropy", None)) else []


def _reduce(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@rule(_torch.NN.mse_loss, _torch.NN.huber_loss, _torch.NN.smooth_l1_loss)
def regression(mode: Mode, op: Op, input: Tensor, target: Tensor, *args: Any) -> Tensor:
    if _torch.in_forward_mode() and all(width > 0 for width in args[1:]):
        # The backward of torch's kernels fails in forward mode.
        error = input - target
        if op is _torch.NN.mse_loss:
            return _reduce(error.square(), args[0])
        reduction, width = args
        clamped = error.clamp(-width, width)
        huber = clamped * (error - clamped / 2)
        return _reduce(huber if op is _torch.NN.huber_loss else huber / width, reduction)
    if _torch.current_level() > 1 or not _torch.only_vmap():
        # Under nested transforms, torch's rule fails unless both operands are batched alike.
        input, target = input + torch.zeros_like(target), target + torch.zeros_like(input)
    return op(input, target, *args)


@rule(_torch.NN.cross_entropy_loss)
def cross_entropy(mode: Mode, op: Op, input: Tensor, target: Tensor, *options: Any) -> Tensor:
    if len(options) == 4 and isinstance(smoothing := options[3], Tensor):
        # It may differ between sets. The loss is linear in it, but infinite if a class is masked.
        smoothing = smoothing.detach()
        require(mode, smoothing <= 1, "label_smoothing must be between 0.0 and 1.0")
        sharp, smooth = (
            cross_entropy(mode, op, input, target, *options[:3], s) for s in (0.0, 1.0)
        )
        mixed = torch.where(smoothing > 0, (1 - smoothing) * sharp + smoothing * smooth, sharp)
        return mixed.to(sharp.dtype)
    logits = mode.stacked(input) if input.ndim == 2 and input.numel() else None
    plain = target.shape == input.shape[:1] and target.dtype == torch.int64
    match options:
        case (None, reduction, ignore_index, 0) if plain and logits is not None:

            def each(logits: Tensor, classes: Tensor) -> Tensor:
                return op(logits, classes, None, _NONE, ignore_index, 0.0)

            classes = mode.for_each(target)
            if logits.stride(1) == 1:
                # In the linear rule's `[K, classes, batch]` layout, softmax vectorises best.
                losses = each(logits.mT, classes)
            elif logits.nbytes > _PIECE_BYTES and not logits.requires_grad:
                # A language model's logits are its largest tensor, and log-softmax would double it.
                rows = max(_PIECE_BYTES // logits[0, 0].nbytes, 1)
                pieces = (tensor.flatten(0, 1).split(rows) for tensor in (logits, classes))
                losses = torch.cat([*map(each, *pieces)]).view(classes.shape)
            else:
                return op(input, target, *options)
            if reduction == _MEAN:
                return mode.unstacked(losses.sum(1) / (classes != ignore_index).sum(1))
            return _reduce(mode.unstacked(losses), reduction)
    return op(input, target, *options)


@rule(*_LINEAR_CROSS_ENTROPY, always=True)
def linear_cross_entropy(
    mode: Mode, op: Op, *args: Tensor, options: Any = None, **kwargs: Any
) -> Tensor:
    """With `options`, torch works in chunks, and its second derivative is silently wrong."""
    if options is None:
        with mode:  # The rules for the linear layer and the loss within it apply.
            return _torch.enter(op, (), args, kwargs)
    if mode.level:
        raise Unbatchable("it calls linear_cross_entropy in chunks", "Leave out `options`.")

    def unchunked(inputs: list[Tensor]) -> list[Tensor]:
        return [op(*inputs[1:], **{**kwargs, "linear_bias": inputs[0]})]

    inputs: Any = [kwargs.get("linear_bias"), *args]
    return differentiable_twice([op(*args, options=options, **kwargs)], inputs, unchunked)[0]


@rule(torch.kl_div)
def kl_div(
    mode: Mode,
    op: Op,
    input: Tensor,
    target: Tensor,
    reduction: int = _MEAN,
    log_target: bool = False,
) -> Tensor:
    if log_target:
        return _reduce(target.exp() * (target - input), reduction)
    return _reduce(torch.xlogy(target, target) - target * input, reduction)


@rule(_torch.NN.soft_margin_loss)
def soft_margin(mode: Mode, op: Op, input: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduce((-target * input).exp().log1p(), reduction)


@rule(torch.margin_ranking_loss)
def margin_ranking(
    mode: Mode,
    op: Op,
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    reduction: int = _MEAN,
) -> Tensor:
    return _reduce((-target * (input1 - input2) + margin).clamp(min=0), reduction)


@rule(torch.triplet_margin_loss)
def triplet_margin(
    mode: Mode,
    op: Op,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = _MEAN,
) -> Tensor:
    near, far = (F.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, F.pairwise_distance(positive, negative, p, eps))
    return _reduce((margin + near - far).clamp(min=0), reduction)


@rule(_torch.NN.multi_margin_loss, always=True)
def multi_margin(
    mode: Mode,
    op: Op,
    input: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    """torch's kernels for this loss and `multilabel_margin` also lack a second derivative."""
    scores, classes = torch.atleast_2d(input), target.reshape(-1, 1)
    if len(scores) != len(classes) or scores.ndim != 2:
        return op(input, target, p, margin, weight, reduction)  # Raises.
    hinges = (margin - scores.gather(1, classes) + scores).relu() ** p
    others = torch.arange(scores.shape[1], device=scores.device) != classes
    losses = (hinges * others).mean(1) * (1 if weight is None else weight[classes[:, 0]])
    return _reduce(losses.reshape(target.shape), reduction)


@rule(_torch.NN.multilabel_margin_loss, always=True)
def multilabel_margin(mode: Mode, op: Op, input: Tensor, target: Tensor, reduction: int) -> Tensor:
    if input.shape != target.shape:
        return op(input, target, reduction)  # Raises.
    input, target = torch.atleast_1d(input, target)
    listed = (target < 0).cumsum(-1) == 0  # A row's labels end at its first negative entry.
    labels = target * listed
    counts = torch.zeros_like(labels).scatter_add(-1, labels, listed.long())
    hinges = (1 - input.gather(-1, labels)[..., :, None] + input[..., None, :]).relu()
    pairs = listed[..., :, None] & (counts == 0)[..., None, :]
    return _reduce((hinges * pairs).sum((-2, -1)) / input.shape[-1], reduction)


@rule(torch.ctc_loss)
def ctc(
    mode: Mode,
    op: Op,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """Folds the sets into the batch of sequences."""
    stacked = mode.stacked(log_probs)
    given = targets, input_lengths, target_lengths
    if stacked is None or log_probs.ndim != 3:
        return op(log_probs, *given, blank, reduction, zero_infinity)
    tensors = [v if isinstance(v, Tensor) else torch.tensor(v, device="cpu") for v in given]
    rest = [mode.for_each(value).flatten(0, 1) for value in tensors]
    folded = op(rearrange(stacked, "k t n c -> t (k n) c"), *rest, blank, _NONE, zero_infinity)
    losses = mode.unstacked(folded.view(mode.count, -1))
    if reduction == _MEAN:
        losses = losses / tensors[-1].to(losses).clamp(min=1)
    return _reduce(losses, reduction)


@rule(torch.nn.functional.one_hot)
def one_hot(mode: Mode, op: Op, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """vmap's rule gives a row of zeros for a class that is out of range. A scatter raises."""
    if num_classes < 1 or tensor.dtype != torch.long:
        return op(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)
