"""Recognising a chain of dense layers from the operations that one set runs.

Nothing is assumed about classes, so a `Sequential` and a hand-written forward look alike.
"""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.operations import writes_first_argument
from hyperloss._engine.answers import Opening, Step
from hyperloss._engine.sandbox.guard import tensors_in
from hyperloss._engine.trace import Call, Trace

# In the order of the enums in dense.cpp.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "sin")
CRITERIA = ("", "mse_loss", "cross_entropy_loss", "binary_cross_entropy_with_logits")

_NN = _torch.NN
_ACTIVATIONS: dict[Any, str] = {
    getattr(owner, name + end): name
    for name in ACTIVATIONS[1:]
    for owner in (torch, Tensor, _NN)
    for end in ("", "_")
    if hasattr(owner, name + end)
}
_CRITERIA: dict[Any, str] = {
    getattr(_NN, name, None) or getattr(torch, name): name for name in CRITERIA[1:]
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
# A longer trace would keep many activations alive, for a chain that is unlikely.
_MOST_CALLS = 128


class NotAChain(Exception):
    """The message says why."""


# The label of a tensor that each set has its own of, or a tensor that all sets share.
Source = str | Tensor


@dataclass
class Layer:
    """`activation(scale * (W x + b))`."""

    weight: Source
    bias: Source | None
    inputs: int
    outputs: int
    activation: str = "identity"
    scale: float = 1.0
    slope: float = 0.0


@dataclass
class Chain:
    x: Source = ""
    samples: int = 0
    layers: list[Layer] = field(default_factory=list)
    shape: torch.Size = field(default_factory=torch.Size)  # Of one set's outputs.
    # If the code goes on from those outputs in a way of its own, the calls that lead to them.
    opening: Opening = ()
    criterion: str = ""
    y: Source | None = None
    mean: bool = True
    ignored: int = -100  # The class that cross-entropy leaves out.

    def weights(self) -> list[Source]:
        return [s for layer in self.layers for s in (layer.weight, layer.bias) if s is not None]


def new_trace() -> Trace:
    return Trace(torch.device("cpu"), _MOST_CALLS)


def recognise(trace: Trace, per_set: Container[str], is_loss: bool) -> Chain:
    """The longest chain that the traced code opens with. `per_set` has the labels that vary."""
    reader = _Reader({id(t): (label, t) for label, t in trace.inputs if label in per_set})
    chain = reader.chain
    try:
        for call in trace.calls:
            reader.read(call)
        whole = trace.complete and trace.result is reader.current
        whole = whole and (is_loss or not chain.criterion or trace.result.ndim == 0)
        if whole and (chain.criterion or len(chain.layers) > 1):
            return chain
        reason = "its loss is not one call of MSE, cross-entropy or BCE with logits"
    except NotAChain as error:
        reason = str(error)
    if len(chain.layers) < 2:  # torch does as well with a single product.
        raise NotAChain(reason if is_loss else "it does not open with two dense layers")

    *earlier, output = reader.values
    later = [(c.args, list(c.kwargs.values())) for c in trace.calls[len(reader.steps) :]]
    hidden = {id(value) for value in earlier} - {id(output)}
    if any(id(tensor) in hidden for tensor in tensors_in([later, trace.result])):
        raise NotAChain("it uses a hidden layer's values twice")
    opening = [
        Step(op, None if value is None else "known" if value is output else value.shape)
        for op, value in reader.steps
    ]
    return replace(chain, opening=opening, criterion="", y=None)


class _Reader:
    def __init__(self, inputs: dict[int, tuple[str, Tensor]]) -> None:
        self.chain = Chain()
        self.labels = {key: label for key, (label, _) in inputs.items()}
        self.reshaped: dict[int, Source] = {}
        # The memory of all that differs between sets. Views that no call made are caught by it.
        self.varying = {_torch.memory_key(tensor) for _, tensor in inputs.values()}
        self.current: Any = None  # The value that flows down the chain.
        self.values: list[Tensor] = []  # All those up to the last layer's.
        self.steps: list[tuple[Any, Tensor | None]] = []  # And the calls, with any such value.
        self._passed: list[tuple[Any, None]] = []
        self._state = torch.is_grad_enabled(), None

    def read(self, call: Call) -> None:
        if (call.recording, call.autocast) != self._state:
            raise NotAChain("it runs some operations under autocast, or with their own gradients")
        if not self._follow(*call[:4]):
            self._passed.append((call.op, None))
            return
        self.current = call.result
        self.varying.add(_torch.memory_key(call.result))
        if not self.chain.criterion:
            self.steps += [*self._passed, (call.op, call.result)]
            self.values.append(call.result)
            self.chain.shape, self._passed = call.result.shape, []

    def _follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """Whether the call takes the chain further. Otherwise it does not matter to it."""
        first = args[0] if args else None
        flowing = first is self.current and first is not None
        if op is torch.broadcast_tensors and all(a is b for a, b in zip(args, result, strict=True)):
            return False
        if op is torch.dropout and result is first:
            return flowing
        if op in _RESHAPES and result.dtype == getattr(first, "dtype", None):
            if not flowing:
                self.reshaped[id(result)] = self._data(first)
            return flowing
        if not any(map(self._varies, tensors_in((*args, *kwargs.values())))):
            if self.chain.layers and (writes_first_argument(op) or "out" in kwargs):
                raise NotAChain("it writes to a tensor in place")
            return False
        if self.chain.criterion:
            raise NotAChain("it goes on after the criterion")
        if op is F.linear and (flowing or (args and self.current is None)):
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
        return True

    def _varies(self, tensor: Tensor) -> bool:
        return _torch.memory_key(tensor) in self.varying

    def _source(self, tensor: Tensor) -> Source:
        if id(tensor) in self.labels:
            return self.labels[id(tensor)]
        if self._varies(tensor):
            raise NotAChain("a layer's weights or data are computed from the set")
        return tensor

    def _data(self, tensor: Any) -> Source:
        return self.reshaped[id(tensor)] if id(tensor) in self.reshaped else self._source(tensor)

    def _bare_layer(self) -> Layer:
        if self.chain.layers[-1].activation != "identity":
            raise NotAChain("a layer goes on after its activation")
        return self.chain.layers[-1]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        layers = self.chain.layers
        sources = self._source(weight), None if bias is None else self._source(bias)
        usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
        if not usual or not weight.numel():
            raise NotAChain("a layer has an unusual shape")
        outputs, inputs = weight.shape
        if not layers:
            self.chain.x, self.chain.samples = self._data(input), input.numel() // inputs
        elif inputs != layers[-1].outputs:
            raise NotAChain("it mixes samples between layers")
        layers.append(Layer(*sources, inputs, outputs))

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
        chain.y = self._data(y)
        chain.criterion, chain.mean = name, reduction == _MEAN
