"""The private attributes of `nn.Module` and of torch's wrappers around it."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_blank = vars(nn.Module())
HOOK_TABLES = tuple(name for name, value in _blank.items() if isinstance(value, OrderedDict))
BOOKKEEPING = frozenset(_blank)
COMPILED_CALL = "_compiled_call_impl"  # Set by `module.compile()`, and bound to that module.
IS_PARAMETER = "_is_param"  # A tensor with this attribute counts as an `nn.Parameter`.
LIST_MEMBERS = nn.Module._named_members  # Behind `parameters()` and `buffers()`.
BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase  # Instance norm too.


def call_uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, whatever its `COMPILED_CALL` is."""
    return module._call_impl(*args, **kwargs)


def wrapped_child(module: nn.Module) -> str | None:
    """For a compiled or data-parallel wrapper, the attribute that holds the real module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if dynamo and isinstance(module, dynamo.OptimizedModule) else None


def convolution_of(layer: Any) -> Callable[..., Tensor]:
    """A Conv layer's operation with its options, as a function of input, weight and bias."""
    return layer._conv_forward


def rename_parameter(owner: nn.Module, old: str, new: str) -> None:
    with renaming(owner, old, new):
        owner._parameters[new] = owner._parameters.pop(old)


@contextmanager
def renaming(owner: nn.Module, old: str, new: str) -> Iterator[None]:
    """Keep a renamed parameter in its position, on which flat sets and optimisers depend."""
    order = [new if name == old else name for name in owner._parameters]
    yield
    for name in order:
        owner._parameters[name] = owner._parameters.pop(name)


def is_inside_encoder() -> bool:
    """In a forward hook of a layer: whether `TransformerEncoder.forward` has called that layer."""
    callers = (frame.f_code for frame, _ in islice(traceback.walk_stack(sys._getframe()), 8))
    return nn.TransformerEncoder.forward.__code__ in callers


def add_forward_hook(module: nn.Module, hook: Callable[..., Any], first: bool = False) -> None:
    """`register_forward_hook` with keywords, less the handle, which moves a global counter."""
    key = id(hook)
    module._forward_hooks[key], module._forward_hooks_with_kwargs[key] = hook, True
    module._forward_hooks.move_to_end(key, last=not first)  # type: ignore[attr-defined]


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def pruned_attribute(method: prune.BasePruningMethod) -> str:
    return method._tensor_name


def derived_attributes(module: nn.Module) -> set[str]:
    """The plain attributes that torch computes from the module's parameters before each forward."""
    hooks = module._forward_pre_hooks.values()
    names = {pruned_attribute(hook) for hook in hooks if isinstance(hook, prune.BasePruningMethod)}
    names |= {hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)}
    if isinstance(module, nn.RNNBase):
        names |= {"_flat_weights", "_flat_weight_refs"}
    return names


def parametrizations_are_cached() -> bool:
    return parametrize._cache_enabled > 0


class scripts_unoptimized:
    """`torch.jit.optimized_execution(False)`, at a third of the cost."""

    def __enter__(self) -> None:
        self._before = torch._C._get_graph_executor_optimize()
        torch._C._set_graph_executor_optimize(False)

    def __exit__(self, *exception: object) -> None:
        torch._C._set_graph_executor_optimize(self._before)
