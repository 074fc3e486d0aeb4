"""Progress bars."""

import sys
from typing import Any, NamedTuple

from tqdm import tqdm


def progress_bar(description: str, total: int, enabled: bool) -> Any:
    """A bar that appears only once the work has lasted two seconds.

    A log file keeps every redraw, so there it appears after a minute, and is redrawn once a minute.
    """
    is_live = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    pace = {"delay": 2} if is_live else dict.fromkeys(["delay", "mininterval", "maxinterval"], 60)
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"  # Without the count, which may be a fraction.
    # The total is a hair larger, since such fractions may add up to a little more than it.
    options = {"bar_format": shape, "disable": not enabled, "leave": False}
    return tqdm(desc=description, total=total + 1e-6, **options, **pace)


class Part(NamedTuple):
    """A part of a progress bar. `update(1)` advances the bar by `share`."""

    bar: Any
    share: float

    def update(self, amount: float) -> None:
        self.bar.update(amount * self.share)
