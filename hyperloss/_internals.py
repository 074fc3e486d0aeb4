"""Every use of a private torch API, in one place.

Each function is here because torch has no public way to do its job. `tests/test_internals.py`
exercises them one by one, so a torch release that moves one fails there first.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

_functorch: Any = torch._C._functorch

# Function transforms


def transformed() -> bool:
    """Whether this code runs under a `torch.func` transform or forward-mode autograd."""
    return _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def transforms() -> tuple[tuple[str, int], ...]:
    """The active transforms, outermost first, as (kind, batch size). Level n is entry n - 1."""
    found = []
    for entry in _functorch.get_interpreter_stack() or ():
        kind = entry.key().name.lower()
        size = _functorch.CVmapInterpreterPtr(entry).batchSize() if kind == "vmap" else 1
        found.append((kind, size))
    return tuple(found)


def only_vmap() -> bool:
    """Whether no transform but vmap is active, so that any derivative is ordinary autograd's."""
    return forward_ad._current_level < 0 and all(kind == "vmap" for kind, _ in transforms())


def current_level() -> int:
    """The level of the innermost transform, or 0."""
    return _functorch.maybe_current_level() or 0


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor`, then what each transform's wrapper holds, down to the plain tensor."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def physical(tensor: Tensor) -> Tensor:
    """The plain tensor under all wrappers, batch axes included."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: Tensor, level: int | None = None) -> bool:
    """Whether `tensor` varies along the vmap at `level`, or by default along any."""
    if level is None:
        return any(map(_functorch.is_batchedtensor, layers(tensor)))
    return any(_functorch.maybe_get_level(layer) == level for layer in layers(tensor))


def requires_grad(tensor: Tensor) -> bool:
    """`tensor.requires_grad`, seen through vmap, where it always reads False."""
    return next(t for t in layers(tensor) if not _functorch.is_batchedtensor(t)).requires_grad


def unbatch(tensor: Tensor, level: int) -> Tensor | None:
    """The `[K, ...]` tensor behind one batched by the innermost vmap; None if it is not batched."""
    inner, axis = _functorch._unwrap_batched(tensor, level)
    if axis is None:
        return None
    return inner.movedim(axis, 0) if axis else inner


def rebatch(tensor: Tensor, level: int) -> Tensor:
    """The inverse of `unbatch`."""
    return _functorch._add_batch_dim(tensor, 0, level)


@contextmanager
def untransformed() -> Iterator[None]:
    """Run plain torch code, unseen by any transform or function mode."""
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def below_transforms() -> Iterator[None]:
    """Let an `autograd.Function` run on plain tensors as it would outside any transform."""
    with pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is just strided memory, which foreign code may read."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return not (wrapped or _functorch.is_legacy_batchedtensor(tensor) or tensor.is_neg())


def hollow(cls: Any, shape: Sequence[int], like: Tensor) -> Any:
    """An instance of a tensor subclass that has a shape, dtype and device, but no memory."""
    with torch._C.DisableTorchFunction():
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def ignoring_subclasses() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


# Entering torch's Python wrappers


def enter(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of a function in `torch.nn`, past its own check for function modes."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    return _unchecked(func)(*args, **kwargs)  # For torch 2.11.


@cache
def _unchecked(func: FunctionType) -> FunctionType:
    """A copy of `func`, with globals in which the check finds nothing."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    overrides = SimpleNamespace(**vars(torch.overrides) | checks)
    names = func.__globals__ | checks
    if func.__module__ == "torch.nn.init":  # It spells the check out in full.
        names["torch"] = SimpleNamespace(**vars(torch) | {"overrides": overrides})
    # The pooling functions choose between two others, which hold the check.
    held = [cell.cell_contents for cell in func.__closure__ or ()]
    cells = tuple(CellType(_unchecked(v) if isinstance(v, FunctionType) else v) for v in held)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, cells)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


# Autograd and memory


def may_overwrite_saved(grad: Tensor) -> bool:
    """In a backward that received `grad`: whether this is the last use of the saved tensors."""
    if torch._C._autograd._get_current_graph_task_keep_graph():
        return False
    return not (transformed() or _functorch.is_legacy_batchedtensor(grad))


@contextmanager
def hooks_suspended(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Take gradients in `leaves` without running what `register_hook` gave them."""
    tables: list[Any] = [leaf._backward_hooks for leaf in leaves if leaf._backward_hooks]
    contents = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


def saving_unseen() -> AbstractContextManager[object]:
    """Hide a short-lived graph from any saved-tensor hooks, such as a `checkpoint` around us."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def memory_key(tensor: Tensor) -> int:
    """Equal for live tensors that share memory, through views, `.data` and transforms."""
    plain = physical(tensor)
    try:
        return plain.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):  # Sparse tensors and the like have no storage.
        return id(plain)


def pin(tensor: Tensor) -> object:
    """While this lives, `memory_key(tensor)` is not reused. The memory itself may be freed."""
    return StorageWeakRef(physical(tensor).untyped_storage())


def operators_are_watched() -> bool:
    """Whether any dispatch mode is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_recording() -> bool:
    """Whether this code runs inside `record`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def record(fn: Callable[..., Any], *args: Any) -> torch.fx.GraphModule:
    """Run `fn`, and return the operators that really ran, below autograd and vmap."""
    from torch.fx.experimental.proxy_tensor import make_fx  # It takes a second to import.

    return make_fx(fn)(*args)


class OperatorMode(TorchDispatchMode):
    """Base of modes that see the operators which really run, below autograd and vmap."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.


# Operations that torch's own layers and distributions call

NN: Any = torch._C._nn
PACK_SEQUENCE = torch._pack_padded_sequence
PAD_SEQUENCE = torch._pad_packed_sequence
WEIGHT_NORM = torch._weight_norm
VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
DIFFERENTIABLE_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)


def onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on oneDNN's kernels, which torch does not use for float32. No autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, None, "none", [], "")


# Modules

_blank = vars(nn.Module())
HOOK_TABLES = tuple(name for name, value in _blank.items() if isinstance(value, OrderedDict))
BOOKKEEPING = frozenset(_blank)
COMPILED_CALL = "_compiled_call_impl"  # Set by `module.compile()`, and bound to that module.
BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase  # Instance norm too.


def wrapped_child(module: nn.Module) -> str | None:
    """For a compiled or data-parallel wrapper, the attribute that holds the real module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if dynamo and isinstance(module, dynamo.OptimizedModule) else None


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of `modules` runs a hook."""
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = any(getattr(nn.modules.module, f"_global{table}") for table in tables)
    return everywhere or any(getattr(module, table) for module in modules for table in tables)


def convolution_of(layer: Any) -> Callable[..., Tensor]:
    """A Conv layer's operation with its options, as a function of input, weight and bias."""
    return layer._conv_forward


def rename_parameter(owner: nn.Module, old: str, new: str) -> None:
    with renaming(owner, old, new):
        owner._parameters[new] = owner._parameters.pop(old)


@contextmanager
def renaming(owner: nn.Module, old: str, new: str) -> Iterator[None]:
    """Keep the parameter in its place. At the end, it would reorder flat sets and optimisers."""
    order = [new if name == old else name for name in owner._parameters]
    yield
    for name in order:
        owner._parameters[name] = owner._parameters.pop(name)


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def pruned_attribute(method: prune.BasePruningMethod) -> str:
    return method._tensor_name


def parametrizations_are_cached() -> bool:
    return parametrize._cache_enabled > 0


# Activation checkpointing. `checkpoint` is not a torch function, so no mode can see it, and callers
# bind it by name at import. But it looks up its two implementations on every call. They are
# replaced, once, by versions that defer to torch's unless this thread is inside a bypass.

_thread = threading.local()
_install_lock = threading.Lock()
_installed = False


def _install_checkpoint_switch() -> None:
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(module, f"{name}_impl") else ""  # In newer releases.
    stock_generator = getattr(module, name)
    stock_apply = module.CheckpointFunction.apply

    def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
        if getattr(_thread, "bypass", False):
            yield
        else:
            yield from stock_generator(*args, **kwargs)

    def apply(function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
        if getattr(_thread, "bypass", False):
            return function(*args)
        return stock_apply(function, preserve_rng, *args)

    setattr(module, name, generator)
    module.CheckpointFunction.apply = staticmethod(apply)


@contextmanager
def checkpoints_bypassed() -> Iterator[None]:
    """In this thread, make `torch.utils.checkpoint.checkpoint` simply call its function."""
    global _installed
    with _install_lock:
        if not _installed:
            _install_checkpoint_switch()
            _installed = True
    before = getattr(_thread, "bypass", False)
    try:
        _thread.bypass = True
        yield
    finally:
        _thread.bypass = before
