"""A partly frozen parameter's entry in the state dict.

An ordinary entry shares its parameter's memory. Moving averages and target networks rely on that:
they update a module by writing to its state dict. The two parts share no memory with their joined
copy, so that copy follows them, and writes back to them.
"""

from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.derived import SavedAsPlain, marked, read_only_array
from hyperloss._core.operations import METADATA, overwritten, tensors_in


class _Link:
    """Ties a joined copy to the parts of parameter `name`, for as long as `owner` holds them."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.parts = owner._parts_of(name)
        with torch.inference_mode(False), torch.no_grad():
            self.whole = owner._join(name).clone()
        self.versions = self._versions()

    def pull(self, always: bool) -> None:
        if self._is_live() and (always or self.versions != self._versions()):
            with torch.no_grad():
                self.whole.data.copy_(self.owner._join(self.name))
            self.versions = self._versions()

    def push(self) -> None:
        if self._is_live():
            with torch.no_grad():
                values = self.owner._divide(self.name, self.whole)
                for part, value in zip(self.parts, values, strict=True):
                    part.copy_(value)
            self.versions = self._versions()

    def _is_live(self) -> bool:
        holds = self.name in vars(self.owner).get("_splits", ())
        return holds and self.owner._parts_of(self.name)[0] is self.parts[0]

    def _versions(self) -> list[int]:
        return [0 if part.is_inference() else _torch.version(part) for part in self.parts]


class Entry(SavedAsPlain):
    """The joined copy, or a view of it."""

    link: _Link

    @staticmethod
    def of(owner: Any, name: str) -> Tensor:
        link = _Link(owner, name)
        return _linked(link.whole.detach(), link)

    def _plain(self) -> Tensor:
        self.link.pull(always=True)
        return super()._plain()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.ignoring_subclasses():
            if func in METADATA:
                return func(*args, **kwargs)
            written = _links(overwritten(func, args, kwargs))
            links = _links([*args, *kwargs.values()])
            for link in links:
                link.pull(always=link in written)
            result = func(*args, **kwargs)
            for link in written:
                link.push()
            by_memory = {_torch.memory_key(link.whole): link for link in links}
            for tensor in tensors_in([result]):
                if link_of_view := by_memory.get(_torch.memory_key(tensor)):
                    _linked(tensor, link_of_view)
        return read_only_array(result)


def _linked(tensor: Tensor, link: _Link) -> Tensor:
    if type(tensor) is Tensor and tensor is not link.whole:
        vars(marked(tensor, Entry))["link"] = link
    return tensor


def _links(values: list[Any]) -> list[_Link]:
    return [tensor.link for tensor in tensors_in(values) if type(tensor) is Entry]
