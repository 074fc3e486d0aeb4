"""The whole jobs in JAX, each as one jitted function. A set is a list of arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import jobs, measure, models, steps


def contenders(step: steps.Step) -> dict[str, measure.Contender]:
    """The job with its sets batched by `vmap`, and with them taken in turn by `lax.map`."""

    def forward(weights, x):
        by_parameter = dict(zip(step.module.parameters(), weights, strict=True))
        return _apply(step.module, by_parameter, x.transpose(0, 2, 3, 1) if x.ndim == 4 else x)

    build = next(build for kind, build in _BUILDERS.items() if isinstance(step, kind))
    one_set, per_set, shared = build(step, partial(_LOSSES[step.loss_fn], forward))
    arrays = jax.tree.map(lambda t: jnp.asarray(t.detach().cpu().numpy()), (per_set, shared))

    def whole(over_sets, per_set, shared):
        results = over_sets(lambda own: one_set(*own, *shared), per_set)
        if step.has_state:
            return results
        first, *others = jax.tree.leaves(results)
        if isinstance(step, steps.MetaLearning):  # The tasks share their starting weights.
            others = [gradient.sum(0) for gradient in others]
        return [first, *others]

    def contender(over_sets):
        jitted, (per_set, shared) = jax.jit(partial(whole, over_sets)), arrays

        def run():
            nonlocal per_set
            results = jax.block_until_ready(jitted(per_set, shared))
            if step.has_state:
                results, per_set = results
            return results

        return run

    ways = {"JAX vmap": lambda function, per_set: jax.vmap(function)(per_set)}
    ways["JAX map"] = jax.lax.map
    return {way: contender(over) for way, over in ways.items()}


_ACTIVATIONS = {F.relu: jax.nn.relu, torch.tanh: jnp.tanh}


def _apply(m, weights, x):
    """What the torch module `m` computes, given an array for each of its parameters.

    Images are channels-last, as JAX's users have them.
    """
    match m:
        case models.MLP():
            for layer in m.hidden:
                x = _ACTIVATIONS[m.activation](_apply(layer, weights, x))
            return _apply(m.output, weights, x)
        case models.LogisticRegression():
            return jax.nn.sigmoid(_apply(m.linear, weights, x))
        case models.ResidualMLP():
            x = _apply(m.input, weights, x)
            for branch in m.branches:
                x = x + _apply(branch, weights, x)
            return _apply(m.output, weights, x)
        case models.Conv4():
            for block in m.blocks:
                x, window = jax.nn.relu(_apply(block, weights, x)), (1, 2, 2, 1)
                x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
            return _apply(m.output, weights, jnp.moveaxis(x, -1, 1).reshape(len(x), -1))
        case nn.Sequential():
            for layer in m:
                x = _apply(layer, weights, x)
            return x
        case nn.Linear():
            return x @ weights[m.weight].T + weights[m.bias]
        case nn.GELU():
            return jax.nn.gelu(x, approximate=m.approximate == "tanh")
        case nn.Conv2d(bias=None):
            padding, axes = [(p, p) for p in m.padding], ("NHWC", "OIHW", "NHWC")
            return jax.lax.conv_general_dilated(
                x, weights[m.weight], m.stride, padding, dimension_numbers=axes
            )
        case nn.BatchNorm2d() | nn.LayerNorm():
            axes = -1 if isinstance(m, nn.LayerNorm) else (0, 1, 2)
            return jax.nn.standardize(x, axes, epsilon=m.eps) * weights[m.weight] + weights[m.bias]
    raise NotImplementedError(f"There is no JAX form of {type(m).__name__}.")


# Each of these gives a function of one set, its per-set arguments, and then its shared arguments.


def _inference(step, forward):
    if step.in_dims == (0,):
        return forward, ([*step.sets.values()], *step.tensors), ()
    return forward, ([*step.sets.values()],), step.tensors


def _loss_and_gradient(step, loss):
    def one_set(weights, own, shared):
        batch = [tensor for _, tensor in sorted((own | shared).items())]
        return jax.value_and_grad(loss)(weights, *batch)

    own = {i: tensor for i, tensor in enumerate(step.tensors) if step.in_dims[i] == 0}
    shared = {i: tensor for i, tensor in enumerate(step.tensors) if i not in own}
    return one_set, ([*step.sets.values()], own), (shared,)


def _meta_learning(step, loss):
    def task_loss(support, query, weights):
        for _ in range(step.steps):
            gradients = jax.grad(loss)(weights, *support)
            weights = [w - step.lr * g for w, g in zip(weights, gradients, strict=True)]
        return loss(weights, *query)

    return jax.value_and_grad(task_loss, 2), (step.support, step.query), ([*step.start.values()],)


def _mask_scoring(step, loss):
    def mask_loss(masks, weights, batches):
        by_name = dict(zip(step.masks, masks, strict=True))
        gates = [by_name.get(name, 1.0) for name in step.weights]
        weights = [w * gate for w, gate in zip(weights, gates, strict=True)]
        for batch in batches[:-1]:
            parts = weights, jax.grad(loss)(weights, *batch), jax.lax.stop_gradient(gates)
            weights = [w - step.lr * g * gate for w, g, gate in zip(*parts, strict=True)]
        return loss(weights, *batches[-1])

    def one_set(masks, *shared):
        return jax.value_and_grad(mask_loss)([mask.astype(jnp.float32) for mask in masks], *shared)

    return one_set, ([*step.masks.values()],), ([*step.weights.values()], step.batches)


def _adam_steps(loss, lr, state, batches):
    """The state after a step on each batch, and the loss before each step."""

    def adam(state, batch):
        weights, first, second, count = state
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        size, scale = lr / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v) * scale + 1e-8), weights, first, second
        )
        return (weights, first, second, count + 1), value

    return jax.lax.scan(adam, state, [jnp.stack(column) for column in zip(*batches, strict=True)])


def _ensemble_training(step, loss):
    def one_set(weights, batches):
        zeros = jax.tree.map(jnp.zeros_like, weights)
        return _adam_steps(loss, step.lr, (weights, zeros, zeros, 1.0), batches)[0][0]

    return one_set, ([*step.sets.values()],), (step.batches,)


def _sweep(step, loss):
    def one_set(lr, state, batches):
        """The results, and the per-set arguments of the next call."""
        state, losses = _adam_steps(loss, lr, state, batches)
        return [losses[-1]], (lr, state)

    weights = [*step.sets.values()]
    zeros = [torch.zeros_like(w) for w in weights]
    return one_set, (step.rates, (weights, zeros, zeros, torch.ones(step.count))), (step.batches,)


def _outputs(forward, weights, x):
    return forward(weights, x)


def _squared_error(forward, weights, x, y):
    return jnp.mean((forward(weights, x) - y) ** 2)


def _binary_cross_entropy(forward, weights, x, y):
    p = forward(weights, x)
    return -jnp.mean(y * jnp.log(p) + (1 - y) * jnp.log1p(-p))


def _cross_entropy(forward, weights, x, y):
    log_p = jax.nn.log_softmax(forward(weights, x))
    return -jnp.mean(jnp.sum(log_p * jax.nn.one_hot(y, log_p.shape[-1]), -1))


def _gaussian_likelihood(forward, weights, x, y):
    mean, log_std = forward(weights, x).T
    return jnp.mean(0.5 * ((y - mean) / jnp.exp(log_std)) ** 2 + log_std)


def _negative_log_posterior(forward, weights, x, y):
    residuals = (forward(weights, x)[:, 0] - y) / 0.1
    return 0.5 * (jnp.sum(residuals**2) + sum(jnp.sum(w**2) for w in weights))


def _poisson(forward, weights, points, source):
    def along(axis):
        def derivative(function):
            return lambda x: jax.jvp(function, (x,), (jnp.broadcast_to(axis, x.shape),))[1]

        return derivative(derivative(partial(forward, weights)))(points)

    return jnp.mean((sum(map(along, jnp.eye(points.shape[1]))) - source) ** 2)


_BUILDERS = {
    steps.Inference: _inference,
    steps.LossAndGradient: _loss_and_gradient,
    steps.MetaLearning: _meta_learning,
    steps.MaskScoring: _mask_scoring,
    steps.EnsembleTraining: _ensemble_training,
    steps.Sweep: _sweep,
}
_LOSSES = {
    None: _outputs,
    jobs.squared_error: _squared_error,
    jobs.binary_cross_entropy: _binary_cross_entropy,
    jobs.cross_entropy: _cross_entropy,
    jobs.gaussian_likelihood: _gaussian_likelihood,
    jobs.negative_log_posterior: _negative_log_posterior,
    jobs.poisson: _poisson,
}
