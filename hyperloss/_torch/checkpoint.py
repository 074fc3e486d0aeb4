"""Switching activation checkpointing off for one thread.

`checkpoint` is not a torch function, so no mode can see it, and callers bind it by name at import.
But it looks up its two implementations on every call. They are replaced, once, by versions that
defer to torch's unless this thread is inside a bypass.
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint


class _Thread(threading.local):
    bypass = False


thread = _Thread()
_installed = False


def _install_checkpoint_switch() -> None:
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

    setattr(module, name, generator)
    base.apply = classmethod(apply)


def ends_recomputation(error: BaseException) -> bool:
    """Whether `checkpoint` has raised this to stop code of which it needs no more."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


class checkpoints_bypassed:
    """In this thread, make `torch.utils.checkpoint.checkpoint` simply call its function."""

    def __enter__(self) -> None:
        global _installed
        if not _installed:
            _install_checkpoint_switch()  # Two threads may both do so, which is harmless.
            _installed = True
        self._before, thread.bypass = thread.bypass, True

    def __exit__(self, *exception: object) -> None:
        thread.bypass = self._before
