"""A module that holds some parameters in two parts: one frozen, and one trainable.

`torch.nn.utils.parametrize` could join the parts too, but it renames the keys of the state dict,
forbids pickling, and would leave the layer computing the whole gradient. As with `parametrize`, the
module's class is swapped for a subclass, until nothing in the module is frozen.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.derived import Indices, computed, marked
from hyperloss._core.layers import CONVOLUTIONS
from hyperloss._editing.freeze.entry import Entry
from hyperloss._engine import matmul

TRAINABLE, FROZEN, SOURCES, ORDER = "_trainable", "_frozen", "_sources", "_order"


class Split(NamedTuple):
    """How one parameter is divided."""

    shape: torch.Size
    axis: int | None  # The axis whose slices are frozen whole. With None, both parts are flat.
    frozen: Literal["first", "last", "scattered"]

    def divide(self, whole: Tensor, sources: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The frozen and the trainable part. `sources` lists the `count` frozen indices first."""
        whole, axis = (whole.flatten(), 0) if self.axis is None else (whole, self.axis)
        return whole.index_select(axis, sources[:count]), whole.index_select(axis, sources[count:])

    def join(self, frozen: Tensor, trainable: Tensor, order: Tensor) -> Tensor:
        return self.merge(frozen, trainable, order, self.axis or 0).reshape(self.shape)

    def merge(self, frozen: Tensor, trainable: Tensor, order: Tensor, axis: int) -> Tensor:
        if not trainable.shape[axis]:
            return frozen
        joined = torch.cat(
            [trainable, frozen] if self.frozen == "last" else [frozen, trainable], axis
        )
        return _select(joined, axis, order) if self.frozen == "scattered" else joined


class Frozen(nn.Module):
    """A mixin for a module's class. A split parameter is reassembled each time it is read."""

    _splits: dict[str, Split]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_splits", ()):
            return super().__getattr__(name)
        return computed(self._join(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_splits", ()):
            raise AttributeError(f"{name!r} is partly frozen. Call `unfreeze` before replacing it.")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect_indices()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._protect_indices()
        return self

    def _protect_indices(self) -> None:
        for name in self._splits:
            for suffix in (SOURCES, ORDER):
                marked(getattr(self, name + suffix), Indices)

    def _indices(self, key: str) -> Tensor:
        """The buffer of indices as a plain tensor, which the engine can record."""
        return getattr(self, key)[:]

    def _parts_of(self, name: str) -> tuple[Tensor, Tensor]:
        return getattr(self, name + FROZEN), getattr(self, name + TRAINABLE)

    def _join(self, name: str) -> Tensor:
        return self._splits[name].join(*self._parts_of(name), self._indices(name + ORDER))

    def _divide(self, name: str, whole: Tensor) -> tuple[Tensor, Tensor]:
        split, sources = self._splits[name], self._indices(name + SOURCES).long()
        count = getattr(self, name + FROZEN).shape[split.axis or 0]
        return split.divide(whole, sources.to(whole.device), count)

    # Checkpoints have the keys and values of the plain module.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        local_state: dict[str, Any] = {}
        super()._save_to_state_dict(local_state, "", keep_vars)
        for key, value in local_state.items():
            if (name := key.removesuffix(TRAINABLE)) in self._splits:
                key, value = name, Entry.of(self, name)
            destination[prefix + key] = value

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        _, _, missing, _, errors = args
        for name, split in self._splits.items():
            whole = state_dict.pop(prefix + name, None)
            trainable = state_dict.get(prefix + name + TRAINABLE, getattr(self, name + TRAINABLE))
            if whole is None:
                missing.append(prefix + name)
            elif whole.shape != split.shape:
                errors.append(
                    f"size mismatch for {prefix}{name}: {whole.shape}, not {split.shape}."
                )
            else:
                frozen, trainable = self._divide(name, whole.detach())
                getattr(self, name + FROZEN).copy_(frozen)
            state_dict[prefix + name + TRAINABLE] = trainable
        super()._load_from_state_dict(state_dict, prefix, *args)


class FrozenLayer(Frozen):
    """A Linear or Conv that applies each part of its weight separately.

    Autograd then never computes a gradient for the frozen part.
    """

    def forward(self, input: Tensor) -> Tensor:
        split = self._splits.get("weight")
        usual = split is not None and split.axis in (0, 1) and getattr(self, "groups", 1) == 1
        if split is None or not usual or not self.weight_trainable.numel():
            return super().forward(input)
        frozen, trainable, bias = self.weight_frozen, self.weight_trainable, self.bias
        run = _linear if frozen.ndim == 2 else _torch.convolution_of(self)
        axis, count = 1 - frozen.ndim, frozen.shape[split.axis or 0]
        if split.axis == 0:
            biases = (None, None) if bias is None else self._parts(bias, -1, count)
            outputs = run(input, frozen, biases[0]), run(input, trainable, biases[1])
            return split.merge(*outputs, self._indices("weight" + ORDER), axis)
        if input.shape[axis] != split.shape[1]:
            return super().forward(input)  # Raises torch's own error.
        inputs = self._parts(input, axis, count)
        return run(inputs[0], frozen, bias) + run(inputs[1], trainable, None)

    def _parts(self, values: Tensor, axis: int, count: int) -> tuple[Tensor, ...]:
        """Split `values` into the entries for the `count` frozen rows or columns, and the rest."""
        position, rest = self._splits["weight"].frozen, values.shape[axis] - count
        if position == "last":
            return values.split([rest, count], axis)[::-1]
        if position == "scattered":
            values = _select(values, axis, self._indices("weight" + SOURCES))
        return values.split([count, rest], axis)


class FrozenTable(Frozen):
    """An Embedding or EmbeddingBag, whose options may change the weight or its gradient."""

    max_norm: float | None
    norm_type: float
    sparse: bool

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward(input, *args, **kwargs)
        if self.max_norm is not None and "weight" in self._splits:
            # torch has shortened the rows in a joined copy. Only their trainable part may stay so.
            with torch.no_grad():
                whole = self._join("weight").clone()
                F.embedding(input, whole, max_norm=self.max_norm, norm_type=self.norm_type)
                self.weight_trainable.copy_(self._divide("weight", whole)[1])
        return output

    def _join(self, name: str) -> Tensor:
        trainable = self._parts_of(name)[1]
        if not trainable.numel():  # `max_norm` must not reach the frozen part itself.
            return super()._join(name) if self.max_norm is None else super()._join(name).clone()
        # Only the module's own parameter takes a sparse gradient. A set's is part of a dense one.
        if self.sparse and not _torch.transformed() and trainable.is_leaf:
            return _SparseJoin.apply(trainable, self, name)
        return super()._join(name)


class _SparseJoin(torch.autograd.Function):
    """Joins the parts of a table. `cat` cannot take a sparse gradient back to them."""

    @staticmethod
    def forward(ctx: Any, trainable: Tensor, owner: Frozen, name: str) -> Tensor:
        ctx.owner, ctx.name = owner, name
        return Frozen._join(owner, name).clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = grad_outputs
        if gradient.is_sparse and ctx.owner._splits[ctx.name].axis is None:
            return ctx.owner._divide(ctx.name, gradient.to_dense())[1].to_sparse(), None, None
        return ctx.owner._divide(ctx.name, gradient)[1], None, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = matmul.shared_linear(input, weight, bias)
    return F.linear(input, weight, bias) if result is None else result


def _select(values: Tensor, axis: int, indices: Tensor) -> Tensor:
    if axis == -1 and values.ndim > 1:  # On the last axis, `index_select` is several times slower.
        return values.gather(-1, indices.long().expand_as(values))
    return values.index_select(axis, indices)


@cache
def frozen_class(cls: Any) -> Any:
    mixin: Any = FrozenTable if issubclass(cls, nn.Embedding | nn.EmbeddingBag) else Frozen
    if any(cls.forward is layer.forward for layer in (nn.Linear, *CONVOLUTIONS)):
        mixin = FrozenLayer
    return type(cls.__name__, (mixin, cls), {})


def _blank(cls: Any) -> Any:
    """An uninitialised instance, for pickle, which cannot import the generated subclass by name."""
    return object.__new__(frozen_class(cls))
