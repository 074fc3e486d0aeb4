"""`implicit`: gradients through a minimum, whatever steps led to it.

At a minimum w of L(w, h), the gradient g = dL/dw is zero for every h. So for any outer loss with
gradient u in w, the gradient in h is -v . dg/dh, where H v = u and H is the Hessian of L. The sets
are made to depend on g, with the backward u -> -v, and autograd does the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import check_count, check_positive, listing, warn
from hyperloss._core.factored import factors_of
from hyperloss._core.numerics import at_least_float32
from hyperloss._core.sets import SetsLike
from hyperloss._engine import LossFn, Target, differentiate, evaluator_of, outputs, without_extra
from hyperloss._training.starting import follows_requires_grad, read_start

# A set is not at a minimum if a Newton step would move it by this share of its norm.
_FURTHEST = 1e-2
_NEWTON_ITERATIONS = 10  # These give a lower bound on that step's length.


@_torch.entry_point
def implicit(
    target: Target,
    sets: SetsLike,
    loss_fn: LossFn,
    /,
    *batch: Any,
    iterations: int = 1000,
    tolerance: float | None = None,
    damping: float = 0.0,
    **kwargs: Any,
) -> Any:
    """The same sets, with the gradient that they have as minima of `loss_fn(model, *batch)`.

    That gradient reaches whatever else the loss depends on: the batch, shared parameters, and
    tensors that it closes over. How the sets were found does not matter, so any graph that they
    have is dropped. Backward solves a linear system for each set by conjugate gradients. A
    `RuntimeWarning` names the sets that are not at a minimum, or whose solve did not converge. If
    the Hessian is ill-conditioned, a set may be far off without a warning, so standardise the
    features or use float64. The gradient cannot be differentiated again.

    >>> target, centre = hl.Target(nn.Linear(1, 1, bias=False)), torch.ones((), requires_grad=True)
    >>> loss_fn = lambda model: (model.weight - 3 * centre).square().sum()
    >>> hl.implicit(target, torch.full((1, 1), 3.0), loss_fn).sum().backward()
    >>> centre.grad
    tensor(3.)

    Args:
        target: The module. The minimum is over the parameters that `Trainer` would train.
        sets: K minima. Flat sets come back flat, and others as a dict.
        loss_fn: The loss that they minimise, with any weight decay written into it. It gets
            any other keyword arguments.
        iterations: The most Hessian-vector products in a solve.
        tolerance: A solve stops when its residual is this share of what it began with. The default
            is 1e-6 in float32, and 1e-10 in float64.
        damping: Added to the Hessian's diagonal, for a minimum that is flat in some direction.
    """
    evaluator = evaluator_of(target, "implicit")
    _check_options(iterations, tolerance, damping)
    inventory, named = read_start(evaluator, sets)
    if factored := [n for n, value in named.items() if factors_of(value)]:
        raise ValueError(
            f"{listing(factored)} is factored, but `implicit` needs a minimum in whole weights. If "
            "the sets are at one, call `to_dense()`. If the factors were trained, use `unroll`."
        )
    free = list(target.layout.shapes)
    if follows_requires_grad(evaluator, inventory):
        free = [name for name in free if inventory.parameters[name].requires_grad]
    result = named | {name: named[name].detach() for name in free}
    if torch.is_grad_enabled():
        weights = {name: result[name].detach().requires_grad_() for name in free}
        buffers = {name: named[name].clone() for name in named if name in inventory.buffers}
        losses = without_extra(target.loss(named | weights | buffers, loss_fn, *batch, **kwargs))
        gradients = differentiate(losses, weights, create_graph=True)
        hessian = _Hessian([weights[name] for name in gradients], [*gradients.values()], damping)
        if gradients and outputs.reaches_beyond(gradients, weights.values()):
            _check_minimum(hessian, losses.detach())
            solve = iterations, tolerance or (1e-10 if losses.dtype == torch.float64 else 1e-6)
            found = _Implicit.apply((hessian, *solve), *gradients.values())
            result |= dict(zip(gradients, found, strict=True))
    return target.layout.flatten(result) if isinstance(sets, Tensor) else result


def _check_options(iterations: int, tolerance: float | None, damping: float) -> None:
    check_count("iterations", iterations, 1)
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    if damping != 0:
        check_positive("damping", damping)
    if _torch.transformed():
        raise RuntimeError(
            "implicit does not run under a torch.func transform or in forward mode. "
            "Use `backward` or `torch.autograd.grad`."
        )


class _Hessian(NamedTuple):
    """The Hessian of each set's loss. Its vectors are `[K, n]`, a set's weights side by side."""

    weights: list[Tensor]
    gradients: list[Tensor]
    damping: float

    def times(self, vectors: Tensor) -> Tensor:
        pairs = zip(self.gradients, self.split(vectors), strict=True)
        curved = [(gradient, part) for gradient, part in pairs if gradient.requires_grad]
        found = torch.autograd.grad(
            [gradient for gradient, _ in curved],
            self.weights,
            [part for _, part in curved],
            retain_graph=True,
            materialize_grads=True,
        )
        return _joined(found).add_(vectors, alpha=self.damping)

    def split(self, vectors: Tensor) -> list[Tensor]:
        parts = vectors.split([weight[0].numel() for weight in self.weights], 1)
        return [
            part.reshape(w.shape).to(w.dtype) for part, w in zip(parts, self.weights, strict=True)
        ]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    vectors = torch.cat([part.detach().reshape(len(part), -1) for part in parts], 1)
    return at_least_float32(vectors)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b).real[:, None]


def _check_minimum(hessian: _Hessian, losses: Tensor) -> None:
    gradients, weights = _joined(hessian.gradients), _joined(hessian.weights)
    step, not_convex, _ = _solve(hessian, gradients, _NEWTON_ITERATIONS, _FURTHEST)
    eps = torch.finfo(gradients.dtype).eps
    is_near = step.norm(dim=1, keepdim=True) <= _FURTHEST * weights.norm(dim=1, keepdim=True)
    # In a flat direction, rounding errors alone make a long step. But that gains nothing.
    gain = _dot(gradients, step + not_convex * gradients)
    is_level = gain <= 100 * eps * (losses.abs()[:, None] + eps)
    _warn_of(
        ~((is_near & ~not_convex) | is_level),
        "are not at a minimum of loss_fn: its gradient there is not close to zero. Train them "
        "further, and write any weight decay into loss_fn.",
    )


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        hessian, ctx.iterations, ctx.tolerance = options
        ctx.damping = hessian.damping
        ctx.save_for_backward(*hessian.weights, *gradients)
        return tuple(weight.detach().clone() for weight in hessian.weights)

    @staticmethod
    @_torch.entry_point
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not all(map(_torch.is_ordinary, grad_outputs)):
            raise RuntimeError(
                "An implicit gradient can be neither differentiated again nor batched. "
                "Go without `create_graph` and `vectorize`."
            )
        saved, count = list(ctx.saved_tensors), len(grad_outputs)
        hessian = _Hessian(saved[:count], saved[count:], ctx.damping)
        targets = _joined(grad_outputs)
        solved, not_convex, converged = _solve(hessian, targets, ctx.iterations, ctx.tolerance)
        _warn_of(
            not_convex,
            "are not at a strict minimum of loss_fn: in some direction it is flat or curves "
            "downwards. Add weight decay to loss_fn, or pass `damping`.",
        )
        _warn_of(
            ~(converged | not_convex),
            f"have a solve that did not converge in {ctx.iterations} iterations. "
            "Raise `iterations`, or pass `damping`.",
        )
        return None, *hessian.split(-solved)


def _solve(
    hessian: _Hessian, targets: Tensor, iterations: int, tolerance: float
) -> tuple[Tensor, ...]:
    """Conjugate gradients, for each row on its own. A row stops once it has converged.

    Returns the solutions, which rows met a curvature that is not positive, and which converged.
    """
    scale = targets.abs().amax(1, keepdim=True).clamp(min=torch.finfo(targets.real.dtype).tiny)
    residual = direction = targets / scale  # Or the squares might underflow.
    solution, squared = torch.zeros_like(residual), _dot(residual, residual)
    goal = tolerance**2 * squared
    active, not_convex = squared > goal, torch.zeros_like(squared, dtype=torch.bool)
    for _ in range(iterations):
        if not active.any():
            break
        product = hessian.times(direction)
        curvature = _dot(direction, product)
        not_convex |= active & (curvature <= 0)
        active &= curvature > 0
        length = torch.where(active, squared / curvature, 0)
        solution = solution + length * direction
        residual = torch.where(active, residual - length * product, residual)
        before, squared = squared, _dot(residual, residual)
        active &= squared > goal
        direction = torch.where(active, residual + squared / before * direction, 0)
    return solution * scale, not_convex, squared <= goal


def _warn_of(flags: Tensor, problem: str) -> None:
    if indices := flags.flatten().nonzero()[:, 0].tolist():
        warn(
            f"Sets {listing(indices)} {problem} Their implicit gradient is unreliable.",
            RuntimeWarning,
        )
