"""Kinds of whole step, each written through hyperloss and in several ways with `torch.func`.

Sets are dicts, which spares the hand-written versions a split and a concatenation. Where flat sets
could make up for that with fewer optimiser updates, one hand-written version flattens them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, grad_and_value, vmap

import hyperloss as hl
from benchmarks.measure import Comparison, Contender

Weights = dict[str, Tensor]
LossFn = Callable[..., Tensor]
Update = Callable[[Sequence[Tensor]], None]  # Changes the weights, given their gradients.


class BoundModel:
    """What a loss function gets as its model in the hand-written versions."""

    def __init__(self, step: "Step", weights: Weights) -> None:
        self.step, self.weights = step, weights

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.step.forward(self.weights, *inputs)

    def parameters(self) -> Iterable[Tensor]:
        return self.weights.values()


class Step(ABC):
    """A module, K sets near its own weights, and what one timed call does with them."""

    has_state = False

    def __init__(
        self, module: nn.Module, count: int, loss_fn: LossFn | None, batch: Sequence[object]
    ) -> None:
        self.module, self.count, self.loss_fn, self.batch = module, count, loss_fn, batch
        self.weights = {name: p.detach() for name, p in module.named_parameters()}
        self.tensors = [part.value if isinstance(part, hl.PerSet) else part for part in batch]
        self.in_dims = tuple(0 if isinstance(part, hl.PerSet) else None for part in batch)

    @cached_property
    def sets(self) -> Weights:
        return {
            name: (w + 0.01 * torch.randn(self.count, *w.shape, device=w.device)).requires_grad_()
            for name, w in self.weights.items()
        }

    @abstractmethod
    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        """The step through the public API, with default options."""

    @abstractmethod
    def vmapped(self) -> dict[str, Contender]:
        """The hand-written versions that batch over sets, by a short description."""

    def compiled(self) -> Contender | None:
        """A batched version under `torch.compile`, if there is one."""
        return None

    def looped(self) -> dict[str, Contender]:
        """The hand-written loop over sets, if it could compete."""
        return {}

    def with_backend(self, backend: str) -> Contender:
        return partial(self.hyperloss, hl.Target(self.module, backend=backend))

    def comparison(self, tolerance: float = 2e-3, **target_options: str) -> Comparison:
        target = hl.Target(self.module, **target_options)
        ours, explain = partial(self.hyperloss, target), partial(self.explain, target)
        return Comparison(self.vmapped() | self.looped(), ours, explain, tolerance, self.has_state)

    def explain(self, target: hl.Target) -> str:
        function = [self.loss_fn] if self.loss_fn else []
        return str(target.explain(self.sets, *function, *self.batch))

    def loss(self, weights: Weights, *batch: Tensor) -> Tensor:
        return self.loss_fn(BoundModel(self, weights), *batch)

    def forward(self, weights: Weights, *inputs: Tensor) -> Tensor:
        # No job ties weights, and the search for ties is a good part of a small call.
        return functional_call(self.module, weights, inputs, tie_weights=False)

    def unflatten(self, flat: Tensor) -> Weights:
        pieces = flat.split([w.numel() for w in self.weights.values()])
        return {n: p.view(w.shape) for (n, w), p in zip(self.weights.items(), pieces, strict=True)}


def compiled_vmap(function: LossFn, in_dims: int | tuple[int | None, ...] = 0) -> LossFn:
    return torch.compile(vmap(function, in_dims), dynamic=False)


def with_gradients(losses: Tensor, leaves: Weights) -> list[Tensor]:
    gradients = torch.autograd.grad(losses.sum(), [*leaves.values()], materialize_grads=True)
    return [losses.detach(), *gradients]


def _detached(weights: Weights) -> Weights:
    return {name: w.detach() for name, w in weights.items()}


def _gradients_with_graph(losses: Tensor, sets: Weights) -> Weights:
    gradients = torch.autograd.grad(losses.sum(), [*sets.values()], create_graph=True)
    return dict(zip(sets, gradients, strict=True))


class Inference(Step):
    """The outputs of every set, under `no_grad`."""

    @torch.no_grad()
    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        return [target(self.sets, *self.batch)]

    @torch.no_grad()
    def explain(self, target: hl.Target) -> str:
        return super().explain(target)

    def vmapped(self) -> dict[str, Contender]:
        forward = vmap(self.forward, (0, *self.in_dims))
        return {"vmap": torch.no_grad()(lambda: [forward(self.sets, *self.tensors)])}

    def compiled(self) -> Contender:
        forward = compiled_vmap(self.forward, (0, *self.in_dims))
        return torch.no_grad()(lambda: [forward(self.sets, *self.tensors)])


class LossAndGradient(Step):
    """The K losses, and the gradient of their sum in the sets."""

    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        return with_gradients(target.loss(self.sets, self.loss_fn, *self.batch), self.sets)

    def vmapped(self) -> dict[str, Contender]:
        constants = _detached(self.sets)

        def vmap_grad() -> list[Tensor]:
            batched = vmap(grad_and_value(self.loss), (0, *self.in_dims))
            gradients, losses = batched(constants, *self.tensors)
            return [losses, *gradients.values()]

        return {"vmap, backward": partial(self.vmap_backward, self.loss), "vmap(grad)": vmap_grad}

    def compiled(self, loss: LossFn | None = None) -> Contender:
        losses = compiled_vmap(loss or self.loss, (0, *self.in_dims))
        return lambda: with_gradients(losses(self.sets, *self.tensors), self.sets)

    def vmap_backward(self, loss: LossFn) -> list[Tensor]:
        return with_gradients(vmap(loss, (0, *self.in_dims))(self.sets, *self.tensors), self.sets)


class LargeLossAndGradient(LossAndGradient):
    """As above, with enough work in each set for a loop to compete."""

    def looped(self) -> dict[str, Contender]:
        def loop() -> list[Tensor]:
            rows = []
            for k in range(self.count):
                weights = {name: w.detach()[k].requires_grad_() for name, w in self.sets.items()}
                pairs = zip(self.tensors, self.in_dims, strict=True)
                batch = [tensor if dim is None else tensor[k] for tensor, dim in pairs]
                rows.append(with_gradients(self.loss(weights, *batch), weights))
            return [torch.stack(column) for column in zip(*rows, strict=True)]

        return {"loop": loop}


class RecurrentLossAndGradient(LargeLossAndGradient):
    """As above, for a module that torch's vmap cannot run. The loop takes vmap's place."""

    def vmapped(self) -> dict[str, Contender]:
        return self.looped()


class OneSet(Step):
    """The module's own weights as the only set. Calling the module takes vmap's place."""

    @cached_property
    def sets(self) -> Weights:
        return {
            name: w.expand(self.count, *w.shape).clone().requires_grad_()
            for name, w in self.weights.items()
        }


class OneSetInference(OneSet, Inference):
    def vmapped(self) -> dict[str, Contender]:
        return {"the module": torch.no_grad()(lambda: [self.module(*self.tensors)])}


class OneSetLossAndGradient(OneSet, LossAndGradient):
    def vmapped(self) -> dict[str, Contender]:
        parameters = [*self.module.parameters()]

        def direct() -> list[Tensor]:
            loss = self.loss_fn(self.module, *self.tensors)
            return [loss, *torch.autograd.grad(loss, parameters)]

        return {"the module": direct}


class Poisson(LossAndGradient):
    """A physics-informed loss. The hand-written versions also try cheaper forms of the Laplacian.

    These use the fact that the output at one point does not depend on the other points.
    """

    def vmapped(self) -> dict[str, Contender]:
        return super().vmapped() | {
            "jvp of grad": partial(self.vmap_backward, self.forward_over_reverse),
            "jvp of jvp": partial(self.vmap_backward, self.forward_over_forward),
            "vmap, autograd.grad twice": self.reverse_over_reverse,
        }

    def compiled(self, loss: LossFn | None = None) -> Contender:
        return super().compiled(loss or self.forward_over_reverse)

    def forward_over_reverse(self, weights: Weights, points: Tensor, source: Tensor) -> Tensor:
        gradient = grad(lambda points: self.forward(weights, points).sum())

        def along(axis: Tensor) -> Tensor:
            return torch.func.jvp(gradient, (points,), (axis.expand_as(points),))[1] @ axis

        return (vmap(along)(self.axes()).sum(0) - source).square().mean()

    def forward_over_forward(self, weights: Weights, points: Tensor, source: Tensor) -> Tensor:
        def along(axis: Tensor) -> Tensor:
            def derivative(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
                return lambda x: torch.func.jvp(function, (x,), (axis.expand_as(x),))[1]

            return derivative(derivative(partial(self.forward, weights)))(points)

        return (vmap(along)(self.axes()).sum(0) - source).square().mean()

    def reverse_over_reverse(self) -> list[Tensor]:
        points, sources = self.tensors
        points = points.repeat(self.count, 1, 1).requires_grad_()

        def gradient(values: Tensor) -> Tensor:
            return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

        first = gradient(vmap(self.forward)(self.sets, points)).unbind(-1)
        laplacian = sum(gradient(values)[..., axis] for axis, values in enumerate(first))
        return with_gradients((laplacian - sources[:, None]).square().mean(1), self.sets)

    def axes(self) -> Tensor:
        points = self.tensors[0]
        return torch.eye(points.shape[1], device=points.device)


class MetaLearning(Step):
    """SGD steps on K tasks from shared weights, then the query losses and their exact gradient."""

    lr = 0.01

    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        steps: int,
        support: Sequence[Tensor],
        query: Sequence[Tensor],
    ) -> None:
        batch = [hl.PerSet(part) for part in support]
        super().__init__(module, len(support[0]), loss_fn, batch)
        self.steps, self.support, self.query = steps, support, query
        self.start = {name: w.clone().requires_grad_() for name, w in self.weights.items()}

    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        batches, optimizer = [self.batch] * self.steps, hl.optim.SGD(self.lr)
        sets = hl.unroll(target, self.expanded(), self.loss_fn, batches, optimizer)
        losses = target.loss(sets, self.loss_fn, *map(hl.PerSet, self.query))
        return with_gradients(losses, self.start)

    def vmapped(self) -> dict[str, Contender]:
        def with_backward(task_loss: LossFn) -> list[Tensor]:
            losses = vmap(task_loss, (None, 0, 0))(self.start, self.support, self.query)
            return with_gradients(losses, self.start)

        return {
            "vmap(grad), backward": partial(with_backward, self.task_loss),
            "vmap(grad), backward, flat": partial(with_backward, self.flat_task_loss),
            "vmap, autograd.grad": self.vmap_autograd,
        }

    def compiled(self) -> Contender:
        losses = compiled_vmap(self.task_loss, (None, 0, 0))
        return lambda: with_gradients(losses(self.start, self.support, self.query), self.start)

    def looped(self) -> dict[str, Contender]:
        def loop() -> list[Tensor]:
            losses, totals = [], [torch.zeros_like(w) for w in self.start.values()]
            for k in range(self.count):
                weights, support = self.start, [part[k] for part in self.support]
                for _ in range(self.steps):
                    gradients = _gradients_with_graph(self.loss(weights, *support), weights)
                    weights = self.updated(weights, gradients)
                loss = self.loss(weights, *(part[k] for part in self.query))
                loss, *gradients = with_gradients(loss, self.start)
                losses.append(loss)
                for total, gradient in zip(totals, gradients, strict=True):
                    total += gradient
            return [torch.stack(losses), *totals]

        # With few samples a task, the loop is ten times behind or more.
        return {"loop": loop} if self.support[0][0].numel() > 100 else {}

    def expanded(self) -> Weights:
        return {name: w.expand(self.count, *w.shape) for name, w in self.start.items()}

    def updated(self, weights: Weights, gradients: Weights) -> Weights:
        return {name: w.add(gradients[name], alpha=-self.lr) for name, w in weights.items()}

    def task_loss(self, weights: Weights, support: list[Tensor], query: list[Tensor]) -> Tensor:
        for _ in range(self.steps):
            weights = self.updated(weights, grad(self.loss)(weights, *support))
        return self.loss(weights, *query)

    def flat_task_loss(self, start: Weights, support: list[Tensor], query: list[Tensor]) -> Tensor:
        flat = torch.cat([w.flatten() for w in start.values()])
        gradient = grad(lambda flat: self.loss(self.unflatten(flat), *support))
        for _ in range(self.steps):
            flat = flat.add(gradient(flat), alpha=-self.lr)
        return self.loss(self.unflatten(flat), *query)

    def vmap_autograd(self) -> list[Tensor]:
        sets, losses = self.expanded(), vmap(self.loss)
        for _ in range(self.steps):
            sets = self.updated(sets, _gradients_with_graph(losses(sets, *self.support), sets))
        return with_gradients(losses(sets, *self.query), self.start)


class MaskScoring(Step):
    """SGD steps under K random masks, then the last losses and their exact meta-gradient."""

    lr = 0.1

    def __init__(
        self,
        module: nn.Module,
        count: int,
        loss_fn: LossFn,
        batches: list[tuple[Tensor, Tensor]],
        density: float = 0.5,
    ) -> None:
        super().__init__(module, count, loss_fn, batches[0])
        self.batches = batches
        self.masks = {
            name: w.new_empty(count, *w.shape, dtype=torch.bool).bernoulli_(density)
            for name, w in self.weights.items()
            if w.ndim > 1
        }

    def hyperloss(self, target: hl.Target | None, **options: str) -> list[Tensor]:
        """`score_masks` takes the module, so the Target is not used."""
        arguments = self.module, self.masks, self.loss_fn, self.batches, hl.optim.SGD(self.lr)
        scores = hl.pruning.score_masks(*arguments, **options)
        return [scores.losses, *scores.gradients.values()]

    def with_backend(self, backend: str) -> Contender:
        return partial(self.hyperloss, None, backend=backend)

    def looped(self) -> dict[str, Contender]:
        def loop() -> list[Tensor]:
            rows = []
            for k in range(self.count):
                masks = {name: m[k].float().requires_grad_() for name, m in self.masks.items()}
                weights = {name: w.detach().requires_grad_() for name, w in self.weights.items()}
                rows.append(self.unrolled(self.loss, weights, masks))
            return [torch.stack(column) for column in zip(*rows, strict=True)]

        # With many small candidates, the loop is ten times behind or more.
        return {"loop": loop} if sum(w.numel() for w in self.weights.values()) > 50_000 else {}

    def vmapped(self) -> dict[str, Contender]:
        def vmap_grad() -> list[Tensor]:
            masks = {name: mask.float() for name, mask in self.masks.items()}
            gradients, losses = vmap(grad_and_value(self.mask_loss))(masks)
            return [losses, *gradients.values()]

        def vmap_backward() -> list[Tensor]:
            masks = self.mask_leaves()
            return with_gradients(vmap(self.mask_loss)(masks), masks)

        return {
            "vmap(grad(grad))": vmap_grad,
            "vmap(grad), backward": vmap_backward,
            "vmap, autograd.grad": self.vmap_autograd,
        }

    def compiled(self) -> Contender:
        losses = compiled_vmap(self.mask_loss)
        return lambda: with_gradients(losses(masks := self.mask_leaves()), masks)

    def mask_leaves(self) -> Weights:
        return {name: mask.float().requires_grad_() for name, mask in self.masks.items()}

    def masked(self, masks: Weights) -> Weights:
        return {name: self.weights[name] * mask for name, mask in masks.items()}

    def updated(self, weights: Weights, gradients: Weights, masks: Weights) -> Weights:
        return {
            name: w.addcmul(gradients[name], masks[name].detach(), value=-self.lr)
            if name in masks
            else w.add(gradients[name], alpha=-self.lr)
            for name, w in weights.items()
        }

    def mask_loss(self, masks: Weights) -> Tensor:
        weights = self.weights | self.masked(masks)
        for batch in self.batches[:-1]:
            weights = self.updated(weights, grad(self.loss)(weights, *batch), masks)
        return self.loss(weights, *self.batches[-1])

    def vmap_autograd(self) -> list[Tensor]:
        sets = {n: w.expand(self.count, *w.shape).requires_grad_() for n, w in self.weights.items()}
        return self.unrolled(vmap(self.loss, (0, None, None)), sets, self.mask_leaves())

    def unrolled(self, losses: LossFn, sets: Weights, masks: Weights) -> list[Tensor]:
        sets = sets | self.masked(masks)
        for batch in self.batches[:-1]:
            sets = self.updated(sets, _gradients_with_graph(losses(sets, *batch), sets), masks)
        return with_gradients(losses(sets, *self.batches[-1]), masks)


class EnsembleTraining(Step):
    """The K sets after one Adam step on each batch."""

    lr = 1e-3

    def __init__(
        self, module: nn.Module, count: int, loss_fn: LossFn, batches: list[tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__(module, count, loss_fn, batches[0])
        self.batches = batches

    @torch.no_grad()
    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        sets = hl.unroll(target, self.sets, self.loss_fn, self.batches, hl.optim.Adam(self.lr))
        return [*sets.values()]

    def vmapped(self) -> dict[str, Contender]:
        return {
            "vmap, backward, fused Adam": self.vmap_backward,
            "vmap, backward, fused Adam, flat": self.flat_vmap_backward,
            "vmap(grad), fused Adam": self.vmap_grad,
        }

    def compiled(self) -> Contender:
        return partial(self.vmap_backward, compiled_vmap(self.loss, (0, None, None)))

    def train(self, leaves: list[Tensor], losses: LossFn) -> None:
        optimizer = torch.optim.Adam(leaves, self.lr, fused=True)
        for batch in self.batches:
            optimizer.zero_grad()
            losses(*batch).sum().backward()
            optimizer.step()

    def vmap_backward(self, losses: LossFn | None = None) -> list[Tensor]:
        sets = {name: w.detach().clone().requires_grad_() for name, w in self.sets.items()}
        self.train([*sets.values()], partial(losses or vmap(self.loss, (0, None, None)), sets))
        return [w.detach() for w in sets.values()]

    def flat_vmap_backward(self) -> list[Tensor]:
        flat = torch.cat([w.detach().flatten(1) for w in self.sets.values()], 1).requires_grad_()
        losses = vmap(lambda row, x, y: self.loss(self.unflatten(row), x, y), (0, None, None))
        self.train([flat], partial(losses, flat))
        return [*vmap(self.unflatten)(flat.detach()).values()]

    def vmap_grad(self) -> list[Tensor]:
        sets = {name: w.detach().clone() for name, w in self.sets.items()}
        optimizer = torch.optim.Adam(sets.values(), self.lr, fused=True)
        for batch in self.batches:
            for name, gradient in vmap(grad(self.loss), (0, None, None))(sets, *batch).items():
                # Fused Adam reads the gradient in the parameter's memory order.
                sets[name].grad = gradient.contiguous()
            optimizer.step()
        return [*sets.values()]


class Sweep(Step):
    """K members, each with its own learning rate, take one more Adam step on each batch.

    Every contender keeps its own weights and optimiser from call to call. A call gives the losses
    of its last step, which agree only if all the updates before it did.
    """

    has_state = True

    def __init__(
        self, module: nn.Module, count: int, loss_fn: LossFn, batches: list[tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__(module, count, loss_fn, batches[0])
        self.batches, self.rates = batches, torch.logspace(-4, -2.5, count)
        self.trainers: dict[hl.Target, hl.Trainer] = {}

    @torch.no_grad()
    def hyperloss(self, target: hl.Target) -> list[Tensor]:
        if target not in self.trainers:
            optimizer = hl.optim.Adam(self.rates)
            self.trainers[target] = hl.Trainer(target, self.sets, self.loss_fn, optimizer)
        trainer = self.trainers[target]
        for batch in self.batches:
            losses = trainer.step(*batch)
        return [losses]

    def vmapped(self) -> dict[str, Contender]:
        return {
            "vmap, fused Adam": self.by_hand(_fused_adam, is_flat=False),
            "vmap, fused Adam, flat": self.by_hand(_fused_adam, is_flat=True),
            "vmap, own Adam": self.by_hand(_own_adam, is_flat=False),
            "vmap, own Adam, flat": self.by_hand(_own_adam, is_flat=True),
        }

    def by_hand(self, make_update: Callable[..., Update], is_flat: bool) -> Contender:
        leaves = [w.detach().clone() for w in self.sets.values()]
        if is_flat:
            leaves = [torch.cat([w.flatten(1) for w in leaves], 1)]
        rates = [self.rates.view(-1, *[1] * (w.ndim - 1)) for w in leaves]
        update = make_update([w.requires_grad_().detach() for w in leaves], rates)

        def loss(own: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
            named = self.unflatten(*own) if is_flat else dict(zip(self.weights, own, strict=True))
            return self.loss(named, x, y)

        def train() -> list[Tensor]:
            for batch in self.batches:
                losses = vmap(loss, (0, None, None))(leaves, *batch)
                update(torch.autograd.grad(losses.sum(), leaves))
            return [losses]

        return train


def _fused_adam(weights: list[Tensor], rates: list[Tensor]) -> Update:
    """Fused Adam takes one rate. So it finds the changes for a rate of 1, which are then scaled."""
    changes = [torch.zeros_like(w) for w in weights]
    optimizer = torch.optim.Adam(changes, lr=1.0, fused=True)

    def update(gradients: Sequence[Tensor]) -> None:
        for change, gradient in zip(changes, gradients, strict=True):
            change.zero_().grad = gradient.contiguous()
        optimizer.step()
        for w, change, rate in zip(weights, changes, rates, strict=True):
            w.addcmul_(change, rate)

    return update


def _own_adam(weights: list[Tensor], rates: list[Tensor]) -> Update:
    moments, count = [(torch.zeros_like(w), torch.zeros_like(w)) for w in weights], 0

    def update(gradients: Sequence[Tensor]) -> None:
        nonlocal count
        count += 1
        scale = (1 - 0.999**count) ** 0.5
        for w, g, (mean, square), rate in zip(weights, gradients, moments, rates, strict=True):
            mean.lerp_(g, 0.1)
            square.mul_(0.999).addcmul_(g, g, value=0.001)
            root = square.sqrt().add_(1e-8 * scale)
            w.addcdiv_(mean * rate, root, value=-scale / (1 - 0.9**count))

    return update
