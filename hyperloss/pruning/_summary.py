"""How much of each layer a mask keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hyperloss._core.masks import check_plain
from hyperloss.pruning._display import as_table, share_bars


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
        rows = [("parameter", "kept", "total", "sparsity", "")] + [
            (
                name,
                f"{kept:,}",
                f"{total:,}",
                f"{_sparsity(kept, total):.2%}",
                "" if kept else "emptied",
            )
            for name, kept, total in counts
        ]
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
