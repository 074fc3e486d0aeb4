"""A whole step of a hypernetwork: body, head, target, backward and Adam."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks import jobs, measure, models


def _dense_by_hand(head: hl.heads.Dense) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """One plain linear layer that gives the same flat sets."""
    layer = nn.Linear(head.in_features, head.layout.size, device=head.anchor.start.device)
    with torch.no_grad():
        points = torch.eye(head.in_features + 1, head.in_features, device=layer.weight.device)
        flat = head.layout.flatten(head(points))
        layer.weight.copy_((flat[:-1] - flat[-1]).T)
        layer.bias.copy_(flat[-1])
    return layer, layer


def _chunked_by_hand(head: hl.heads.Chunked) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    head = copy.deepcopy(head)
    last, scales = head.projection, head.anchor.spread()

    def flat(features: Tensor) -> Tensor:
        gain, shift = head.condition(features)[:, None].chunk(2, -1)
        hidden = (16 * head.embeddings + shift).tanh() * (gain * last.gain)
        outputs = F.linear(hidden, last.weight, 8 * last.bias).flatten(1)
        return torch.addcmul(head.anchor.start, scales, outputs[:, : len(scales)])

    return head, flat


BY_HAND = {"Dense": _dense_by_hand, "Chunked": _chunked_by_hand}


def _step(parts: list[nn.Module], losses: Callable[[], Tensor]) -> measure.Contender:
    # A rate of 0 costs the same as any other, and keeps the contenders equal.
    optimizer = torch.optim.Adam(nn.ModuleList(parts).parameters(), lr=0.0, fused=True)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        (found := losses()).mean().backward()
        optimizer.step()
        return [found.detach(), parts[0][0].weight.grad.clone()]

    return step


def comparison(kind: str) -> measure.Comparison:
    widths, count, samples, features = (8, 64, 64, 1), 256, 32, 32
    module = models.MLP(*widths).requires_grad_(False)
    target, body = hl.Target(module), nn.Sequential(nn.Linear(8, features), nn.GELU())
    head, tasks = getattr(hl.heads, kind)(target, features), torch.randn(count, 8)
    x, y = (torch.randn(count, samples, width) for width in (widths[0], widths[-1]))
    plain, flat = BY_HAND[kind](head)
    loss_fn, own_body = jobs.squared_error, copy.deepcopy(body)

    def one_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(functional_call(module, weights, (x,), tie_weights=False), y)

    def by_hand() -> Tensor:
        return vmap(one_loss)(target.layout.unflatten(flat(own_body(tasks))), x, y)

    def ours() -> Tensor:
        return target.loss(head(body(tasks)), loss_fn, hl.PerSet(x), hl.PerSet(y))

    def explain() -> str:
        return target.explain(head(body(tasks)), loss_fn, hl.PerSet(x), hl.PerSet(y))

    plain_step, our_step = _step([own_body, plain], by_hand), _step([body, head], ours)
    return measure.Comparison({"vmap": plain_step}, our_step, explain)
