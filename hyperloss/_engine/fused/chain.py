"""Recognising a chain of dense layers from the operations that one set runs.

Nothing is assumed about classes, so a `Sequential` and a hand-written forward look alike.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _internals
from hyperloss._engine.trace import Call, Trace

# In the order of the enums in dense.cpp.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "sin")
CRITERIA = ("mse_loss", "cross_entropy_loss", "binary_cross_entropy_with_logits")

_NN = _internals.NN
_ACTIVATIONS: dict[Any, str] = {
    getattr(owner, name + end): name
    for name in ACTIVATIONS[1:]
    for owner in (torch, Tensor, _NN)
    for end in ("", "_")
    if hasattr(owner, name + end)
}
_CRITERIA: dict[Any, str] = {
    getattr(_NN, name, None) or getattr(torch, name): name for name in CRITERIA
}
_SCALINGS = (torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__)
# These keep the elements in order, so only their shape changes.
_RESHAPES = {
    getattr(owner, name)
    for name in ("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous")
    for owner in (torch, Tensor)
    if hasattr(owner, name)
}
_MEAN, _SUM = 1, 2


class NotAChain(Exception):
    """The message says why."""


@dataclass
class Layer:
    """`activation(scale * (W x + b))`, with the labels of its tensors."""

    weight: str
    bias: str | None
    inputs: int
    outputs: int
    activation: str = "identity"
    scale: float = 1.0
    slope: float = 0.0


@dataclass
class Chain:
    x: str = ""
    y: str = ""
    samples: int = 0
    layers: list[Layer] = field(default_factory=list)
    criterion: str = ""
    mean: bool = True
    ignored: int = -100  # The class that cross-entropy leaves out.


def recognise(trace: Trace) -> Chain:
    return _Reader(trace).chain


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.chain = Chain()
        self.labels = {id(tensor): label for label, tensor in trace.inputs}
        self.reshaped: dict[int, str] = {}
        self.current: Any = None  # The value that flows down the chain.
        if not trace.complete:
            raise NotAChain("it runs many operations, or some with their own gradients")
        for call in trace.calls:
            self._read(call)
        if not self.chain.criterion or trace.result is not self.current:
            raise NotAChain("its loss is not one call of MSE, cross-entropy or BCE with logits")

    def _read(self, call: Call) -> None:
        op, args, kwargs, result = call
        first = args[0] if args else None
        flowing = first is self.current and first is not None
        if op is torch.broadcast_tensors and all(a is b for a, b in zip(args, result, strict=True)):
            return
        if op is torch.dropout and result is first:
            return
        if op in _RESHAPES and result.dtype == getattr(first, "dtype", None):
            if not flowing:
                self.reshaped[id(result)] = self._data(first)
                return
        elif self.chain.criterion:
            raise NotAChain("it goes on after the criterion")
        elif op is F.linear and (flowing or (args and self.current is None)):
            self._linear(*args, **kwargs)
        elif op in _SCALINGS and flowing and not kwargs and type(args[1]) in (int, float):
            self._bare_layer().scale *= args[1]
        elif op in _ACTIVATIONS and flowing and kwargs in ({}, {"approximate": "none"}):
            layer = self._bare_layer()
            layer.activation, layer.slope = _ACTIVATIONS[op], (*args, 0.01)[1]
        elif op in _CRITERIA and flowing and not kwargs:
            self._criterion(_CRITERIA[op], *args)
        else:
            raise NotAChain(f"it has no place for the call of {getattr(op, '__name__', op)}")
        self.current = result

    def _data(self, tensor: Any) -> str:
        label = self.labels.get(id(tensor)) or self.reshaped.get(id(tensor))
        if label is None:
            raise NotAChain("its data is not passed as an argument")
        return label

    def _bare_layer(self) -> Layer:
        if self.chain.layers[-1].activation != "identity":
            raise NotAChain("a layer goes on after its activation")
        return self.chain.layers[-1]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        layers = self.chain.layers
        if any(t is not None and id(t) not in self.labels for t in (weight, bias)):
            raise NotAChain("a layer's weights are computed")
        if (
            weight.ndim != 2
            or not weight.numel()
            or (bias is not None and bias.shape != weight.shape[:1])
        ):
            raise NotAChain("a layer has an unusual shape")
        outputs, inputs = weight.shape
        if not layers:
            self.chain.x, self.chain.samples = self._data(input), input.numel() // inputs
        elif inputs != layers[-1].outputs:
            raise NotAChain("it mixes samples between layers")
        label = None if bias is None else self.labels[id(bias)]
        layers.append(Layer(self.labels[id(weight)], label, inputs, outputs))

    def _criterion(self, name: str, output: Tensor, y: Tensor, *options: Any) -> None:
        chain = self.chain
        plain = y.shape == output.shape and y.dtype == output.dtype
        match name, options:
            case "mse_loss", (reduction,):
                pass
            case "binary_cross_entropy_with_logits", (None, None, reduction):
                pass
            case "cross_entropy_loss", (None, reduction, ignored, 0):
                chain.ignored = ignored
                shape = (chain.samples, chain.layers[-1].outputs)
                plain = output.shape == shape and y.shape == shape[:1] and y.dtype == torch.int64
            case _:
                plain, reduction = False, None
        if not plain or reduction not in (_MEAN, _SUM):
            raise NotAChain("its criterion has weights, smoothing, soft labels or no reduction")
        chain.criterion, chain.y, chain.mean = name, self._data(y), reduction == _MEAN
