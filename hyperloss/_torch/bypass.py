"""Bypassing, in one thread, two parts of torch that vmap cannot run and that no mode can see.

They are activation checkpointing, and the `autograd.Function` behind beta and Dirichlet draws.
Their implementations are replaced, once, by versions that defer to torch's outside a bypass.
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.distributions.dirichlet import _Dirichlet


class _Thread(threading.local):
    bypass = False


thread = _Thread()
_installed = False


def _install_switches() -> None:
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" if hasattr(module, f"{name}_impl") else ""  # In newer releases.
    stock_generator = getattr(module, name)
    base = module.CheckpointFunction

    def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
        if thread.bypass:
            yield
        else:
            yield from stock_generator(*args, **kwargs)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is base and thread.bypass:
            function, _preserve_rng_state, *inputs = args
            return function(*inputs)
        return super(base, cls).apply(*args, **kwargs)

    def draw(cls: Any, *args: Any) -> Any:
        is_seen = thread.bypass and torch.overrides.has_torch_function(args)
        return torch._sample_dirichlet(*args) if is_seen else super(_Dirichlet, cls).apply(*args)

    setattr(module, name, generator)
    base.apply = classmethod(apply)
    _Dirichlet.apply = classmethod(draw)  # type: ignore[method-assign,assignment]


def ends_recomputation(error: BaseException) -> bool:
    """Whether `checkpoint` has raised this to stop code of which it needs no more."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


class bypassing:
    """In this thread, `checkpoint` simply calls its function, and a rule gets Dirichlet draws."""

    def __enter__(self) -> None:
        global _installed
        if not _installed:
            _install_switches()  # Two threads may both do so, which is harmless.
            _installed = True
        self._before, thread.bypass = thread.bypass, True

    def __exit__(self, *exception: object) -> None:
        thread.bypass = self._before
