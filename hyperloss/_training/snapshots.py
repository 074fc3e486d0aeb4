"""Visiting the states of a run in reverse order, while holding only a few of them.

With s snapshots, and each step run at most r times, C(s + r, s) - 1 steps can be reversed (Griewank
1992). Each stretch of a known length is split at its best point. Where the number of steps is not
known on the way forward, snapshots are placed as by Wang, Moin and Iaccarino (2009), which takes up
to about 40% more repeats.
"""

from collections.abc import Callable
from math import comb
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class _Snapshot(NamedTuple, Generic[T]):
    step: int  # The state is the one before this step.
    level: int  # How often the steps before it may have to run again.
    state: T


class Snapshots(Generic[T]):
    """Holds at most `limit` states, the first of which is always the start.

    Args:
        expected: How many steps there will probably be, or 0.
    """

    def __init__(self, limit: int, expected: int = 0) -> None:
        self._limit, self._expected = limit, expected
        self._due = 0  # The next step to hold, if there are as many as expected.
        self._held: list[_Snapshot[T]] = []

    def offer(self, step: int, state: T) -> None:
        """Called with the state before each step, in order."""
        held, level = self._held, 0
        if step < self._due or len(held) == self._limit == 1:
            return
        if step < self._expected:
            left, free = self._expected - step, self._limit - len(held)
            self._due = step + _best_stride(left, free) if free > 1 else self._expected
        if len(held) == self._limit:
            # A snapshot can be spared once a later one has a higher level.
            levels = [snapshot.level for snapshot in held]
            spare = [i for i in range(1, len(held) - 1) if levels[i] < max(levels[i + 1 :])]
            level = 0 if spare else levels[-1] + 1
            del held[spare[-1] if spare else -1]
        held.append(_Snapshot(step, level, state))

    def before(self, step: int, advance: Callable[[T, range], T]) -> T:
        """The state before `step`. Later ones are dropped. `advance` takes some steps from one."""
        held = self._held
        while held[-1].step > step:
            held.pop()
        at, _, state = held[-1]
        while at < step:
            free = self._limit - len(held)
            stop = at + _best_stride(step + 1 - at, free + 1) if free else step
            at, state = stop, advance(state, range(at, stop))
            if at < step:
                held.append(_Snapshot(at, 0, state))
        return state


def _best_stride(length: int, snapshots: int) -> int:
    """Where the second snapshot goes, to reverse `length` steps by the fewest repeats."""
    repeats = 1
    while comb(snapshots + repeats, snapshots) < length:
        repeats += 1
    # The part before it has run once already. The part after it has one snapshot less.
    most = comb(snapshots + repeats - 1, snapshots)
    after = comb(snapshots + repeats - 2, snapshots - 1)
    return max(min(most, length - after), 1)
