"""An accelerator's limits, played out on the CPU, with real values."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import cycle
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from hyperloss import _torch
from hyperloss._engine.devices import cuda_graph

aten = torch.ops.aten
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach")


class Device(_torch.OperatorMode):
    """Takes the given tensors, and all that is computed from them, to lie on an accelerator.

    Only `.cpu()` brings a tensor back.

    Attributes:
        launches: The operators that would launch a kernel, with their counts.
        syncs: Those at which the host would wait for the device.
    """

    def __init__(self, *tensors, has_float64=True):
        super().__init__()
        self.launches, self.syncs, self._has_float64 = Counter(), [], has_float64
        self._storages = set(map(_storage, filter(torch.is_tensor, tree_leaves(tensors))))

    def holds(self, tensor):
        return _storage(_torch.physical(tensor)) in self._storages

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        if not any(map(self.holds, given)):
            return result
        made = list(filter(torch.is_tensor, tree_leaves(result)))
        self._storages.update(map(_storage, made))
        if not self._has_float64 and (op is aten.take.default or any(map(_is_double, made))):
            raise TypeError(f"MPS cannot run {op} here.")
        is_lookup = op is aten.index.Tensor and all(t.dtype != torch.bool for t in given[1:])
        if any(tag in op.tags for tag in _READS) and not is_lookup:
            self.syncs.append(op)
        if not op.is_view and op.overloadpacket.__name__ not in _FREE:
            self.launches[op] += 1
        return result

    @contextmanager
    def watching(self):
        """A recorded executor would make way for a dispatch mode, so this one hides."""
        tolist = Tensor.tolist

        def leaving(tensor):
            if self.holds(tensor):
                self.syncs.append("a copy to the host")
            with _torch.plain_torch():
                return tensor.clone()

        with (
            mock.patch.object(Tensor, "cpu", leaving, create=True),
            mock.patch.object(Tensor, "tolist", lambda t: tolist(leaving(t)), create=True),
            mock.patch.object(_torch, "operators_are_watched", _other_modes),
            mock.patch.object(_torch, "replaced_operators", dict),  # The two above do not count.
            self,
        ):
            yield self


def _other_modes():
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(not isinstance(mode, Device) for mode in modes)


def _storage(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def _is_double(tensor):
    return tensor.dtype in (torch.float64, torch.complex128)


class CudaGraph(_torch.OperatorMode):
    """As the real one, it repeats the captured kernels on the same memory, and runs no Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self._kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(tag in op.tags for tag in _READS[:1]), f"{op} cannot be captured."
        result = op(*args, **(kwargs or {}))
        if not op.is_view or op is aten.reshape.default:  # A reshape may copy.
            self._kernels.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        CudaGraph.replays += 1
        with _torch.plain_torch(), torch.no_grad():
            for op, args, kwargs, result in self._kernels:
                new = op(*args, **kwargs)
                for old, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                    if torch.is_tensor(old) and _storage(old) != _storage(value):
                        old.data.copy_(value)


class Stream:
    def wait_stream(self, other):
        pass


def emulate_cuda_graphs(monkeypatch, streams=32):
    """Only torch's own CUDA calls are replaced, so all of `cuda_graph.captured` runs."""
    pool, current, sync_modes = cycle([Stream() for _ in range(streams)]), [Stream()], [0]

    @contextmanager
    def on_stream(stream):
        before, current[0] = current[0], stream
        try:
            yield
        finally:
            current[0] = before

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        """As torch's own, it leaves `stream` current if the capture fails."""
        before, current[0] = current[0], stream
        with graph:
            yield
        current[0] = before

    replacements = {
        "CUDAGraph": CudaGraph,
        "graph": capture,
        "device": nullcontext,
        "stream": on_stream,
        "Stream": lambda: next(pool),
        "current_stream": lambda device=None: current[0],
        "get_sync_debug_mode": lambda: sync_modes[-1],
        "set_sync_debug_mode": sync_modes.append,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(cuda_graph, "is_available", lambda device: True)
    monkeypatch.setattr(CudaGraph, "replays", 0)
