"""The `sparsity` argument: one share for the whole mask, or one for each weight."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from hyperloss._core.errors import suggestion, warn
from hyperloss._core.inventory import Inventory
from hyperloss._core.selection import matches, matching
from hyperloss.pruning._limits import check_size

Sparsity = float | dict[str, float]


def with_density(sparsity: Sparsity, change: Callable[[float], float]) -> Sparsity:
    """`sparsity` after `change` has been applied to each of its densities."""
    if isinstance(sparsity, dict):
        return {name: 1 - change(1 - share) for name, share in sparsity.items()}
    return 1 - change(1 - sparsity)


def on_the_way(sparsity: Sparsity, progress: float) -> Sparsity:
    """From dense at a `progress` of 0 to `sparsity` at 1, geometrically."""
    return sparsity if progress == 1 else with_density(sparsity, lambda density: density**progress)


def as_list(sparsity: Any) -> tuple[list[Any], bool]:
    """What was given for each mask, and whether it came as a list."""
    given = sparsity.tolist() if hasattr(sparsity, "tolist") else sparsity
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given], False
    if not given:
        raise ValueError("sparsity is an empty list.")
    check_size("The number of sparsities", len(given), 1)
    return list(given), True


def read_sparsity(given: Any, names: Sequence[str], inventory: Inventory | None) -> Sparsity:
    """A checked number, or for a dict, the share of each of `names` that a key matches."""
    if not isinstance(given, Mapping):
        return _read_share(given, "sparsity")
    if not given:
        raise ValueError("sparsity is an empty dict.")
    shares: dict[str, float] = {}
    for key, value in given.items():
        if not isinstance(key, str):
            raise TypeError(f"sparsity must have names or globs as keys, but has {key!r}.")
        share = _read_share(value, f"sparsity[{key!r}]")
        found = matching(inventory, key) if inventory else [n for n in names if matches(n, key)]
        if not (matched := [name for name in found if name in names]):
            raise ValueError(
                f"sparsity has {key!r}, which matches no weight that may be pruned. "
                + suggestion(key, names)
            )
        if key != "*" and all(shares.get(name, share) != share for name in matched):
            warn(f"sparsity has {key!r}, which has no effect: the first match wins.", UserWarning)
        shares = dict.fromkeys(matched, share) | shares
    return {name: shares[name] for name in names if name in shares}


def _read_share(value: Any, what: str) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number such as 0.98, but got {value!r}.")
    if not 0 <= (share := float(value)) < 1:
        fix = f" For {share:g}%, pass {share / 100:g}." if 1 < share < 100 else ""
        raise ValueError(
            f"{what} is the share of weights to prune, from 0 to below 1, but got {value}.{fix}"
        )
    return share
