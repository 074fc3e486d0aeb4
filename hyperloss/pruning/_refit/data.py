"""The dense module's calls on the loader's batches, joined or cut into pieces of a good size."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._editing.resize.comparing import agree
from hyperloss._editing.resize.example import Example, tensors_in
from hyperloss._editing.resize.units import Units
from hyperloss._engine import memory, values_in
from hyperloss.pruning._refit.outputs import divergence, has_padding, run_for_outputs

# How often the average weight is used, at an effort of 1. For text, that is the number of tokens.
_FEWEST_POSITIONS = 16_384
# For each input of the widest layer. Only a language model does without a gradient on them all.
_POSITIONS_FOR_EACH, _TOKENS_FOR_EACH = 8, 12
_MOST_BATCHES = 1024
_PIECE = 1024  # The positions in a piece that needs no gradient. More would not be faster.
_LEAST_MEMORY = 2**28  # The memory limits are those of a module of at least so many bytes.


class Data:
    """The calibration data. Amounts of it are given as multiples of the first batch.

    Args:
        module: A borrowed copy, in eval mode.
        units: Those of that module, on the first of the `examples`.

    Attributes:
        pieces: To fit on.
        held_out: An eighth of the data or less, to judge by.
        is_held_out: False if there is just one piece, which is then both.
        wanted: The amount that the effort asks for. The loader may have had less.
        memory: The size of the module's weights, from which the memory limits follow.
        room: The bytes for the activations that are kept from one stage to the next.
        predicts_tokens: Whether the module is a language model.
    """

    def __init__(
        self, module: nn.Module, units: Units, examples: Iterator[Example], effort: float
    ) -> None:
        self.module, self.units, self._first = module, units, next(examples)
        self.memory = max(sum(p.nbytes for p in module.parameters()), _LEAST_MEMORY)
        self.room = self.memory * max(effort, 1)
        self._splits = self._has_independent_rows(self._first)
        sample = self._first.rows(slice(1)) if self._splits else self._first
        with torch.no_grad():
            outputs = run_for_outputs(module, module, sample)
        vocabulary = next((each.rows.shape[1:] for each in outputs if each.is_vocabulary), None)
        self.predicts_tokens = vocabulary is not None

        weights, nodes = units.inventory.parameters, units.recording.nodes
        products = [product for product in units.products if product.weight in weights]
        entries = sum(weights[name or ""].numel() for name in {p.weight for p in products})
        flops = max(sum(product.flops for product in products), 1)
        self._positions = flops / max(2 * entries, 1)
        widest = max([0, *(len(units.slots[slot]) for slot in units.readers)])
        each = _TOKENS_FOR_EACH if self.predicts_tokens else _POSITIONS_FOR_EACH
        positions = max(each * widest, _FEWEST_POSITIONS)
        self.wanted = effort * positions / self._positions
        made = [v for node in nodes if not node.op.is_view for v in values_in(node.result)]
        sizes = [value.nbytes for value in made]
        # The layers are fitted without ever computing a language model's logits.
        inner = [
            v.nbytes for v in made if not (self.predicts_tokens and v.shape[-1:] == vocabulary)
        ]
        # A forward holds a few of its largest activations, and a backward about half of them all.
        self._for_gradient = self.memory / max(sum(sizes), 1)
        for_forward = self.memory / max(8 * max(inner, default=0), 1)
        for_speed = max(_PIECE / self._positions, self._for_gradient)
        self._largest = min(for_speed, for_forward, self.wanted / 16)

        pieces, total = list[Example](), 0.0
        batches = islice(chain([self._first], examples), _MOST_BATCHES)
        for piece in (piece for batch in batches for piece in self.cut(batch, self._limit(batch))):
            joined = _joined(pieces[-1], piece) if pieces and self._splits else None
            if joined and self.size(joined) <= self._limit(joined):
                pieces[-1] = joined
            else:
                pieces.append(piece)
            if (total := total + self.size(piece)) >= self.wanted and len(pieces) > 1:
                break
        if len(pieces) < 8:
            pieces = [part for piece in pieces for part in self.cut(piece, total / 8)]
        held = range(len(pieces) - 1, 0, -16 if self.predicts_tokens else -8)
        self.pieces = [piece for i, piece in enumerate(pieces) if i not in held]
        self.is_held_out = bool(held)
        self.held_out = [part for i in held or [0] for part in self.for_gradients(pieces[i])]

    def size(self, example: Example) -> float:
        sizes = [sum(t.numel() for t in tensors_in(e.leaves)) for e in (example, self._first)]
        return sizes[0] / max(sizes[1], 1)

    def count(self, share: float, pieces: list[Example] | None = None) -> int:
        """The number of first pieces that hold this share of the data that was wanted."""
        totals = torch.tensor([*map(self.size, pieces or self.pieces)], device="cpu").cumsum(0)
        return min(int((totals < share * self.wanted).sum()) + 1, len(totals))

    @torch.no_grad()
    def divergences(self, modules: list[nn.Module]) -> list[float]:
        """The divergence of each pruned module from the dense one, on the held-out data."""
        totals, sizes = [0.0] * len(modules), [*map(self.size, self.held_out)]
        for piece, size in zip(self.held_out, sizes, strict=True):
            dense = run_for_outputs(self.module, self.module, piece)
            for k, module in enumerate(modules):
                found = divergence(dense, run_for_outputs(self.module, module, piece))
                totals[k] += float(found) * size / sum(sizes)
        memory.trim_heap()
        return totals

    def needs_gradient(self, example: Example) -> bool:
        """Whether its rows count unequally. All tokens count alike for a language model."""
        return not self.predicts_tokens or has_padding(self.module, *example.arguments())

    def for_gradients(self, example: Example) -> list[Example]:
        return self.cut(example, self._for_gradient)

    def cut(self, example: Example, most: float) -> list[Example]:
        count = example.row_count() if self._splits else 1
        parts = math.ceil(count / max(math.floor(count * most / max(self.size(example), 1e-9)), 1))
        if parts == 1:
            return [example]
        return [
            example.rows(slice(i * count // parts, (i + 1) * count // parts)) for i in range(parts)
        ]

    def _limit(self, example: Example) -> float:
        if self.needs_gradient(example):
            return min(self._largest, self._for_gradient)
        return self._largest

    @torch.no_grad()
    def _has_independent_rows(self, example: Example) -> bool:
        """Whether the first axis of the arguments counts examples that do not affect each other."""
        pair = example.rows(slice(2)) if example.row_count() > 1 else _joined(example, example)
        if pair is None:
            return False
        try:
            both, *each = (
                [o.rows[:, :64].clone() for o in run_for_outputs(self.module, self.module, part)]
                for part in map(pair.rows, (slice(2), slice(1), slice(1, 2)))
            )
            dtypes = {p.dtype for p in self.module.parameters() if p.is_floating_point()}
            triples = zip(both, *each, strict=True)
            return all(agree(torch.cat(parts), whole, dtypes) for whole, *parts in triples)
        except Exception as error:  # The module may reject such arguments in any way.
            _torch.raise_hidden_interrupt(error)
            return False


def _joined(first: Example, second: Example) -> Example | None:
    """Their rows in one example, if they differ in nothing else."""
    leaves = []
    for a, b in zip(first.leaves, second.leaves, strict=True) if first.node == second.node else ():
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim:
            is_alike = a.shape[1:] == b.shape[1:] and a.dtype == b.dtype and not a.is_sparse
            if not (is_alike and (len(a), len(b)) == (first.row_count(), second.row_count())):
                return None
            leaves.append(torch.cat([a, b]))
        elif a is b:
            leaves.append(a)
        else:
            return None
    return replace(first, leaves=leaves) if leaves else None
