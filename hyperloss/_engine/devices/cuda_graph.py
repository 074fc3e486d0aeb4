"""Capturing a function's kernels in a CUDA graph, which launches them all in one call."""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hyperloss import _torch

Function = Callable[..., Sequence[Tensor]]

# A graph keeps its memory for good. Work on more than this is not bound by launches anyway.
MOST_BYTES = 2**30
_POOLED_STREAMS = 32  # torch hands out so many in turn.


class _Graphs(list[torch.cuda.CUDAGraph]):
    """The graphs of one stream, which must be freed together.

    They share the stream's cuBLAS workspace, and freeing any of them frees it (pytorch#193402).
    """


_ON_STREAM: WeakValueDictionary[torch.cuda.Stream, _Graphs] = WeakValueDictionary()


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
        callers, stream = torch.cuda.current_stream(), _side_stream()
        kept = _ON_STREAM.setdefault(stream, _Graphs())
        stream.wait_stream(callers)
        try:
            # `torch.cuda.graph` does not put the caller's stream back if the capture fails.
            with torch.cuda.stream(stream):
                fn(*inputs)  # Libraries set themselves up in a first run, which a capture forbids.
                outputs = None if _waits(fn, inputs) else _capture(graph, stream, fn, inputs)
        finally:
            callers.wait_stream(stream)
    if outputs is None:
        return None
    kept.append(graph)
    return _Replay(graph, kept, inputs, outputs, fn, threading.Lock())


def _side_stream() -> torch.cuda.Stream:
    """A stream on which none of our graphs was captured, if torch's pool still has one."""
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream()) not in _ON_STREAM:
            break
    return stream


def _capture(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, fn: Function, inputs: Sequence[Tensor]
) -> list[Tensor] | None:
    collects = gc.isenabled()
    try:
        gc.disable()  # The collector might free another graph, which ends a capture in an error.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return list(fn(*inputs))
    except RuntimeError:  # `fn` has run twice, so only the capture can be at fault.
        return None
    finally:
        if collects:
            gc.enable()


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    kept: _Graphs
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
    try:
        # In "warn" mode, an operator of `torch.ops` would only print to stderr.
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        fn(*inputs)
    except RuntimeError as error:
        if "called a synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
