"""What can be told about a torch operation before it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

# These read no values, so any tensor of the right shape will do.
METADATA = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested")
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)

AUGMENTED = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
# `numpy` and hooks count as writes, because the model can use them to change a tensor later without
# a torch operation.
_WRITES_FIRST = AUGMENTED | {"__setitem__", "__set__", "numpy", "__array__", "register_hook"}
_KEEP_VALUES = {"numpy", "__array__", "register_hook", "requires_grad_", "detach_", "share_memory_"}


@lru_cache(maxsize=4096)
def writes_first_argument(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]  # Operators add their overload's name.
    return name in _WRITES_FIRST or (name.endswith("_") and not name.endswith("__"))


def overwritten(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """The tensors to which this call gives new values."""
    found = [kwargs.get("out")]
    if overwrites_first_argument(func) or kwargs.get("inplace"):
        found += args[:1] or list(kwargs.values())[:1]  # `nn.init` passes its tensor by keyword.
    return list(tensors_in(found))


@lru_cache(maxsize=4096)
def overwrites_first_argument(func: Any) -> bool:
    if (name := getattr(func, "__name__", "")) == "__set__":
        return func.__self__.__name__ in ("data", "real", "imag")
    return writes_first_argument(func) and name not in _KEEP_VALUES


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among an operation's arguments."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def replaced(value: Any, cls: type, replace: Callable[[Any], Any]) -> Any:
    """An operation's arguments, with `replace` applied to those of this class."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, cls, replace) for item in value)
    if type(value) is dict:
        return {key: replaced(item, cls, replace) for key, item in value.items()}
    return replace(value) if issubclass(type(value), cls) else value
