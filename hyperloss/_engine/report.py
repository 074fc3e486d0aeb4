"""Plans and sizes, in words."""

import re
from numbers import Real

import torch

from hyperloss._core.errors import listing
from hyperloss._engine.call import Job
from hyperloss._engine.executors import tiled
from hyperloss._engine.executors.tile_plan import Plan
from hyperloss._engine.fused import route

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}

_BACKWARD = {
    "keep": "ordinary autograd; activations are kept until then",
    "eager": "each tile's gradient is taken at once, and its activations are freed",
    "fused": "taken at once, in the kernel; a second derivative uses torch's operations",
    "fused outputs": "the kernel runs again; a second derivative uses torch's operations",
    "recompute": "each tile runs again, with the same draws, to save memory",
}


def parse_bytes(limit: float | str | None) -> int | None:
    """`memory_limit` as a number of bytes."""
    if limit is None:
        return None
    wanted = f'memory_limit must be a number of bytes or a size such as "2GB", but got {limit!r}.'
    if isinstance(limit, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", limit.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError(wanted)
        limit = float(match[1]) * _UNITS[match[2]]
    elif isinstance(limit, bool) or not isinstance(limit, Real):
        raise TypeError(wanted)
    if not limit >= 1:
        raise ValueError(wanted)
    return None if limit == float("inf") else int(limit)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            break
        size /= 1000 if unit != "GB" else 1
    return f"{size:.3g} {unit}"


def describe(job: Job, plan: Plan, compiling: str | None) -> str:
    """The text of `Target.explain`. `compiling` says how compiling goes, if it was asked for."""
    name = type(job.inventory.root).__name__
    title = f"{name} at K = {job.count}, P = {job.layout.size:,}, on {job.device}"
    hindrance = route.hindrance(plan.fusion, job.count, plan.limit)
    if isinstance(plan.fusion, route.Fusion) and hindrance is None:
        rest = ", and what follows them under vmap" if plan.fusion.output_bytes else ""
        backward = _backward("fused" if plan.fusion.has_loss else "fused outputs")
        return f"{title}\n  runs:     in the fused kernel for dense chains{rest}\n{backward}"

    tiles = plan.tiles(job.count)
    if plan.batched(tiles[0]):
        how = f"vmap, in {len(tiles)} tile{'s' * (len(tiles) > 1)} of {len(tiles[0])} sets"
    else:
        how = "set by set"
    reason = "all sets fit at once" if len(tiles) == 1 and not plan.obstacle else plan.reason
    shared = f", and {format_bytes(plan.shared_bytes)} shared" if plan.shared_bytes else ""
    lines = [
        title,
        f"  runs:     {how} ({reason})",
        f"  memory:   up to {format_bytes(plan.set_bytes)} a set{shared}",
        _backward(tiled.choose_strategy(job, plan)),
    ]
    if compiling:
        lines.append(f"  compile:  {compiling}")
    if hindrance:
        lines.append(f"  kernel:   not used, because {hindrance}")
    compact = [name for name, form in job.compact.items() if form.parts()]
    if copied := sorted(plan.private.difference(compact)):
        lines.append(f"  copies:   {listing(copied)}, which the code writes to")
    if factored := [name for name in compact if name not in plan.private]:
        lines.append(f"  factored: {listing(factored)}")
    if built := [name for name in compact if name in plan.private]:
        lines.append(f"  built:    {listing(built)}, because the code needs the whole weight")
    if plan.obstacle:
        lines.append(f"  obstacle: {plan.obstacle}")
    return "\n".join(lines)


def _backward(strategy: str) -> str:
    how = _BACKWARD[strategy] if torch.is_grad_enabled() else "none; gradients are off"
    return f"  backward: {how}"
