"""Tensors whose values are computed from others, so that a write to them would be lost."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import TORCH_DIR
from hyperloss._core.operations import (
    METADATA,
    overwrites_first_argument,
    overwritten,
    replaced,
    tensors_in,
)

_PASSIVE: Any = nn.Parameter.__torch_function__  # Operations ignore the subclass.


class _LikeTensor(_torch.TensorMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """`torch.testing.assert_close` refuses two tensors unless one is of the other's class."""
        return isinstance(instance, Tensor)


class SavedAsPlain(Tensor, metaclass=_LikeTensor):
    """A subclass that does not reach copies or files."""

    def _plain(self) -> Tensor:
        with _torch.ignoring_subclasses():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().clone()


def marked(tensor: Tensor, cls: type[SavedAsPlain]) -> Tensor:
    """The same object, as an instance of `cls`."""
    if not torch.compiler.is_compiling() and type(tensor) is Tensor:
        tensor.__class__ = cls
    return tensor


def read_only_array(result: Any) -> Any:
    """The result of an operation. If it is a NumPy view, whose writes go unseen, it is locked."""
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return result


class _OutsideTorchLayers:
    """A `__torch_function__` that the forward of torch's own layers does not see.

    Those write to no weight. If they saw it, they would be slower, and attention would leave its
    fused kernel, without which it cannot take an encoder's nested tensors.
    """

    def __get__(self, instance: object, cls: Any) -> Any:
        if torch.compiler.is_compiling():
            return _PASSIVE
        code = sys._getframe(1).f_code
        in_layer = code.co_name.endswith("forward") and code.co_filename.startswith(TORCH_DIR)
        return _PASSIVE if in_layer else cls._run


class ReadOnly(SavedAsPlain):
    """A tensor that refuses writes, as do its views. Other results are plain tensors."""

    refusal: str  # Why it cannot be written to, and what to do instead.
    __torch_function__: Any = _OutsideTorchLayers()

    @classmethod
    @_torch.uncompiled
    def _run(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.ignoring_subclasses():
            if func in METADATA:
                return func(*args, **kwargs)
            if any(type(tensor) is cls for tensor in overwritten(func, args, kwargs)):
                raise RuntimeError(cls.refusal)
            if all(other in (cls, Tensor) for other in types):
                own = [t for t in tensors_in([*args, *kwargs.values()]) if type(t) is cls]
                return cls.with_views_locked(func(*args, **kwargs), own)
            args, kwargs = replaced((args, kwargs), cls, lambda t: t.as_subclass(Tensor))
        return func(*args, **kwargs)  # Another subclass handles it.

    @classmethod
    def with_views_locked(cls, result: Any, sources: Iterable[Tensor]) -> Any:
        """The result of an operation, in which the views of `sources` are now of this class."""
        memory = {_torch.memory_key(tensor) for tensor in sources if tensor.numel()}
        for tensor in tensors_in([result]):
            if type(tensor) is Tensor and _torch.memory_key(tensor) in memory:
                marked(tensor, cls)
        return read_only_array(result)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise AttributeError(self.refusal)
        if name == _torch.IS_PARAMETER:  # `nn.Parameter(self)` asks for a parameter of its own.
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        with _torch.ignoring_subclasses():
            return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec) if spec else repr(self)


class Computed(ReadOnly):
    """The weight of a frozen or masked layer, which is computed from the parameter at each use."""

    refusal = (
        "This weight is computed at each use, because of `hyperloss.freeze` or a pruning mask, so "
        "a write to it would be lost. Write to the parameter whose name ends in `_trainable` or "
        "`_orig`, or call `unfreeze` or `make_permanent` first. For a copy, call `clone()`."
    )
    is_weight = False  # Whether this is the weight itself, and not a view or a detached alias.

    def _check_flag(self, requires_grad: bool) -> None:
        # Under `no_grad` the weight is a leaf, so torch accepts this, and the layer keeps training.
        if self.is_weight and not requires_grad:
            raise RuntimeError(self.refusal)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self._check_flag(requires_grad)
        return super().requires_grad_(requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self._check_flag(value)
        super().__setattr__(name, value)


class _InEngine(Computed):
    """A `Computed` weight under a torch function mode.

    The engine cannot record a subclass that handles operations itself. So this one refuses only the
    writes that go through its methods, or through its `data`.
    """

    __torch_function__ = _PASSIVE

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return marked(self.detach(), Computed)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(self.refusal)


for _name in dir(Tensor):
    if callable(_method := getattr(Tensor, _name)) and overwrites_first_argument(_method):
        setattr(_InEngine, _name, _InEngine._refuse)


def computed(weight: Tensor) -> Tensor:
    """The same object, as `Computed`.

    That also lets a layer which keeps it be deep-copied. torch refuses a plain tensor that is not a
    leaf.
    """
    if torch.compiler.is_compiling():
        return weight
    if type(weight) is Tensor:
        vars(weight)["is_weight"] = True
    return marked(weight, _InEngine if _torch.functions_are_watched() else Computed)


class Indices(SavedAsPlain):
    """A buffer of indices. An average of a module's buffers would round some of them down."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.ignoring_subclasses():
            if func is Tensor.copy_ and type(args[0]) is cls and args[1].is_floating_point():
                return args[0]
            result = func(*args, **(kwargs or {}))
        return marked(result, cls) if func in _ALIASES else result


_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
