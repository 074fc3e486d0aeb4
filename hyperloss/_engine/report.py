"""Plans and sizes, in words."""

import re
from numbers import Real

import torch

from hyperloss._engine import tiling
from hyperloss._engine.job import Job
from hyperloss._engine.plan import Plan
from hyperloss._errors import listing

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}

_BACKWARD = {
    "keep": "ordinary autograd; activations are kept until then",
    "eager": "each tile's gradient is taken at once, and its activations are freed",
    "fused": "taken at once, in the kernel; a second derivative runs under vmap",
    "recompute": "each tile runs again, with the same draws, to stay under memory_limit",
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


def describe(job: Job, plan: Plan) -> str:
    """The text of `Target.explain`."""
    strategy = tiling.choose_strategy(job, plan)
    name = type(job.inventory.root).__name__
    title = f"{name} at K = {job.count}, P = {job.layout.size:,}, on {job.device}"
    backward = "  backward: " + (
        _BACKWARD[strategy] if torch.is_grad_enabled() else "none; gradients are off"
    )
    if strategy == "fused":
        return f"{title}\n  runs:     in the fused kernel for dense chains\n{backward}"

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
        backward,
    ]
    if plan.chain is not None:
        lines.append(f"  kernel:   not used, because {tiling.why_not_fused(job, plan)}")
    if plan.private:
        lines.append(f"  copies:   {listing(sorted(plan.private))}, which the code writes to")
    if plan.obstacle:
        lines.append(f"  obstacle: {plan.obstacle}")
    return "\n".join(lines)
