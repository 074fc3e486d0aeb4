"""The whole jobs in JAX, each as one jitted function. A set is a list of arrays."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import in_jax, measure, steps


def contenders(name: str, step: steps.Step) -> dict[str, measure.Contender]:
    """The job with its sets batched by `vmap`, and with them taken in turn by `lax.map`."""

    def forward(weights, x):
        by_parameter = dict(zip(step.module.parameters(), weights, strict=True))
        return in_jax.apply(
            step.module, by_parameter, x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
        )

    build, loss_fn = _JOBS[name]
    one_set, per_set, shared = build(step, partial(loss_fn, forward))
    arrays = jax.tree.map(lambda t: jnp.asarray(t.detach().cpu().numpy()), (per_set, shared))

    def whole(over_sets, per_set, shared):
        results = over_sets(lambda own: one_set(*own, *shared), per_set)
        first, *others = jax.tree.leaves(results)
        if isinstance(step, steps.MetaLearning):  # The tasks share their starting weights.
            others = [gradient.sum(0) for gradient in others]
        return [first, *others]

    def run(jitted):
        return jax.block_until_ready(jitted(*arrays))

    ways = {"JAX vmap": lambda function, per_set: jax.vmap(function)(per_set)}
    ways["JAX map"] = jax.lax.map
    return {way: partial(run, jax.jit(partial(whole, over))) for way, over in ways.items()}


# Each of these gives a function of one set, its per-set arguments, and then its shared arguments.


def _inference(step, forward):
    return forward, ([*step.sets.values()], *step.tensors), ()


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


def _ranking(step, loss):
    def one_set(masks, weights, batches):
        by_name = dict(zip(step.masks, masks, strict=True))
        gates = [by_name.get(name, 1.0) for name in step.weights]

        def sgd(weights, batch):
            parts = weights, jax.grad(loss)(weights, *batch), gates
            return [w - step.lr * g * gate for w, g, gate in zip(*parts, strict=True)], None

        stacked = [jnp.stack(column) for column in zip(*batches[:-1], strict=True)]
        weights = [w * gate for w, gate in zip(weights, gates, strict=True)]
        return loss(jax.lax.scan(sgd, weights, stacked)[0], *batches[-1])

    return one_set, ([*step.masks.values()],), ([*step.weights.values()], step.batches)


def _ensemble_training(step, loss):
    def adam(state, batch):
        weights, first, second, count = state
        gradients = jax.grad(loss)(weights, *batch)
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        size, scale = step.lr / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v) * scale + 1e-8), weights, first, second
        )
        return (weights, first, second, count + 1), None

    def one_set(weights, batches):
        zeros = jax.tree.map(jnp.zeros_like, weights)
        stacked = [jnp.stack(column) for column in zip(*batches, strict=True)]
        return jax.lax.scan(adam, (weights, zeros, zeros, 1.0), stacked)[0][0]

    return one_set, ([*step.sets.values()],), (step.batches,)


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


def _poisson(forward, weights, points, source):
    def along(axis):
        def derivative(function):
            return lambda x: jax.jvp(function, (x,), (jnp.broadcast_to(axis, x.shape),))[1]

        return derivative(derivative(partial(forward, weights)))(points)

    return jnp.mean((sum(map(along, jnp.eye(points.shape[1]))) - source) ** 2)


_JOBS = {
    "small-call": (_loss_and_gradient, _binary_cross_entropy),
    "policy": (_inference, _outputs),
    "likelihood": (_loss_and_gradient, _gaussian_likelihood),
    "residual": (_loss_and_gradient, _squared_error),
    "physics": (_loss_and_gradient, _poisson),
    "maml": (_meta_learning, _squared_error),
    "meta-field": (_meta_learning, _squared_error),
    "few-shot": (_meta_learning, _cross_entropy),
    "masks": (_mask_scoring, _cross_entropy),
    "ranking": (_ranking, _cross_entropy),
    "ensemble": (_ensemble_training, _cross_entropy),
}
