"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int, enabled: bool) -> Any:
    """A bar that appears only once the work has lasted two seconds.

    A log file keeps every redraw, so there it appears after a minute, and is redrawn once a minute.
    """
    is_live = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    pace = {"delay": 2} if is_live else dict.fromkeys(["delay", "mininterval", "maxinterval"], 60)
    return tqdm(desc=description, total=total, disable=not enabled, leave=False, **pace)
