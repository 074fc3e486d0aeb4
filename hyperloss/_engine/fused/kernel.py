"""Deciding whether a job can run on the kernel, and calling it."""

import ctypes
from collections import Counter
from typing import ClassVar

import torch
from torch import Tensor

from hyperloss import _internals
from hyperloss._engine.fused import build
from hyperloss._engine.fused.chain import ACTIVATIONS, CRITERIA, Chain, NotAChain, recognise
from hyperloss._engine.job import Job
from hyperloss._engine.trace import Trace
from hyperloss._sets import FLAT, unflattened

# Past this, a block's activations leave the first-level cache, and torch's products do as well.
_WIDEST = 128
# Below these, a block is mostly padding, or the call is over before the kernel could help.
_FEWEST_SAMPLES = 16
_FEWEST_PRODUCTS = 2**20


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


def read_chain(job: Job, trace: Trace) -> Chain:
    """The chain that the traced set ran. Raises `NotAChain` unless the kernel gives its result."""
    if job.device.type != "cpu" or _internals.transformed() or torch.is_autocast_enabled("cpu"):
        raise NotAChain("it runs on the CPU only, outside autocast and torch.func")
    if _internals.has_hooks(job.inventory.modules.values()) or job.blueprint.scripts:
        raise NotAChain("the module has hooks or TorchScript")
    if job.written or not job.pure:
        raise NotAChain("the code writes to its input or state, or hooks into backward")
    chain = recognise(trace)
    weights = [label for layer in chain.layers for label in (layer.weight, layer.bias) if label]
    if max(Counter([*weights, chain.x, chain.y]).values()) > 1:
        raise NotAChain("it uses a tensor twice")
    if FLAT in job.stacked and job.stacked[FLAT].dtype != torch.float32:
        raise NotAChain("it takes dense float32 tensors only")
    given = dict(trace.inputs)
    for label in (*weights, chain.x, chain.y):
        tensor = given[label]
        classes = label == chain.y and chain.criterion == "cross_entropy_loss"
        if not _is_ordinary(tensor) or not (classes or tensor.dtype == torch.float32):
            raise NotAChain("it takes dense float32 tensors only")
        own = label in weights and label in job.layout.shapes
        if tensor.requires_grad and torch.is_grad_enabled() and not own:
            raise NotAChain("a shared parameter or the data wants a gradient")
    if max(max(layer.inputs, layer.outputs) for layer in chain.layers) > _WIDEST:
        raise NotAChain(f"a layer is wider than {_WIDEST}")
    if chain.samples < _FEWEST_SAMPLES:
        raise NotAChain(f"there are fewer than {_FEWEST_SAMPLES} samples")
    return chain


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
    return plain and tensor.layout == torch.strided and tensor.device.type == "cpu"


def hindrance(job: Job, chain: Chain) -> str | None:
    """Why the kernel should not run this chain at the job's K, if there is a reason."""
    products = job.count * chain.samples * sum(one.inputs * one.outputs for one in chain.layers)
    if products < _FEWEST_PRODUCTS or job.count < torch.get_num_threads():
        return "the job is too small to gain from it"
    found = build.library()
    return str(found) if isinstance(found, build.Unavailable) else None


def run(job: Job, trace: Trace) -> tuple[Tensor, dict[str, Tensor]]:
    """Each set's loss and its gradients, as from `eager.sweep`, given what the first set ran."""
    chain = read_chain(job, trace)
    stacked, shared = unflattened(job.stacked, job.layout), dict(trace.inputs)
    used = {FLAT, *(label for layer in chain.layers for label in (layer.weight, layer.bias))}
    whole = {
        key: value.new_empty(value.shape)
        for key, value in job.stacked.items()
        if key in used and value.requires_grad and torch.is_grad_enabled()
    }
    gradients = unflattened(whole, job.layout)
    for name in gradients.keys() - used:
        gradients[name].zero_()
    alive: list[Tensor] = []

    def rows(label: str) -> Tensor:
        return stacked[label].detach() if label in stacked else shared[label].detach()[None]

    def operand(tensor: Tensor | None) -> _Operand:
        if tensor is None:
            return _Operand()
        alive.append(tensor if tensor[0].is_contiguous() else tensor.contiguous())
        return _Operand(alive[-1].data_ptr(), alive[-1].stride(0) if len(tensor) > 1 else 0)

    def samples(data: Tensor) -> _Operand:
        if len(data) > 1 and data.stride(0):
            return operand(data)
        return operand(data[:1].reshape(1, chain.samples, -1).mT)

    y = rows(chain.y)
    terms = torch.tensor(y[0].numel(), device="cpu")
    if chain.criterion == "cross_entropy_loss":
        counted = y != chain.ignored
        if (counted & ((y < 0) | (y >= chain.layers[-1].outputs))).any():
            raise NotAChain("a class is out of range")  # The general path raises torch's error.
        y, terms = y.where(counted, -1), counted.flatten(1).sum(1)
        if not terms.all():
            raise NotAChain("every class is ignored")
    factors = (1 / terms if chain.mean else torch.ones_like(terms)).float().expand(job.count)
    factors, losses = factors.contiguous(), factors.new_empty(job.count)

    layers = [
        _Layer(
            operand(rows(layer.weight)),
            operand(rows(layer.bias) if layer.bias else None),
            operand(gradients.get(layer.weight)),
            operand(gradients.get(layer.bias or "")),
            *(layer.inputs, layer.outputs, ACTIVATIONS.index(layer.activation)),
            *(layer.scale, layer.slope),
        )
        for layer in chain.layers
    ]
    targets = samples(y)
    problem = _Problem(
        (_Layer * len(layers))(*layers),
        *(len(layers), job.count, chain.samples, bool(gradients), torch.get_num_threads()),
        *(samples(rows(chain.x)), targets, targets.data, CRITERIA.index(chain.criterion)),
        *(factors.data_ptr(), losses.data_ptr()),
    )
    library = build.library()
    assert isinstance(library, ctypes.CDLL)
    library.dense_chain(ctypes.byref(problem))
    return losses, whole
