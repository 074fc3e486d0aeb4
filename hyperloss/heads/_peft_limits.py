"""The layers on which PEFT would not give a set's outputs.

A set changes a layer's weight. PEFT leaves the weight alone: it wraps the layer, and adds `B A x`
to the layer's output. That is the same only if every use of the weight goes
through the wrapper, and the layer is linear in it.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.inventory import copy_module
from hyperloss._core.layers import CONVOLUTIONS, is_conv1d

_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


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
    if isinstance(layer, nn.MultiheadAttention) or isinstance(
        modules[parent], nn.MultiheadAttention
    ):
        return None  # There, PEFT does change the weights.
    if not (isinstance(layer, (nn.Linear, nn.Embedding, *CONVOLUTIONS)) or is_conv1d(layer)):
        return f"PEFT cannot adapt a {type(layer).__name__}, which has this weight or is tied to it"
    if getattr(layer, "groups", 1) != 1:
        return "PEFT's adapter of a grouped convolution has another form"
    if not _is_linear(layer):
        return f"the forward or the hooks of {path!r} do more than a plain layer does"
    steps = path.split(".")
    for depth in range(len(steps)):
        ancestor = modules[".".join(steps[:depth])]
        for owner in _weights_read(type(ancestor)):
            # A layer that is reached through a variable or an index may be any in a container.
            in_container = depth < len(steps) - 1 and not _has_own_code(modules[parent])
            if owner == key or (owner is None and (in_container or key.isdigit())):
                return f"{type(ancestor).__name__} reads the weight of {path!r} directly"
    return None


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


def _has_own_code(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def _weights_read(cls: type) -> Iterator[str | None]:
    """For each `name.weight` whose values the forward uses, the name, if that is an attribute."""
    for code in _code_of_forward(cls):
        steps = list(dis.get_instructions(code))
        for i, step in enumerate(steps):
            if step.opname in _LOADS and step.argval == "weight":
                before, after = steps[i - 1], steps[i + 1]
                tests_type = any(s.argval == "isinstance" for s in steps[max(i - 3, 0) : i])
                metadata = after.opname in _LOADS and after.argval in _METADATA
                if not (tests_type or metadata or before.argval == "self"):
                    yield before.argval if before.opname in _LOADS else None


def _code_of_forward(cls: type) -> list[CodeType]:
    """That of `forward`, and of the methods and inner functions that it names, outside torch."""
    parents = [parent for parent in cls.__mro__ if not parent.__module__.startswith("torch.")]

    def methods(name: str) -> list[Any]:
        found = [vars(parent).get(name) for parent in parents]
        found = [inspect.unwrap(getattr(f, "fget", f)) for f in found if f is not None]
        return [f.__code__ for f in found if inspect.isfunction(f)]

    codes = methods("forward")
    for code in codes:  # It grows.
        inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        named = [method for name in code.co_names for method in methods(name)]
        codes += [new for new in dict.fromkeys([*inner, *named]) if new not in codes]
    return codes
