"""The layers on which PEFT would not give a set's outputs.

A set changes a layer's weight. PEFT leaves the weight alone: it wraps the layer, and adds `B A x`
to the layer's output. That is the same only if every use of the weight goes through the wrapper,
and the layer is linear in it.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import copy_module
from hyperloss._core.layers import CONVOLUTIONS, is_conv1d

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}  # Their code is not searched.


def check_adaptable(path: str, modules: dict[str, nn.Module]) -> None:
    """`modules` has every path of every layer."""
    if problem := _problem(path, modules):
        raise ValueError(
            f"An adapter would not give this set's outputs, because {problem}. Leave {path!r} out "
            "of the sets, or use `hyperloss.to_module`."
        )


def _problem(path: str, modules: dict[str, nn.Module]) -> str | None:
    layer, (parent, _, key) = modules[path], path.rpartition(".")
    for other, module in modules.items():
        place = modules[other.rpartition(".")[0]], other.rpartition(".")[2]
        if module is layer and place != (modules[parent], key):
            return f"{path!r} is also {other!r}, and PEFT adapts a layer in one place only"
    steps = path.split(".")
    ancestors = [modules[".".join(steps[:depth])] for depth in range(len(steps))]
    if any(map(_takes_fast_path, ancestors)):
        return (
            "in eval mode, torch's TransformerEncoderLayer runs a fused kernel that bypasses "
            "adapters, unless you call `torch.backends.mha.set_fastpath_enabled(False)` both "
            "before saving and wherever the adapter is used"
        )
    if any(isinstance(module, nn.MultiheadAttention) for module in (layer, modules[parent])):
        return None  # There, PEFT does change the weights.
    if not (isinstance(layer, (nn.Linear, nn.Embedding, *CONVOLUTIONS)) or is_conv1d(layer)):
        return f"PEFT cannot adapt a {type(layer).__name__}, which has this weight or is tied to it"
    if getattr(layer, "groups", 1) != 1:
        return "PEFT's adapter of a grouped convolution has another form"
    if not _is_linear(layer):
        return f"the forward or the hooks of {path!r} do more than a plain layer does"
    parent_is_torchs = type(modules[parent]).__module__.startswith("torch.")
    for depth, ancestor in enumerate(ancestors):
        # A layer that is reached through a variable or an index may be any in a container.
        in_container = depth < len(steps) - 1 and parent_is_torchs
        read, passed_on = _uses(cast(type, type(ancestor)))
        if key in read or (None in read and (in_container or key.isdigit() or key in passed_on)):
            return f"{type(ancestor).__name__} reads the weight of {path!r} directly"
    return None


def _takes_fast_path(layer: nn.Module) -> bool:
    if type(layer).forward is not nn.TransformerEncoderLayer.forward:
        return False
    attention: Any = layer.self_attn
    if not attention.batch_first or attention.in_proj_bias is None or attention.num_heads % 2:
        return False
    return bool(layer.activation_relu_or_gelu and torch.backends.mha.get_fastpath_enabled())


@torch.no_grad()
def _is_linear(layer: Any) -> bool:
    """Whether a change to the weight adds the plain product to the output, in a random trial."""
    layer, generator = copy_module(layer).to("cpu", torch.float64).eval(), torch.Generator()

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    change, dense = random(*layer.weight.shape), not isinstance(layer, CONVOLUTIONS)
    matrix = change.T if is_conv1d(layer) else change
    sizes = () if dense else map(lambda k, d: k * d + 2, layer.kernel_size, layer.dilation)
    x = random(2, matrix.shape[1], *sizes)
    try:
        if isinstance(layer, nn.Embedding):
            x = torch.arange(len(change), device="cpu")
            added = change
        else:
            added = F.linear(x, matrix) if dense else _torch.convolution_of(layer)(x, change, None)
        expected = layer(x.clone()) + added
        layer.weight += change
        return torch.allclose(layer(x), expected, 1e-4, 1e-4)
    except Exception:  # It takes other arguments.
        return False


@lru_cache(maxsize=64)
def _uses(cls: type) -> tuple[set[str | None], set[str]]:
    """What the forward does with the attributes of a module, by their names.

    Returns:
        Each `name` whose `name.weight` has its values used, with None for a variable or an item;
        and each `name` that is used as a value, so that a variable may hold it.
    """
    read, passed_on = set(), set()
    for code in _code_of_forward(cls):
        steps = list(dis.get_instructions(code))
        for i, step in enumerate(steps):
            if step.opname not in _LOADS:
                continue
            before, after = steps[i - 1], steps[i + 1]
            is_called = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr
            if not is_called and after.opname not in _LOADS:
                passed_on.add(step.argval)
            tests_type = any(s.argval == "isinstance" for s in steps[max(i - 3, 0) : i])
            metadata = after.opname in _LOADS and after.argval in _METADATA
            if step.argval == "weight" and not (tests_type or metadata or before.argval == "self"):
                read.add(before.argval if before.opname in _LOADS else None)
    return read, passed_on


def _code_of_forward(cls: type) -> list[CodeType]:
    """The code of `forward`, and of the methods and functions that it names, outside torch."""
    classes = [vars(parent) for parent in cls.__mro__]

    def functions(names: Sequence[str], scopes: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        for found in (scope[name] for scope in scopes for name in names if name in scope):
            found = found.fget if isinstance(found, property) else found
            found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
            if inspect.isfunction(found):
                found = inspect.unwrap(found)
                package = (found.__module__ or "").partition(".")[0]
                if inspect.isfunction(found) and package not in _LIBRARIES:
                    yield found.__code__, found.__globals__

    pending, codes = list(functions(["forward"], classes)), []
    for code, scope in pending:  # The loop appends to this list.
        if code not in codes:
            codes.append(code)
            imported = [vars(m) for n in code.co_names if isinstance(m := scope.get(n), ModuleType)]
            pending += [(inner, scope) for inner in code.co_consts if isinstance(inner, CodeType)]
            pending += functions(code.co_names, [*classes, scope, *imported])
    return codes
