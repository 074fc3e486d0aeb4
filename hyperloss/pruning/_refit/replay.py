"""Running a module up to each stage in turn, without running again what earlier stages have run.

The module's own forward runs every time. But a submodule that is finished gives what it gave
before, if the rest of the forward needs that, and otherwise zeros. So only the activations that
cross one place in the module are kept, such as a transformer's residual stream.
"""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.units.recording import Call, Recording
from hyperloss._engine import Node, Value, memory, structure, values_in
from hyperloss.pruning._refit.sites import Site

_TRIM_EVERY = 8  # Pieces.


class Stop(BaseException):
    """Ends a forward that has given all that was wanted of it."""


class Cut(NamedTuple):
    """The submodules that are finished before a stage, and those of their results that it needs."""

    finished: dict[str, list[Value]]
    needed: set[Value]
    pairs: list[list[Value]]  # Of needed values that are only added, so that their sum will do.


NO_CUT = Cut({}, set(), [])


def cuts_for(stages: list[list[Site]], recording: Recording, root: nn.Module) -> list[Cut]:
    nodes, uses = recording.nodes, defaultdict[Value, list[int]](list)
    for place, operands in enumerate([*(node.operands() for node in nodes), recording.outputs]):
        for value in operands:
            uses[value].append(place)
    last_use = {value: places[-1] for value, places in uses.items()}

    def is_closed(call: Call) -> bool:
        """Whether all that it computes for later use is in its result."""
        made = (value for place in call.nodes for value in values_in(nodes[place].result))
        return all(last_use.get(v, 0) < call.nodes.stop or v in call.results for v in made)

    calls = {n: c[0] for n, c in recording.calls.items() if n and len(c) == 1 and is_closed(c[0])}
    order = sorted(calls, key=lambda n: (calls[n].nodes.start, -calls[n].nodes.stop, len(n)))
    # What the layers within a branch give is large, and they are quick to run again.
    inner = {
        name
        for name in calls
        if not any(root.get_submodule(name).children())
        if (parent := name.rpartition(".")[0])
        if not isinstance(root.get_submodule(parent), nn.Sequential | nn.ModuleList)
    }

    def cut_at(place: int, previous: int) -> Cut:
        finished, end = {}, 0
        for name in order:
            span = calls[name].nodes
            if span and end <= span.start <= previous and span.stop <= place:
                finished[span.stop], end = name, span.stop
        needed, at, cut = set[Value](), place, Cut({}, set(), [])
        while at > 0:
            if name := finished.get(at, ""):
                results = calls[name].results
                wanted = {v for v in results if v in needed or last_use.get(v, 0) >= place}
                if not (wanted and name in inner):
                    cut.finished[name], at = results, calls[name].nodes.start
                    cut.needed.update(wanted)
                    continue
            needed.update(nodes[at := at - 1].operands())
        skipped = [calls[name].nodes for name in cut.finished]
        by_use = defaultdict[int, list[Value]](list)
        for value in cut.needed:
            first, *others = [at for at in uses[value] if not any(at in s for s in skipped)]
            if not others and first < len(nodes) and _is_plain_sum(nodes[first]):
                by_use[first].append(value)
        cut.pairs.extend(pair for pair in by_use.values() if len(pair) == 2)
        return cut

    starts = [stage[0].nodes.start for stage in stages]
    return [NO_CUT, *map(cut_at, starts[1:], starts)]


def _is_plain_sum(node: Node) -> bool:
    kinds = {(value.shape, value.dtype) for value in node.operands()}
    return (
        node.op.overloadpacket.__name__ in ("add", "add_") and not node.kwargs and len(kinds) == 1
    )


class Replay:
    """Runs one module on each piece of data, stage after stage.

    Args:
        room: The bytes that it may keep. Pieces that do not fit are run from the start each time.
    """

    def __init__(self, module: nn.Module, pieces: list[Example], room: float = math.inf) -> None:
        self._room, self._sizes = room, [0] * len(pieces)
        self.module, self.pieces, self._layers = module, pieces, dict(module.named_modules())
        # For each piece: the results of the finished submodules, with outlines for their tensors.
        self._results: list[dict[str, Any]] = [{} for _ in pieces]
        self._tensors: list[dict[Value, Tensor]] = [{} for _ in pieces]
        self._zeros: dict[Any, Tensor] = {}

    def run(self, piece: int, cut: Cut, mode: AbstractContextManager[Any]) -> None:
        """Run the forward under `mode`, until that raises `Stop`, and keep what `cut` needs."""
        results = self._results[piece]
        self._missing = (cut.finished.keys() & self._layers.keys()) - results.keys()
        layers = {name: self._layers[name] for name in (*results, *self._missing)}
        try:
            for name, layer in layers.items():
                vars(layer)[_torch.COMPILED_CALL] = partial(self._call, piece, cut, name)
            with suppress(Stop), torch.enable_grad(), mode:  # The mode may follow a tensor by it.
                self.pieces[piece].call(self.module)
        finally:
            for layer in layers.values():
                del vars(layer)[_torch.COMPILED_CALL]
        if self.has_all():
            self._results[piece] = {name: r for name, r in results.items() if name in cut.finished}
            kept = {v: t for v, t in self._tensors[piece].items() if v in cut.needed}
            self._tensors[piece] = kept
            for a, b in cut.pairs:
                if a in kept and b in kept and kept[a].shape == kept[b].shape:
                    kept[a], kept[b] = kept[a] + kept[b], kept[b].new_zeros(()).expand_as(kept[b])
        self._sizes[piece] = sum(
            t.untyped_storage().nbytes() for t in self._tensors[piece].values()
        )
        if sum(self._sizes) > self._room:
            self._results[piece], self._tensors[piece], self._sizes[piece] = {}, {}, 0
        if piece % _TRIM_EVERY == 0:
            memory.trim_heap()

    def has_all(self) -> bool:
        """Whether the present run has passed all that its cut keeps."""
        return not self._missing

    def _call(self, piece: int, cut: Cut, name: str, /, *args: Any, **kwargs: Any) -> Any:
        tensors, results = self._tensors[piece], self._results[piece]
        if name in results:
            leaves, node = results[name]
            return structure.unflatten(node, [self._restored(tensors, leaf) for leaf in leaves])
        result = _torch.call_uncompiled(self._layers[name], *args, **kwargs)
        leaves, node = structure.flatten(result)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        if len(places) == len(cut.finished[name]):
            for place, value in zip(places, cut.finished[name], strict=True):
                tensor = leaves[place]
                if value in cut.needed and value not in tensors:
                    tensors[value] = tensor.detach().clone()
                leaves[place] = _Outline(value, tensor.shape, tensor.dtype, tensor.device)
            results[name] = leaves, node
            self._missing.discard(name)
        return result

    def _restored(self, tensors: dict[Value, Tensor], leaf: Any) -> Any:
        if not isinstance(leaf, _Outline):
            return leaf
        if leaf.value in tensors:
            return tensors[leaf.value].clone()
        if leaf[1:] not in self._zeros:
            self._zeros = dict([*self._zeros.items()][-16:])
            self._zeros[leaf[1:]] = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
        return self._zeros[leaf[1:]]


class _Outline(NamedTuple):
    value: Value
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
