"""How much of each layer a mask keeps, and the tables and bar charts that show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hyperloss._core.masks import check_plain


@dataclass(frozen=True, repr=False)
class Summary:
    """The counts of a mask, by parameter name. It prints as a table.

    Attributes:
        kept: The number of entries that are not zero.
        total: The number of entries.
    """

    kept: dict[str, int]
    total: dict[str, int]

    @property
    def sparsity(self) -> float:
        """The share of all entries that is pruned."""
        return _sparsity(sum(self.kept.values()), sum(self.total.values()))

    def __repr__(self) -> str:
        counts = [(name, kept, self.total[name]) for name, kept in self.kept.items()]
        counts.append(("all", sum(self.kept.values()), sum(self.total.values())))
        rows = [("parameter", "kept", "total", "sparsity", "")]
        for name, kept, total in counts:
            note = "" if kept else "emptied"
            rows.append((name, f"{kept:,}", f"{total:,}", f"{_sparsity(kept, total):.2%}", note))
        return as_table(rows)

    def plot(self, ax: Any = None) -> Any:
        """Draw the share that each parameter keeps, and return the matplotlib axes."""
        counts = [(name, kept, self.total[name]) for name, kept in self.kept.items()]
        return share_bars(counts, f"{self.sparsity:.2%} sparse", ax)


def _sparsity(kept: int, total: int) -> float:
    return 1 - kept / total if total else 0.0


def summarize(mask: Mapping[str, Tensor]) -> Summary:
    """Count what `mask` keeps of each parameter.

    >>> hl.pruning.summarize({"fc.weight": torch.eye(4, dtype=torch.bool)})
    parameter  kept  total  sparsity
    fc.weight     4     16    75.00%
    all           4     16    75.00%
    """
    check_plain(mask)
    kept = {name: int(value.count_nonzero()) for name, value in mask.items()}
    return Summary(kept, {name: value.numel() for name, value in mask.items()})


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
