"""Numbers of bytes, as people write them."""

import re
from numbers import Real

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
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
