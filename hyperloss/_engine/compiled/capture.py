"""Recording one tile as a graph of torch's operators, and compiling that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._engine.backward import per_tile
from hyperloss._engine.call import Job
from hyperloss._engine.compiled.fingerprint import Fingerprint, NotCompilable
from hyperloss._engine.outputs import Tile
from hyperloss._engine.sandbox.guard import tensors_in
from hyperloss._torch.autocast import autocast_dtype, autocast_to

# The tile alone; with the gradient of each loss; or with a gradient that is pulled back through it.
Kind = Literal["forward", "loss", "backward"]


class Swap(TorchFunctionMode):
    """Puts other tensors in the place of shared ones, however the code gets hold of them."""

    def __init__(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        super().__init__()
        self._new = {id(a): b for a, b in zip(old, new, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._swap(args), **{k: self._swap(v) for k, v in (kwargs or {}).items()})

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        return self._new.get(id(value), value)


class Program:
    """A compiled tile. It takes the tile's own tensors, the shared ones, noise and gradients."""

    def __init__(
        self,
        kind: Kind,
        job: Job,
        private: frozenset[str],
        mark: Fingerprint,
        own: Mapping[str, Tensor],
        noise: Sequence[Tensor],
        incoming: Sequence[Tensor],
    ) -> None:
        names, size = list(own), len(next(iter(own.values())))
        originals = [*own.values(), *mark.shared]
        dtype, recording = autocast_dtype(job.device), torch.is_grad_enabled()

        def tile(inputs: list[Tensor], noise: list[Tensor], incoming: list[Tensor]) -> Any:
            stacked, shared = dict(zip(names, inputs, strict=False)), inputs[len(names) :]
            # Casts that autocast remembers from earlier would enter the graph as constants.
            casts = torch.autocast(job.device.type, dtype, bool(dtype), cache_enabled=False)
            with casts, Swap(mark.shared, shared):
                done = job.run_tile(stacked, range(size), private, True, trial=True, noise=noise)
            results = [leaf for leaf in done.leaves if isinstance(leaf, Tensor)]
            self.differentiable = [result.requires_grad for result in results]
            leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in done.leaves]
            self._shape = leaves, done.node, list(done.buffers)
            wanted = {i: t for i, t in enumerate(inputs) if t.requires_grad}
            live = [result for result in results if result.requires_grad]
            reached = per_tile.graph(*live)
            ends = per_tile.leaves_of(reached).keys() | set(map(id, live))
            self.used = [i for i, tensor in wanted.items() if id(tensor) in ends]
            gradients: Sequence[Tensor] = ()
            if kind != "forward":
                seeds = incoming or [torch.ones_like(live[0])]
                with autocast_to(job.device, None):
                    sources = [wanted[i] for i in self.used]
                    gradients = torch.autograd.grad(live, sources, seeds, materialize_grads=True)
            kept = [] if kind == "backward" else [*results, *done.buffers.values()]
            return [t.detach() for t in kept], list(gradients)

        inputs = [t.detach().requires_grad_(t.requires_grad and recording) for t in originals]
        arguments = inputs, list(noise), [tensor.clone() for tensor in incoming]
        with _torch.saving_unseen():
            graph = _torch.record(tile, *arguments)
        _check_inputs(graph, originals, mark.foreign)
        self._run = compile_graph(graph, *arguments)
        self._device = job.device

    def __call__(
        self, inputs: Sequence[Tensor], noise: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tile's tensors, and the gradient in each input that is `used`."""
        with torch.no_grad(), autocast_to(self._device, None):
            return self._run([t.detach() for t in inputs], list(noise), list(incoming))

    def tile(self, size: int, tensors: Sequence[Tensor]) -> Tile:
        leaves, node, buffers = self._shape
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is ... else leaf for leaf in leaves]
        return Tile(size, leaves, node, {name: next(remaining) for name in buffers})


def compile_graph(graph: torch.fx.GraphModule, *arguments: list[Tensor]) -> Callable[..., Any]:
    # The compiler picks strides of its own, for which a recorded `view` may not exist. `reshape`
    # always does, and means the same once nothing in the graph writes in place.
    plain = [[tensor.detach() for tensor in tensors] for tensors in arguments]
    with torch.no_grad(), autocast_to(plain[0][0].device, None):
        graph = _torch.record(torch.func.functionalize(graph), *plain)
    for node in graph.graph.nodes:
        if node.target in _torch.VIEWS:
            node.target = torch.ops.aten.reshape.default
    graph.recompile()
    return torch.compile(graph, dynamic=False)


def _check_inputs(graph: torch.fx.GraphModule, inputs: Sequence[Tensor], foreign: int) -> None:
    """The graph must not hold as a constant anything that may differ at the next call."""
    memory = {_torch.memory_key(tensor) for tensor in inputs}
    constants = [getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")]
    slots = graph.graph.find_nodes(op="placeholder")[len(inputs) - foreign : len(inputs)]
    held = any(_torch.memory_key(tensor) in memory for tensor in tensors_in(constants))
    if held or not all(slot.users for slot in slots):
        raise NotCompilable("it gets a tensor by a route that cannot be followed, such as NumPy")
