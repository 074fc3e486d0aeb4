"""How labels pass through each operator that does not simply treat each unit on its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._editing.resize.units import products
from hyperloss._editing.resize.units.following import Follower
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
        result = (torch.reshape if follower.name in _RESHAPES else follower.node.op)(
            *args, **kwargs
        )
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
        follower.give(
            follower.results[0], along(axes[-1].flatten(), -1, len(follower.results[0].shape))
        )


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
    """With labels for the entries that have none, so that the units they meet stay."""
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
    "mm": products.matrix_product,
    "bmm": products.matrix_product,
    "addmm": products.biased_product,
    "baddbmm": products.biased_product,
    "convolution": products.convolution,
    "embedding": _embedding,
    "cat": _cat,
    "stack": _cat,
    "glu": _glu,
    "constant_pad_nd": _pad,
    "as_strided_scatter": _write,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
}
