"""Progress bars."""

from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int, enabled: bool) -> Any:
    """A bar that appears only once the work has lasted two seconds."""
    return tqdm(desc=description, total=total, disable=not enabled, delay=2, leave=False)
