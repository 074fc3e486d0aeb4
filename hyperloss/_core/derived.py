"""Tensors that a frozen or masked layer holds, in the place of a plain layer's parameter."""

from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch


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


class Computed(SavedAsPlain):
    """A weight that is computed from the parameter at each use.

    Layers such as LSTM keep it, and torch refuses to deep-copy a plain tensor that is not a leaf.
    """

    __torch_function__: Any = nn.Parameter.__torch_function__  # Results are plain tensors.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise AttributeError(
                "This weight is computed at each use, because of `hyperloss.freeze` or a pruning "
                "mask, so its data cannot be replaced. Call `unfreeze` or `make_permanent` first."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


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
