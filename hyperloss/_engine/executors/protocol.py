"""What the planner and an executor know of each other."""

from collections.abc import Callable
from typing import Protocol

from hyperloss._engine.call import Call
from hyperloss._engine.executors.tile_plan import TilePlan
from hyperloss._engine.graph.cache import Match
from hyperloss._engine.outcomes import Declined, Outcome


class Facts(Protocol):
    call: Call
    limit: int | None  # The user's memory_limit.

    def plan(self) -> TilePlan:
        """What trials on one and two sets show: their memory, and whether they run under vmap."""

    def match(self, executor: str) -> Match | Declined:
        """The recorded graph that the call's code follows, and its inputs."""


class Prepared(Protocol):
    """A call that an executor has accepted."""

    @property
    def plan(self) -> TilePlan:
        """How many sets it runs at once, and what each keeps for backward."""

    def run(self) -> Outcome:
        """May raise `Replan` or `NeedsCopies`, and is then prepared again."""

    def describe(self) -> dict[str, str]:
        """The lines of `Target.explain`, by heading."""


Executor = Callable[[Facts], Prepared | Declined]
