"""How labels pass through each operator that does not simply treat each unit on its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.layers import GROUPED_PRODUCTS, output_axis
from hyperloss._editing.resize.units.following import Follower, Product, Shared
from hyperloss._editing.resize.units.labels import (
    Slot,
    along,
    by_index,
    compact,
    unit_axis,
    varying,
)
from hyperloss._engine import Node, Value, values_in

_RESHAPES = ("view", "_unsafe_view")
# Beside the views, these only move entries.
_MOVES = ("flip", "roll", "repeat", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_SPLITS = ("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")


def follow(follower: Follower, node: Node, scope: str) -> None:
    follower.start(node, scope)
    name, operands = follower.name, list(node.operands())
    if not follower.results or name.startswith("new_"):
        return
    if name in _RULES:
        _RULES[name](follower, *node.args)
    elif not any(value in follower.labels or value in follower.weights for value in operands):
        return
    elif "batch_norm" in name:
        _per_channel(follower, *node.args)
    elif _only_moves(node, name):
        _move(follower, node.args[0])
    else:
        dims = _torch.named_arguments(node.op, node.args, node.kwargs).get("dim")
        follower.unitwise([dims] if isinstance(dims, int) else dims or [])


def _only_moves(node: Node, name: str) -> bool:
    is_view = node.op.is_view and name != "as_strided"  # Labels have strides of their own.
    dtypes = {value.dtype for value in (*node.operands(), *values_in(node.result))}
    return (is_view or name in (*_RESHAPES, *_MOVES, *_SPLITS)) and len(dtypes) == 1


def _move(follower: Follower, value: Value) -> None:
    """Run the operator on the labels."""

    def moved(labels: Tensor) -> list[Tensor]:
        args, kwargs = follower.node.arguments({value: labels.expand(value.shape)})
        op = torch.reshape if follower.name in _RESHAPES else follower.node.op
        result = op(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(result)

    if value in follower.weights:
        name, axes = follower.weights[value]
        for result, *pieces in zip(follower.results, *map(moved, axes), strict=True):
            if found := [labels for labels in map(compact, pieces) if labels is not None]:
                follower.weights[result] = name, found
        return
    for result, piece in zip(follower.results, moved(follower.labels[value]), strict=True):
        follower.give(result, piece)
    if follower.name in _SPLITS and len({result.shape for result in follower.results}) == 1:
        dim = [*follower.node.args, 0][2] % len(value.shape)
        if varying(follower.labels[value]) == [dim]:
            follower.chunks.append(follower.labels[value].view(len(follower.results), -1))


def _matrix_product(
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
        writer, reader = _roles(follower, name, axes, made % axes[0].ndim, summed % axes[0].ndim)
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
    follower.products.append(Product(flops, widths, name, follower.scope, result))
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
        heads = _query_heads(follower, a, b) if follower.query_heads else None
        heads = follower.join([a, b], 0, shape[0]) if heads is None else heads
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


def _query_heads(follower: Follower, a: Tensor, b: Tensor) -> Tensor | None:
    """The head of each product, if every head on the right serves several on the left."""
    queries, keys = (follower.join([labels], 0, max(len(a), len(b))) for labels in (a, b))
    pairs = torch.stack([keys, queries], 1).unique(dim=0)
    shared, counts = pairs[:, 0].unique(return_counts=True)
    is_even = counts.min() == counts.max() > 1 and len(pairs) == len(queries.unique())
    if not (is_even and pairs.all()):
        return None
    follower.shared.append(Shared(shared, pairs[:, 1].view(len(shared), -1), follower.scope))
    return queries


def _biased_product(follower: Follower, bias: Value, left: Value, right: Value) -> None:
    _matrix_product(follower, left, right, bias=bias)


def _convolution(follower: Follower, input: Value, weight: Value, bias: Any, *options: Any) -> None:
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
    follower.products.append(Product(flops, widths, name, follower.scope, result))
    follower.give(result, along(labels, 1, len(result.shape)))


def _per_channel(follower: Follower, input: Value, *others: Any) -> None:
    size, vectors = input.shape[1], [v for v in others if isinstance(v, Value)]
    tables = [by_index(follower.labels[v], 0, size) for v in vectors if v in follower.labels]
    joined = follower.ties.join([follower.join([follower.of(input, 1)], 1, size)[:, None], *tables])
    follower.give(follower.results[0], along(joined, 1, len(input.shape)))


def _group_norm(follower: Follower, input: Value, weight: Any, bias: Any, *sizes: Any) -> None:
    _per_channel(follower, input, weight, bias)
    if (labels := follower.labels.get(follower.results[0])) is not None:
        follower.normalized.append(by_index(labels, 1, input.shape[1]).reshape(sizes[3], -1))


def _layer_norm(follower: Follower, input: Value, shape: Sequence[int], *others: Any) -> None:
    follower.unitwise(range(-len(shape), 0))


def _embedding(follower: Follower, weight: Value, *others: Any) -> None:
    if weight in follower.weights:
        name, axes = follower.weights[weight]
        follower.writers.setdefault(Slot(name, len(axes) - 1), []).extend(follower.results)
        result = follower.results[0]
        follower.give(result, along(axes[-1].flatten(), -1, len(result.shape)))


def _glu(follower: Follower, input: Value, dim: int = -1) -> None:
    if (labels := follower.of(input)) is not None:
        halves = labels.chunk(2, dim)
        follower.give(follower.results[0], follower.broadcast(halves, follower.results[0].shape))


def _pad(follower: Follower, input: Value, padding: Sequence[int], *value: Any) -> None:
    if (labels := follower.of(input)) is None:
        return
    padded = [n if labels.shape[-1 - i // 2] > 1 else 0 for i, n in enumerate(padding)]
    follower.give(follower.results[0], _filled(follower, torch.constant_pad_nd(labels, padded)))


def _filled(follower: Follower, labels: Tensor) -> Tensor:
    """Give fixed labels to the entries that have none, so that units summed with them stay."""
    fresh = follower.ties.new(int((labels == 0).sum()))
    follower.fix(fresh, "they are added to channels that come from")
    return labels.masked_scatter(labels == 0, fresh)


def _cat(follower: Follower, pieces: Sequence[Value], dim: int = 0) -> None:
    shape = follower.results[0].shape
    dim %= len(shape)
    stacks = follower.name == "stack"
    pieces = [piece for piece in pieces if math.prod(piece.shape)]

    def of(piece: Value, axis: int | None) -> Tensor | None:
        own = axis if axis is None else axis - (stacks and axis > dim)
        labels = follower.of(piece, own)
        return labels.unsqueeze(dim) if stacks and labels is not None else labels

    activations = [of(piece, None) for piece in pieces if piece in follower.labels]
    axis = unit_axis([labels for labels in activations if labels is not None])
    found = [of(piece, axis) for piece in pieces]
    known = [labels for labels in found if labels is not None]
    if not known:
        return
    if unit_axis(known) not in (None, dim):  # The pieces have their units in common.
        axis = unit_axis(known)
        assert axis is not None
        joined = follower.join(known, axis, shape[axis])
        return follower.give(follower.results[0], along(joined, axis, len(shape)))
    common = [max(sizes) for sizes in zip(*(labels.shape for labels in known), strict=True)]
    parts = []
    for piece, labels in zip(pieces, found, strict=True):
        common[dim] = 1 if stacks else piece.shape[dim]
        parts.append((known[0].new_zeros(()) if labels is None else labels).expand(common))
    follower.give(follower.results[0], _filled(follower, torch.cat(parts, dim)))


def _write(follower: Follower, base: Value, view: Value, *place: Any) -> None:
    if view in follower.labels or base in follower.labels:
        zero = torch.zeros((), dtype=torch.int32)
        whole = follower.labels.get(base, zero).expand(base.shape).contiguous()
        part = follower.labels.get(view, zero).expand(view.shape)
        labels = compact(whole.as_strided_scatter(part, *place))
        written = follower.labels.get(view)
        if labels is not None and written is not None and len(varying(labels)) > 1:
            # Steps of a sequence, say, which are written one by one and have units in common.
            axis = varying(labels)[-1] if varying(written) == [written.ndim - 1] else 1
            labels = along(follower.join([labels], axis, base.shape[axis]), axis, labels.ndim)
        follower.give(follower.results[0], labels)


_RULES: dict[str, Callable[..., None]] = {
    "mm": _matrix_product,
    "bmm": _matrix_product,
    **dict.fromkeys(GROUPED_PRODUCTS, _matrix_product),
    "addmm": _biased_product,
    "baddbmm": _biased_product,
    "convolution": _convolution,
    "embedding": _embedding,
    "cat": _cat,
    "stack": _cat,
    "glu": _glu,
    "constant_pad_nd": _pad,
    "as_strided_scatter": _write,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
}
