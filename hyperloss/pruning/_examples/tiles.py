"""Dividing candidates, queries and steps into parts that fit in memory and keep the device busy."""

import math
from typing import NamedTuple

import torch

from hyperloss._engine import policy

# Until a step makes this many bytes for each thread, its time goes to Python and to launches.
_BUSY_BYTES, _BUSY_BYTES_ON_ACCELERATOR = 2**18, 2**27
_FEWEST_SNAPSHOTS = 8  # There is room for so many in a tile, unless it has only one set.


class Tile(NamedTuple):
    """Candidates and queries that run together."""

    candidates: range
    queries: range
    copies: int  # Of each candidate. A backward pass serves one query with each copy.
    segment: int  # The steps whose graph is held at once.
    snapshots: int

    def passes(self) -> list[range]:
        """The queries of each backward pass."""
        return split(self.queries, self.copies)


class Sizes(NamedTuple):
    """The bytes that one set needs, and the limits on a tile."""

    state: int  # Its weights and optimiser state. A query's gradient in those is as large.
    running_step: int  # For the step that is being differentiated.
    held_step: int  # For each other step of a segment.
    batch: int  # For each step of a segment, however many sets there are.
    limit: int
    most_sets: int | None

    def tiles(
        self, candidates: range, queries: range, busy: tuple[int, int], snapshots: int | None
    ) -> list[Tile]:
        """Without queries, they are for plain training. `busy` is from `sets_to_keep_busy`."""
        # A segment's graph, the snapshots and the queries' gradients each get a third of the limit.
        room, (threads, enough) = self.limit // 3, busy
        most = room // max(self.running_step, _FEWEST_SNAPSHOTS * self.state)
        with_all_queries = room // (self.state * max(len(queries), 1))
        most = min(most, self.most_sets or most, max(with_all_queries, threads))
        most = most - most % threads if most > threads else max(most, 1)
        if not queries:
            return [Tile(own, queries, 1, 1, 1) for own in split(candidates, most)]
        tiles = []
        for own in split(candidates, most):
            # Each copy repeats the training, so there are only enough to keep the device busy.
            copies = min(math.ceil(enough / len(own)), most // len(own))
            copies = max(map(len, split(queries, copies)))
            sets = copies * len(own)
            states = max(room // (sets * self.state), 1)
            spare = room - sets * (self.running_step - self.held_step)
            segment = spare // (sets * self.held_step + self.batch)
            segment = max(min(segment, snapshots // 4) if snapshots else segment, 1)
            held = snapshots - segment + 1 if snapshots else max(states, _FEWEST_SNAPSHOTS)
            tiles += [Tile(own, q, copies, segment, held) for q in split(queries, states * copies)]
        return tiles


def sets_to_keep_busy(device: torch.device, step_bytes: int) -> tuple[int, int]:
    """How many sets give each thread work, and how many outweigh the cost of a launch too."""
    if policy.is_accelerator(device):
        return 1, _BUSY_BYTES_ON_ACCELERATOR // (step_bytes + 1) + 1
    threads = torch.get_num_threads()
    return threads, threads * (_BUSY_BYTES // (step_bytes + 1) + 1)


def split(items: range, most: int) -> list[range]:
    """Into as few parts as possible, of nearly one size."""
    count, size = math.ceil(len(items) / most), len(items)
    return [items[size * i // count : size * (i + 1) // count] for i in range(count)]
