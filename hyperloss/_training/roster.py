"""What a run knows of each member beside its tensors. All ranks have it for all members."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperloss._engine import Seed, SeedForEach


class Roster(NamedTuple):
    # How many of the run's steps each has not taken, as it was inactive or reset. Empty if none.
    behind: tuple[int, ...] = ()
    seeds: tuple[int, ...] = ()  # Empty if the draws come from torch's global generator.

    def steps(self, run_steps: int) -> int | list[int]:
        """Each member's own step count, or one number if they all have the same."""
        if len(set(self.behind)) > 1:
            return [run_steps - behind for behind in self.behind]
        return run_steps - sum(self.behind[:1])

    def step_of(self, member: int, run_steps: int) -> int:
        return run_steps - (self.behind[member] if self.behind else 0)

    def seed(self, run_steps: int, otherwise: Seed) -> Seed:
        """The next step's seed. With `seeds`, draws depend only on a member's seed and step."""
        if not self.seeds:
            return otherwise
        return SeedForEach(lambda k: hash((self.seeds[k], self.step_of(k, run_steps))))

    def select(self, indices: Sequence[int]) -> "Roster":
        return Roster(*[tuple([column[k] for k in indices]) if column else () for column in self])
