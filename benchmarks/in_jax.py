"""The same losses and gradients in JAX, as its users would write them: images are channels-last."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

from benchmarks import measure, models


def contenders(
    module: nn.Module, sets: Tensor, x: Tensor, y: Tensor
) -> dict[str, measure.Contender]:
    x, y = (t.permute(0, 2, 3, 1) if t.ndim == 4 else t for t in (x, y))
    arrays = [jnp.asarray(tensor.detach().cpu().numpy()) for tensor in (sets, x, y)]

    def loss(flat, x, y):
        weights, start = {}, 0
        for parameter in module.parameters():
            end = start + parameter.numel()
            weights[parameter], start = flat[start:end].reshape(parameter.shape), end
        # The gradient is that of the mean over sets.
        return jnp.mean((apply(module, weights, x) - y) ** 2) / len(sets)

    one = jax.value_and_grad(loss)
    ways = {
        "JAX vmap": jax.vmap(one, (0, None, None)),
        "JAX map": lambda sets, x, y: jax.lax.map(lambda flat: one(flat, x, y), sets),
    }

    def run(jitted):
        losses, gradients = map(torch.from_dlpack, jax.block_until_ready(jitted(*arrays)))
        return losses.to(sets.device) * len(sets), gradients.to(sets.device)

    return {name: partial(run, jax.jit(way)) for name, way in ways.items()}


def apply(m, weights, x):
    """What the torch module `m` computes, given an array for each of its parameters."""
    match m:
        case nn.Sequential():
            for layer in m:
                x = apply(layer, weights, x)
            return x
        case nn.Linear():
            return x @ weights[m.weight].T + weights[m.bias]
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.Tanh():
            return jnp.tanh(x)
        case nn.Sigmoid():
            return jax.nn.sigmoid(x)
        case nn.GELU():
            return jax.nn.gelu(x, approximate=m.approximate == "tanh")
        case models.Residual():
            return x + apply(m.branch, weights, x)
        case nn.Flatten():
            return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)
        case nn.Conv2d():
            padding, axes = [(p, p) for p in m.padding], ("NHWC", "OIHW", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, weights[m.weight], m.stride, padding, None, None, axes, m.groups
            )
            return x if m.bias is None else x + weights[m.bias]
        case models.BasicBlock():
            return jax.nn.relu(apply(m.branch, weights, x) + apply(m.shortcut, weights, x))
        case models.Level():
            x = apply(m.down, weights, x)
            return apply(m.up, weights, jnp.concatenate([x, apply(m.inner, weights, x)], -1))
        case nn.Upsample(mode="nearest"):
            return x.repeat(int(m.scale_factor), 1).repeat(int(m.scale_factor), 2)
        case nn.BatchNorm2d():
            x = jax.nn.standardize(x, (0, 1, 2), epsilon=m.eps)
            return x * weights[m.weight] + weights[m.bias]
        case nn.MaxPool2d():
            window = (1, m.kernel_size, m.kernel_size, 1)
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        case nn.AdaptiveAvgPool2d(output_size=1):
            return x.mean((1, 2), keepdims=True)
        case nn.GroupNorm():
            groups = x.reshape(*x.shape[:3], m.num_groups, -1)
            x = jax.nn.standardize(groups, (1, 2, 4), epsilon=m.eps).reshape(x.shape)
            return x * weights[m.weight] + weights[m.bias]
        case nn.LayerNorm():
            return jax.nn.standardize(x, epsilon=m.eps) * weights[m.weight] + weights[m.bias]
        case nn.MultiheadAttention():
            projected = x @ weights[m.in_proj_weight].T + weights[m.in_proj_bias]
            q, k, v = jnp.moveaxis(projected.reshape(*x.shape[:2], 3, m.num_heads, -1), 2, 0)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(m.head_dim)
            mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
            return apply(m.out_proj, weights, mixed.reshape(x.shape))
        case nn.TransformerEncoderLayer():
            x = apply(m.norm1, weights, x + apply(m.self_attn, weights, x))
            hidden = jax.nn.relu(apply(m.linear1, weights, x))
            return apply(m.norm2, weights, x + apply(m.linear2, weights, hidden))
        case models.Recurrent():
            return apply(m.head, weights, _lstm(*map(weights.get, m.lstm.parameters()), x))
    raise NotImplementedError(f"There is no JAX form of {type(m).__name__}.")


def _lstm(from_input, from_hidden, bias, other_bias, x):
    def step(state, projected):
        h, c = state
        i, f, g, o = jnp.split(projected + h @ from_hidden.T, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zero = jnp.zeros((len(x), from_hidden.shape[1]))
    projected = x.swapaxes(0, 1) @ from_input.T + bias + other_bias
    return jax.lax.scan(step, (zero, zero), projected)[1].swapaxes(0, 1)
