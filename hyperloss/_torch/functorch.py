"""`torch.func`'s transforms, and the wrappers that they put around tensors."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

_functorch: Any = torch._C._functorch
TensorBase = torch._C.TensorBase
TensorMeta = torch._C._TensorMeta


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


def in_forward_mode() -> bool:
    """Whether this code runs under `jvp` or in a dual level."""
    return forward_ad._current_level >= 0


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


def below_transforms() -> AbstractContextManager[object]:
    """Let an `autograd.Function` run on plain tensors as it would outside any transform."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is just strided memory, which foreign code may read."""
    if not _is_passive(type(tensor)) or tensor.layout != torch.strided:
        return False
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return not (wrapped or _functorch.is_legacy_batchedtensor(tensor) or tensor.is_neg())


def is_strided(tensor: Tensor) -> bool:
    """A quicker `is_ordinary`, for use outside transforms. It allows a lazily negated view."""
    return _is_passive(type(tensor)) and torch._C._has_storage(tensor)


@lru_cache(maxsize=256)
def _is_passive(cls: Any) -> bool:
    """Whether this class of tensor leaves torch's operations as they are."""
    functions = cls is Tensor or cls.__torch_function__ is nn.Parameter.__torch_function__
    return functions and cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def handles_functions(cls: Any) -> bool:
    """Whether torch would now call the `__torch_function__` of this subclass."""
    has_own = cls.__torch_function__ is not nn.Parameter.__torch_function__
    return has_own and torch._C._is_torch_function_enabled()


def wraps_tensors(tensor: Tensor) -> bool:
    """Whether its class computes from tensors of its own, as a quantized one does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def apply_untransformed(function: Any) -> Any:
    """The `apply` of an `autograd.Function`, less its search for transforms and their wrappers."""
    return super(torch.autograd.Function, function).apply


def new_alias(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, which no transform wraps."""
    if _functorch.maybe_current_level() is None:
        return tensor.detach()
    with torch._C._DisableFuncTorch():
        return tensor.detach()


def hollow(cls: Any, shape: Sequence[int], like: Tensor) -> Any:
    """An instance of a tensor subclass that has a shape, dtype and device, but no memory."""
    with torch._C.DisableTorchFunction():
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def ignoring_subclasses() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


class Wrapper(NamedTuple):
    """How a transform wraps a tensor."""

    level: int
    batch_axis: int | None  # None under `grad` and `jvp`.


def wrapper_of(tensor: Tensor) -> Wrapper | None:
    if _functorch.is_batchedtensor(tensor):
        return Wrapper(_functorch.maybe_get_level(tensor), _functorch.maybe_get_bdim(tensor))
    if _functorch.is_gradtrackingtensor(tensor) and _functorch.maybe_get_level(tensor) > 0:
        return Wrapper(_functorch.maybe_get_level(tensor), None)
    return None


def unwrapped(tensor: Tensor) -> Tensor:
    """What the outermost wrapper holds."""
    return _functorch.get_unwrapped(tensor)


def wrap(tensor: Tensor, wrapper: Wrapper) -> Tensor:
    if wrapper.batch_axis is None:
        return _functorch._wrap_for_grad(tensor, wrapper.level)
    return _functorch._add_batch_dim(tensor, wrapper.batch_axis, wrapper.level)
