"""Guards: a check that the user's code would do the same again, which runs none of that code.

Python code is a function of the objects that it reads. So while the code is checked against its
tape, `lines` notes the lines that run, and the names on them. `walk` follows those names from the
module, the function and its arguments, and writes a Python function that checks each object that it
meets. `observer` adds the torch calls on shared tensors, which are not on the tape.

Code stays on the tape check if the walk meets an object that it cannot see into, if a function ran
that the walk did not meet, or if any object differs after the code has run.
"""

from collections import deque

from hyperloss._engine.call import Call
from hyperloss._engine.guards.lines import Lines
from hyperloss._engine.guards.observer import GuardBuilder, Guards
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.trace import cache
from hyperloss._engine.trace.cache import Match
from hyperloss._engine.trace.tape import Tapes

__all__ = ["GuardCache", "Guards"]

_MOST_GUARDS = 4  # For one kind of call, whose code may read other values at other times.
_HITS_TO_REPAY = 32  # Making guards takes about as long as this many tape checks.
_LAYERS_PER_MISS = 8  # A larger module's guards take longer to make, so it waits for more misses.


class GuardCache:
    """The guards of one kind of call, and the choice of when to make more.

    If they keep missing, as with a number that changes at every call, each attempt waits longer.
    So does the first, if the kind is that of one batch length among many.
    """

    def __init__(self, is_one_of_many: bool = False) -> None:
        self.reason = ""  # Why the last attempt failed.
        self._guards: deque[Guards] = deque(maxlen=_MOST_GUARDS)
        self._lines: Lines = {}
        self._misses, self._wait = 0, _HITS_TO_REPAY * is_one_of_many

    def find(self, call: Call) -> tuple[Match, Guards] | None:
        for guards in tuple(self._guards):
            if (match := guards.match(call)) is not None:
                return match, guards
        return None

    def is_due(self, call: Call) -> bool:
        """Count a miss, and say whether it is time for an attempt."""
        self._misses += 1
        if self._guards and self._guards[0].hits >= _HITS_TO_REPAY:
            self._wait, self._guards[0].hits = 0, 0
        return self._misses > self._wait + len(call.inventory.modules) // _LAYERS_PER_MISS

    def is_worth_trying(self) -> bool:
        """As `is_due` for a loop of steps, which gains at once and so ignores the module's size."""
        return self._misses >= self._wait

    def check(self, call: Call, tapes: Tapes, runs: int) -> tuple[Match | None, Guards | None]:
        """Check the call against `tapes`, and make guards from what its code does.

        An attempt takes two runs of the code, of which the first only finds the lines. With one
        run for each call, a program sees no extra runs of code that has side effects.
        """
        match = guards = None
        for left in reversed(range(runs)):
            builder = GuardBuilder(call, self._lines)
            self.reason = "it does something else each time that it is run"
            if (match := cache.find_recorded(call, tapes, builder)) is None:
                break
            is_first, self._lines = not self._lines, builder.lines
            try:
                if guards := builder.finish(match, tapes.precautions.copy):
                    self._guards.appendleft(guards)
                    match = match._replace(result=guards.result)
                elif is_first or left:
                    continue
            except Unsupported as reason:
                self.reason = str(reason)
            self._misses, self._wait = 0, 4 * self._wait + 1
            break
        return match, guards
