"""Switching off the libraries that torch calls on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_SWITCHES = [
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
]


@contextmanager
def without_cudnn_and_onednn() -> Iterator[None]:
    """torch's own `flags` reset other settings too, and raise once `fp32_precision` is set."""
    with ExitStack() as stack:
        for is_enabled, set_enabled in _SWITCHES:
            if is_enabled():
                stack.callback(set_enabled, True)
                set_enabled(False)
        yield
