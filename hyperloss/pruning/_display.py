"""The tables and bar charts of summaries."""

from collections.abc import Sequence
from typing import Any


def as_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    return "\n".join(line.rstrip() for line in lines)


def share_bars(counts: Sequence[tuple[str, int, int]], title: str, ax: Any) -> Any:
    """A bar for each (name, kept, total), on these matplotlib axes or on new ones."""
    if ax is None:
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError("This needs the `plot` extra: `pip install matplotlib`.") from error
        ax = plt.subplots(figsize=(7, 1.2 + 0.3 * len(counts)), layout="constrained")[1]
    shares = [100 * kept / total if total else 100 for _, kept, total in counts]
    bars = ax.barh(range(len(counts)), shares, tick_label=[name for name, _, _ in counts])
    ax.bar_label(bars, [f"{kept:,} of {total:,}" for _, kept, total in counts], padding=3)
    ax.set(xlabel="kept (%)", xlim=(0, 1.35 * max([*shares, 1e-3])))
    ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(100, ax.get_xlim()[1])])
    ax.set_title(title)
    ax.yaxis.set_inverted(True)
    return ax
