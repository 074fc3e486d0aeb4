"""One job of each kind that a plain MLP does not stand for: shared work, long loops and so on."""

import random
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks import jobs, measure, steps
from benchmarks.measure import Comparison
from benchmarks.models import MLP
from benchmarks.steps import with_gradients


def stacked(
    make: Callable[[], nn.Module], count: int, loss_fn: steps.LossFn, *batch: object
) -> Comparison:
    """Loss and gradient of `hl.stack`'s sets. By hand, the sets share the module's buffers."""
    modules = [make() for _ in range(count)]
    step = steps.LargeLossAndGradient(modules[0], count, loss_fn, batch)
    sets, target = hl.stack(modules), hl.Target(modules[0])
    step.sets = {name: sets[name] for name in step.weights}
    return Comparison(
        measure.working(step.vmapped() | step.looped()),
        lambda: with_gradients(target.loss(sets, loss_fn, *batch), step.sets),
        partial(target.explain, sets, loss_fn, *batch),
    )


class HashGrid(nn.Module):
    def __init__(self, levels: int = 4, entries: int = 2**10) -> None:
        super().__init__()
        self.tables = nn.Parameter(0.1 * torch.randn(levels, entries, 2))
        self.head = MLP(2 * levels, 32, 3)
        self.register_buffer("resolutions", 8.0 * 2 ** torch.arange(levels))
        self.register_buffer("corners", torch.tensor([*product((0, 1), repeat=2)]))

    def forward(self, points: Tensor) -> Tensor:
        features = []
        for table, resolution in zip(self.tables, self.resolutions, strict=True):
            scaled = points[:, None] * resolution
            cells = scaled.floor().long() + self.corners
            hashes = (cells[..., 0] ^ cells[..., 1] * 2654435761) % len(table)
            weights = (1 - (scaled - cells).abs()).prod(-1, keepdim=True)
            features.append((table[hashes] * weights).sum(1))
        return self.head(torch.cat(features, -1))


def hash_grid() -> Comparison:
    return stacked(HashGrid, 16, jobs.squared_error, torch.rand(1024, 2), torch.rand(1024, 3))


class FeaturePlanes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.planes, self.head = nn.Parameter(torch.randn(3, 16, 32, 32)), MLP(16, 32, 1)

    def forward(self, points: Tensor) -> Tensor:
        grids = torch.stack([points[:, :2], points[:, 1:], points[:, ::2]])[:, None]
        return self.head(F.grid_sample(self.planes, grids, align_corners=True).prod(0)[:, 0].T)


def feature_planes() -> Comparison:
    points = 2 * torch.rand(1024, 3) - 1
    return stacked(FeaturePlanes, 16, jobs.squared_error, points, torch.rand(1024, 1))


def _pendulum_cost(policy: nn.Module, state: Tensor, length: int) -> Tensor:
    cost = 0
    for _ in range(length):
        angle, speed = state.unbind(-1)
        speed = 0.95 * speed + 0.02 * (policy(state)[:, 0] - angle.sin())
        state = torch.stack([angle + 0.02 * speed, speed], -1)
        cost = cost + state.square().mean()
    return cost


def rollout(length: int = 400) -> Comparison:
    policy = partial(MLP, 2, 32, 1, activation=torch.tanh)
    return stacked(policy, 32, _pendulum_cost, torch.randn(16, 2), length)


class GraphNetwork(nn.Module):
    def __init__(self, gather: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.first, self.second, self.gather = nn.Linear(32, 32), nn.Linear(32, 7), gather

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        return self.gather(graph, self.second(self.gather(graph, self.first(nodes)).relu()))


def _mean_of_neighbours(edges: Tensor, nodes: Tensor) -> Tensor:
    messages = nodes[edges[0]]
    places = edges[1, :, None].expand_as(messages)
    return torch.zeros_like(nodes).scatter_reduce(0, places, messages, "mean", include_self=False)


def _node_loss(model: nn.Module, nodes: Tensor, graph: Tensor, y: Tensor, train: Tensor) -> Tensor:
    return F.cross_entropy(model(nodes, graph)[train], y[train])


def graph_network(is_sparse: bool) -> Comparison:
    graph = torch.randint(1000, (2, 5000))
    if is_sparse:
        weights, shape = torch.rand(5000) / 3, (1000, 1000)
        graph = torch.sparse_coo_tensor(graph, weights, shape, check_invariants=True).coalesce()
    make = partial(GraphNetwork, torch.sparse.mm if is_sparse else _mean_of_neighbours)
    batch = torch.randn(1000, 32), graph, torch.randint(7, (1000,)), torch.rand(1000) < 0.3
    return stacked(make, 16, _node_loss, *batch)


def changing_lengths() -> Comparison:
    """Each contender's nth call has the same batch length, which none of its other calls has."""
    x, y = torch.randn(192, 8), torch.randn(192, 1)
    step = steps.LossAndGradient(MLP(8, 32, 32, 1), 64, jobs.squared_error, (x, y))
    fixed, sizes = step.comparison(), random.Random(0).sample(range(64, 192), 128)

    def changing(run: measure.Contender) -> measure.Contender:
        remaining = iter(sizes)

        def call() -> list[Tensor]:
            size = next(remaining)
            step.batch = step.tensors = x[:size], y[:size]
            return run()

        return call

    plain = {"vmap": changing(fixed.plain["vmap, backward"])}
    return fixed._replace(plain=plain, ours=changing(fixed.ours))


def critics(count: int, width: int) -> Comparison:
    """The loss is outside the call, since it mixes the sets."""
    step = steps.LossAndGradient(MLP(23, width, width, 1), count, None, [torch.randn(256, 23)])
    target, sets, [x], y = hl.Target(step.module), step.sets, step.batch, torch.randn(256, 1)
    copies = [{n: w[k].detach().requires_grad_() for n, w in sets.items()} for k in range(count)]

    def loss(values: Tensor) -> Tensor:
        return (values - y).square().mean() + values.min(0).values.mean()

    def looped() -> list[Tensor]:
        total = loss(torch.stack([step.forward(weights, x) for weights in copies]))
        torch.autograd.grad(total, [w for weights in copies for w in weights.values()])
        return [total]

    def by_baddbmm() -> Tensor:
        values, tensors = x.expand(count, -1, -1), [*sets.values()]
        for i, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            values = torch.baddbmm(bias[:, None], values.relu() if i else values, weight.mT)
        return values

    def whole(values: Callable[[], Tensor]) -> measure.Contender:
        return lambda: with_gradients(loss(values()), sets)[:1]

    by_vmap = partial(vmap(step.forward, (0, None)), sets, x)
    plain = {"vmap": whole(by_vmap), "baddbmm": whole(by_baddbmm), "loop": looped}
    return Comparison(plain, whole(partial(target, sets, x)), partial(target.explain, sets, x))


def small_adapters() -> Comparison:
    """By hand, each layer adds `x A^T B^T` to one product with its base, or builds its weight."""
    module, count = MLP(32, 64, 64, 10).requires_grad_(False), 64
    layers = {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear)}
    factors = {
        (name, side): (0.1 * torch.randn(count, *shape)).requires_grad_()
        for name, layer in layers.items()
        for side, shape in enumerate([(layer.out_features, 4), (4, layer.in_features)])
    }
    target, [(x, y)] = hl.Target(module, "*.weight"), jobs.labelled_batches(1, 64, 32, 10)

    def sets() -> dict[str, Tensor]:
        return {
            f"{name}.weight": hl.low_rank(layer.weight, factors[name, 0], factors[name, 1])
            for name, layer in layers.items()
        }

    def by_layers(own: dict[tuple[str, int], Tensor]) -> Tensor:
        values = x
        for i, (name, layer) in enumerate(layers.items()):
            values = values.relu() if i else values
            values = layer(values) + values @ own[name, 1].T @ own[name, 0].T
        return F.cross_entropy(values, y)

    def built(own: dict[tuple[str, int], Tensor]) -> Tensor:
        weights = {f"{n}.weight": m.weight + own[n, 0] @ own[n, 1] for n, m in layers.items()}
        return F.cross_entropy(functional_call(module, weights, x, tie_weights=False), y)

    plain = {
        name: lambda loss=loss: with_gradients(vmap(loss)(factors), factors)
        for name, loss in {"vmap, LoRA layers": by_layers, "vmap, built weights": built}.items()
    }
    return Comparison(
        plain,
        lambda: with_gradients(target.loss(sets(), jobs.cross_entropy, x, y), factors),
        lambda: target.explain(sets(), jobs.cross_entropy, x, y),
    )


class WithDropout(MLP):
    def forward(self, x: Tensor, drop: Callable[[Tensor], Tensor]) -> Tensor:
        for layer in self.hidden:
            x = drop(layer(x).relu())
        return self.output(x)


def dropout_sweep() -> Comparison:
    """The draws differ between the contenders, so only the sets with a rate of 0 are compared."""
    rates, smoothing = torch.linspace(0, 0.5, 8).repeat(4), torch.linspace(0, 0.2, 32)
    [batch] = jobs.labelled_batches(1, 128, 16, 10)

    def loss(model: nn.Module, x: Tensor, y: Tensor, rate: Tensor, smoothing: Tensor) -> Tensor:
        return F.cross_entropy(model(x, partial(F.dropout, p=rate)), y, label_smoothing=smoothing)

    def written_out(weights: steps.Weights, rate: Tensor, smoothing: Tensor) -> Tensor:
        def drop(values: Tensor) -> Tensor:
            return values * ((torch.rand_like(values) >= rate) / (1 - rate))

        logs = step.forward(weights, batch[0], drop).log_softmax(1)
        return (1 - smoothing) * F.nll_loss(logs, batch[1]) - smoothing * logs.mean()

    own = hl.PerSet(rates), hl.PerSet(smoothing)
    step = steps.LossAndGradient(WithDropout(16, 64, 64, 10), 32, loss, (*batch, *own))
    fixed, by_hand = step.comparison(), vmap(written_out, randomness="different")

    def undropped(run: measure.Contender) -> measure.Contender:
        return lambda: [result[::8] for result in run()]

    plain = undropped(lambda: with_gradients(by_hand(step.sets, rates, smoothing), step.sets))
    return fixed._replace(plain={"vmap, written out": plain}, ours=undropped(fixed.ours))


def _adaptive_solve(field: nn.Module, state: Tensor, goal: Tensor) -> Tensor:
    """Heun's method, with Euler's as the estimate of its error."""
    time, size = 0.0, 0.1
    while time < 1:
        size, slope = min(size, 1 - time), field(state)
        change = size / 2 * (field(state + size * slope) - slope)
        if (error := change.abs().max().item() / 1e-4) <= 1:
            time, state = time + size, state + size * slope + change
        size *= min(2.0, 0.9 / max(error, 1e-6) ** 0.5)
    return F.mse_loss(state, goal)


def adaptive_ode() -> Comparison:
    modules = [MLP(2, 32, 2, activation=torch.tanh) for _ in range(8)]
    sets, target, batch = hl.stack(modules), hl.Target(modules[0]), torch.randn(2, 64, 2).unbind()

    def looped() -> list[Tensor]:
        losses = torch.stack([_adaptive_solve(module, *batch) for module in modules])
        return with_gradients(losses, dict(nn.ModuleList(modules).named_parameters()))[:1]

    return Comparison(
        {"loop": looped},
        lambda: with_gradients(target.loss(sets, _adaptive_solve, *batch), sets)[:1],
        partial(target.explain, sets, _adaptive_solve, *batch),
    )


def wide_trainer() -> Comparison:
    copies = [MLP(784, 2048, 2048, 10) for _ in range(4)]
    target, sets = hl.Target(copies[0]), hl.stack(copies)
    [batch] = jobs.labelled_batches(1, 64, 784, 10)
    # With a larger rate, the batch would soon be learnt, and the gradients would be denormal.
    trainer = hl.Trainer(target, sets, jobs.cross_entropy, hl.optim.Adam(1e-6))
    optimizers = [torch.optim.Adam(model.parameters(), 1e-6, fused=True) for model in copies]

    def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        optimizer.zero_grad()
        (loss := jobs.cross_entropy(model, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return Comparison(
        {"loop, fused Adam": lambda: [torch.stack([*map(train, copies, optimizers)])]},
        torch.no_grad()(lambda: [trainer.step(*batch)]),
        partial(target.explain, sets, jobs.cross_entropy, *batch),
        has_state=True,
    )
