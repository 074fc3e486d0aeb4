"""The rules for matrix products and convolutions, which make units and read them."""

import math
from typing import Any

import torch
from torch import Tensor

from hyperloss._core.layers import output_axis
from hyperloss._editing.resize.units.following import Follower, Product
from hyperloss._editing.resize.units.labels import (
    Slot,
    along,
    by_index,
    unit_axis,
    varying,
)
from hyperloss._engine import Value


def matrix_product(
    follower: Follower, left: Value, right: Value, *_: Any, bias: Any = None
) -> None:
    result, inner = follower.results[0], left.shape[-1]
    ndim, name = len(result.shape), None
    if right in follower.weights or left in follower.weights:
        weight, other, summed = (
            (right, left, -2) if right in follower.weights else (left, right, -1)
        )
        name, axes = follower.weights[weight]
        made = -3 - summed
        writer, reader = _roles(follower, name, axes, made % ndim, summed % ndim)
        follower.writers.setdefault(Slot(name, writer), []).append(result)
        follower.readers.setdefault(Slot(name, reader), []).append(result)
        tables = [by_index(axes[reader], summed, inner)]
        if (inputs := follower.of(other, made)) is not None:
            tables.append(by_index(inputs, made, inner))
        outputs = follower.join([axes[writer]], made, result.shape[made])
        widths, labels = [follower.ties.join(tables), outputs], along(outputs, made, ndim)
    else:
        widths, labels = _activations_product(follower, left, right)
    flops = 2 * inner * math.prod(result.shape)
    follower.products.append(Product(flops, widths, name, follower.scope))
    added = None if bias is None else follower.of(bias, unit_axis([labels]))
    added = None if added is None else follower.fitted(added, result.shape)
    found = [one for one in (labels, added) if one is not None and one.any()]
    follower.give(result, follower.broadcast(found, result.shape))


def _roles(
    follower: Follower, name: str, axes: list[Tensor], made: int, summed: int
) -> tuple[int, int]:
    """Which axis of a weight makes the outputs of a product, and which one is summed over."""
    runs = {axis: i for i in reversed(range(len(axes))) for axis in varying(axes[i])}
    usual = output_axis(follower.inventory.owners[name])
    writer = runs.get(made, int(not runs[summed]) if summed in runs else usual)
    return writer, runs.get(summed, int(not writer))


def _activations_product(
    follower: Follower, left: Value, right: Value
) -> tuple[list[Tensor], Tensor]:
    shape, zero = follower.results[0].shape, torch.zeros((), dtype=torch.int32)
    a, b = (follower.labels.get(v, zero.view([1] * len(shape))) for v in (left, right))
    if len(shape) == 3 and max(len(a), len(b)) > 1:  # Each product of the batch is one head's.
        heads = follower.join([a, b], 0, shape[0])
        return [heads], along(heads, 0, 3)
    widths = []
    if a.shape[-1] > 1 or b.shape[-2] > 1:
        inner = left.shape[-1]
        tables = [by_index(a, -1, inner)] * (a.shape[-1] > 1)
        tables += [by_index(b, -2, inner)] * (b.shape[-2] > 1)
        widths.append(follower.ties.join(tables))
        follower.fix(widths[0], "they are summed without weights by")
    kept = [one for one, axis in ((a, -2), (b, -1)) if varying(one) == [axis % len(shape)]]
    if len(kept) == 1:
        return [*widths, kept[0].flatten()], kept[0]
    for labels in kept:
        follower.fix(labels, "they are paired with other units by")
    return widths, zero.view([1] * len(shape))


def biased_product(follower: Follower, bias: Value, left: Value, right: Value) -> None:
    matrix_product(follower, left, right, bias=bias)


def convolution(follower: Follower, input: Value, weight: Value, bias: Any, *options: Any) -> None:
    result, transposed, groups = follower.results[0], options[3], options[5]
    inputs = follower.join([follower.of(input, 1)], 1, input.shape[1])[:, None]
    outputs = follower.join([follower.labels.get(bias)], 0, result.shape[1])[:, None]
    name, axes = follower.weights.get(weight, (None, []))
    slots = [by_index(axes[a], a, weight.shape[a]) for a in (0, 1)] if axes else []
    if groups > 1:  # A group's inputs and outputs go together. A depthwise layer has many.
        tables = [table.reshape(groups, -1) for table in (inputs, outputs, *slots[:1])]
        widths = [follower.ties.join(tables)]
        labels = widths[0].repeat_interleave(result.shape[1] // groups)
    elif name is None or any(table.shape[1] > 1 for table in slots):
        follower.fix(inputs, "they are read through computed weights by")
        follower.fix(outputs, "they are made from computed weights by")
        widths, labels = [], outputs[:, 0]
    else:
        follower.writers.setdefault(Slot(name, int(transposed)), []).append(result)
        follower.readers.setdefault(Slot(name, int(not transposed)), []).append(result)
        labels = follower.ties.join([outputs, slots[transposed]])
        widths = [follower.ties.join([inputs, slots[not transposed]]), labels]
    flops = 2 * math.prod((input if transposed else result).shape) * math.prod(weight.shape[1:])
    follower.products.append(Product(flops, widths, name, follower.scope))
    follower.give(result, along(labels, 1, len(result.shape)))
