"""Capturing a function's kernels in a CUDA graph, which launches them all in one call."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch

Function = Callable[..., Sequence[Tensor]]

# A graph keeps its memory for good. Work on more than this is not bound by launches anyway.
MOST_BYTES = 2**30


def is_available(device: torch.device) -> bool:
    return device.type == "cuda"


def stream_of(device: torch.device) -> Hashable:
    """Work on two streams may overlap, so each needs a graph and buffers of its own."""
    return torch.cuda.current_stream(device)


def captured(fn: Function, examples: Sequence[Tensor]) -> Function | None:
    """`fn`, for inputs like the `examples`. It must be pure, and return contiguous tensors.

    None if it cannot be captured: a graph would hold the value of a CPU scalar fixed, and no kernel
    in it may make the host wait.
    """
    device = examples[0].device
    if any(example.device != device for example in examples):
        return None
    inputs, graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            fn(*inputs)  # Libraries set themselves up in a first run, which a capture forbids.
            waits = _waits(fn, inputs)
        torch.cuda.current_stream().wait_stream(stream)
        if waits:
            return None
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = list(fn(*inputs))
    return _Replay(graph, inputs, outputs, fn, threading.Lock())


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    fn: Function  # The graph reads the constants that this holds.
    lock: AbstractContextManager[Any]

    def __call__(self, *given: Tensor) -> list[Tensor]:
        results = [torch.empty_like(output) for output in self.outputs]  # A replay reuses those.
        with self.lock:
            _torch.copy_all(self.inputs, list(given))
            self.graph.replay()
            _torch.copy_all(results, self.outputs)
        return results


def _waits(fn: Function, inputs: Sequence[Tensor]) -> bool:
    """Whether `fn` synchronises with the device, as the checks of `torch.linalg` do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fn(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
