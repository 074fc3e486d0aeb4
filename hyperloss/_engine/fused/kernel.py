"""Calling the kernel, and the same computation in ordinary operations."""

import ctypes
from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperloss._engine.fused.chain import ACTIVATIONS, CRITERIA, Chain, NotAChain, Source
from hyperloss._engine.native import build


class _Operand(ctypes.Structure):
    _fields_: ClassVar = [("data", ctypes.c_void_p), ("stride", ctypes.c_int64)]


class _Layer(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, _Operand) for name in ("weight", "bias", "weight_gradient", "bias_gradient")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "activation")),
        *((name, ctypes.c_double) for name in ("scale", "slope")),
    ]


class _Problem(ctypes.Structure):
    _fields_: ClassVar = [
        ("layers", ctypes.POINTER(_Layer)),
        *((n, ctypes.c_int64) for n in ("depth", "sets", "samples", "differentiate", "threads")),
        *((name, _Operand) for name in ("x", "y")),
        ("classes", ctypes.c_void_p),
        ("criterion", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("factors", "losses")),
    ]


class Kernel:
    """One chain at K sets, whose own tensors are `stacked`, by label."""

    def __init__(self, chain: Chain, stacked: Mapping[str, Tensor], count: int) -> None:
        self.chain, self.stacked, self.count = chain, stacked, count
        self._alive: list[Tensor] = []

    def outputs(self) -> Tensor:
        """Of the last layer, for each set."""
        outputs = torch.empty(self.count, *self.chain.shape, dtype=torch.float32, device="cpu")
        self._call(self._operand(outputs), {})
        return outputs

    def pull_back(self, incoming: Tensor, gradients: Mapping[str, Tensor]) -> None:
        """Fill `gradients`, given the gradient in the outputs."""
        self._call(self._samples(incoming), gradients)

    def losses(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Each set's loss. Also fills `gradients`, if there are any."""
        chain = self.chain
        assert chain.y is not None
        y, factors = self._rows(chain.y), None
        if chain.criterion == "cross_entropy_loss":
            counted = y != chain.ignored
            if (counted & ((y < 0) | (y >= chain.layers[-1].outputs))).any():
                raise NotAChain("a class is out of range")  # The general path raises torch's error.
            y, terms = y.where(counted, -1), counted.flatten(1).sum(1)
            if not terms.all():
                raise NotAChain("every class is ignored")
            factors = (1 / terms).float().expand(self.count).contiguous() if chain.mean else None
        if factors is None:
            factors = self._each(len(y) / y.numel() if chain.mean else 1)
        return self._call(self._samples(y), gradients, factors)

    def by_torch(self) -> Tensor:
        """The losses or outputs with an autograd graph, for the derivatives past the first."""
        chain = self.chain
        h = self._rows(chain.x).reshape(-1, chain.samples, chain.layers[0].inputs)
        for layer in chain.layers:
            h = h @ self._rows(layer.weight).mT
            h = layer.scale * (h if layer.bias is None else h + self._rows(layer.bias)[:, None])
            if layer.activation == "leaky_relu":
                h = F.leaky_relu(h, layer.slope)
            elif layer.activation != "identity":
                h = (getattr(torch, layer.activation, None) or getattr(F, layer.activation))(h)
        if chain.y is None:
            return h.reshape(self.count, *chain.shape)
        y = self._rows(chain.y)
        y = y.reshape(len(y), -1).expand(self.count, -1)
        if chain.criterion == "cross_entropy_loss":
            terms = F.cross_entropy(h.mT, y, ignore_index=chain.ignored, reduction="none")
            return terms.sum(1) / ((y != chain.ignored).sum(1) if chain.mean else 1)
        terms = getattr(F, chain.criterion)(h.flatten(1), y, reduction="none")
        return terms.mean(1) if chain.mean else terms.sum(1)

    def _call(
        self, y: _Operand, gradients: Mapping[str, Tensor], factors: Tensor | None = None
    ) -> Tensor:
        chain = self.chain
        factors = self._each(1) if factors is None else factors
        losses = torch.empty_like(factors)
        layers = [
            _Layer(
                *(self._operand(s if s is None else self._rows(s)) for s in sources),
                *(self._operand(gradients.get(s) if isinstance(s, str) else None) for s in sources),
                *(layer.inputs, layer.outputs, ACTIVATIONS.index(layer.activation)),
                *(layer.scale, layer.slope),
            )
            for layer in chain.layers
            for sources in [(layer.weight, layer.bias)]
        ]
        problem = _Problem(
            (_Layer * len(layers))(*layers),
            *(len(layers), self.count, chain.samples, bool(gradients), torch.get_num_threads()),
            *(self._samples(self._rows(chain.x)), y, y.data, CRITERIA.index(chain.criterion)),
            *(factors.data_ptr(), losses.data_ptr()),
        )
        library = build.library()
        assert isinstance(library, ctypes.CDLL)
        library.dense_chain(ctypes.byref(problem))
        self._alive.clear()
        return losses

    def _each(self, value: float) -> Tensor:
        return torch.full((self.count,), value, dtype=torch.float32, device="cpu")

    def _rows(self, source: Source) -> Tensor:
        return self.stacked[source] if isinstance(source, str) else source[None]

    def _operand(self, rows: Tensor | None) -> _Operand:
        if rows is None:
            return _Operand()
        self._alive.append(rows := rows if rows[0].is_contiguous() else rows.contiguous())
        return _Operand(rows.data_ptr(), rows.stride(0) if rows.shape[0] > 1 else 0)

    def _samples(self, rows: Tensor) -> _Operand:
        if rows.shape[0] > 1 and rows.stride(0):
            return self._operand(rows)
        return self._operand(rows[:1].reshape(1, self.chain.samples, -1).mT)
