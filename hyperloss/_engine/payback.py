"""Deciding whether a recording will repay its time, which is that of some ten calls.

The choice goes by counts and not by clocks, so that a program makes the same one in every run.
"""

from collections import Counter
from collections.abc import Hashable

_FREE_SHAPES = 6  # The first shapes of a function are recorded at once.
# What a call earns, as a share of one recording. With a record, that is the time which it saves.
_WITH_A_RECORD, _WITHOUT = 1 / 16, 1 / 128
_CALLS_OF_A_SHAPE = 32  # After so many calls a shape is recorded, whatever has been earned.
_CALLS_OF_LONG_CODE = 8  # Code with too many operators is recorded this many calls after its first.
_MOST_COUNTS = 4096


class Payback:
    """Decides which shapes of one function to record, from the time that its records have saved."""

    def __init__(self) -> None:
        self._free, self._earned = _FREE_SHAPES, 0.0
        self._calls: Counter[int] = Counter()  # Of each kind that has no record, by its hash.

    def note_use(self, share: float) -> None:
        """Count a call that has a record. `share` is its fraction of the user's K sets."""
        self._earned = min(self._earned + share * _WITH_A_RECORD, _FREE_SHAPES)

    def allows_shape(self, kind: Hashable, share: float) -> bool:
        """Count a call that has no record, and say whether to make one now."""
        if self._free:
            self._free -= 1
            return True
        self._earned = min(self._earned + share * _WITHOUT, _FREE_SHAPES)
        if self._count(kind) < _CALLS_OF_A_SHAPE and self._earned < 1:
            return False
        self._earned = max(self._earned - 1, 0)
        del self._calls[hash(kind)]
        return True

    def allows_long_code(self, kind: Hashable) -> bool:
        """Count a call of code that takes seconds to record, and say whether to record it now."""
        return self._count(kind) >= _CALLS_OF_LONG_CODE

    def _count(self, kind: Hashable) -> int:
        if len(self._calls) > _MOST_COUNTS:
            self._calls.clear()
        self._calls[key := hash(kind)] += 1
        return self._calls[key]
