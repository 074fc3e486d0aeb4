"""One recording for any batch length.

If three records differ only in sizes that are linear in one length, the tape, the graph and the
native kernels for another length follow from them. The code is still checked against that tape, so
a branch of its own on the length is noticed. torch's shapes are vouched for in other ways:

- Between two recorded lengths, a size that only grows, and is on the line at both, is on it too.
- Beyond the longest, the graph is translated for a still greater length, which checks each shape.
  But `x[:128]` leaves no operator while it takes everything. So the lengths stop at the next fixed
  size or integer on the tape, where a shape could bend.
- A length below the shortest is recorded.

This does not cover attention or a recurrent layer over a sequence whose length changes, nor
convolutions and pooling, whose native kernels round some sizes. Each shape is then recorded apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._engine.backends import cpu
from hyperloss._engine.backends.cpu.any_length import fit_kernel
from hyperloss._engine.backends.program import Program
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.plan import Programs
from hyperloss._engine.trace.affine import Fit, Instance, Maker, require
from hyperloss._engine.trace.tape import Record, Tapes

# Of one set's activations. With more, a kernel of its own gains by taking its samples in blocks.
_MOST_BYTES = 2**22


class _Line(NamedTuple):
    path: tuple[int, ...]  # To the length, within a key.
    key: Maker
    record: Maker
    known: list[tuple[Any, Tapes]]  # What it was made from.
    lengths: range


class AnyLength:
    """Derives the tapes of one function for new lengths. A key is a call's `record_key`."""

    def __init__(self) -> None:
        self._recent: list[tuple[Any, Tapes]] = []
        self._line: _Line | None = None

    def note(self, key: Any, tapes: Tapes) -> None:
        """Remember tapes that are about to be recorded. The last three may lie on a line."""
        self._recent = [*self._recent[-2:], (key, tapes)]

    def forget(self) -> None:
        """Drop the line, because the code did not follow a tape that was derived from it."""
        self._line = None

    def tapes_for(self, key: Any) -> Tapes | None:
        try:
            line = self._updated_line()
            length = _at(key, line.path) if line else 0
            if not (line and length in line.lengths and line.key(Instance(length)) == key):
                return None
            record = line.record(Instance(length))
        except (Unsupported, Exception) as error:
            _torch.raise_hidden_interrupt(error)
            self._line, self._recent = None, []
            return None
        if record.bytes > _MOST_BYTES:  # And so will any longer one.
            self._line = line._replace(lengths=range(line.lengths.start, length))
            return None
        (tapes := replace(line.known[0][1])).start_over()
        tapes.add(record)
        return tapes

    def _updated_line(self) -> _Line | None:
        recent, line = [pair for pair in self._recent if pair[1].latest], self._line
        if line is None and len(recent) == 3:
            self._recent, self._line = [], _line(recent)
        elif line is not None and recent:
            self._recent = []
            for pair in recent:  # The line may hold for more lengths than was known.
                if (wider := _widened(line, pair)) is not None:
                    self._line = line = wider
        return self._line


def _line(known: list[tuple[Any, Tapes]]) -> _Line:
    keys, records = [key for key, _ in known], [tapes.latest for _, tapes in known]
    path = min(_differences(keys[0], keys[1]))[1]
    fit = Fit([_at(key, path) for key in keys], _SPECIAL)
    key, record = fit(keys), fit(records)
    require(min(fit.lengths) > 1 and len({tapes.precautions for _, tapes in known}) == 1)
    assert key is not None and record is not None
    return _Line(path, key, record, known, _vouched_for(fit.lengths, records))


def _widened(line: _Line, pair: tuple[Any, Tapes]) -> _Line | None:
    keys, tapes = zip(pair, *line.known[:2], strict=True)
    records = [each.latest for each in tapes]
    try:
        fit = Fit([_at(key, line.path) for key in keys])
        fit([(key, r.steps, r.graph, r.constants) for key, r in zip(keys, records, strict=True)])
    except (Unsupported, ZeroDivisionError, TypeError):
        return None
    more = _vouched_for(fit.lengths, records)
    lengths = range(max(min(more.start, line.lengths.start), 2), max(more.stop, line.lengths.stop))
    return line._replace(lengths=lengths)


def _vouched_for(lengths: Sequence[int], records: Sequence[Any]) -> range:
    constant = set.intersection(*({*_integers(record.steps)} for record in records))
    bounds = [bound for bound in map(abs, constant) if bound >= max(lengths)]
    return range(min(lengths), min(bounds, default=2**31) + 1)


def _integers(description: Any) -> Iterator[int]:
    """The integer arguments of the torch calls on a tape, and the sizes of their tensors."""
    if isinstance(description, Tensor | torch.Size):
        yield from getattr(description, "shape", description)
    elif isinstance(description, list | tuple | dict) and description:
        parts = [*description.values()] if isinstance(description, dict) else description
        yield from parts[1:] if parts[0] is int else ()
        for part in parts:
            yield from _integers(part)


def _differences(a: Any, b: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[int, Any]]:
    """By how much, and where, the integers in two keys differ."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        for i, pair in enumerate(zip(a, b, strict=False)):
            yield from _differences(*pair, (*path, i))
    elif type(a) is type(b) is int and a != b:
        yield abs(a - b), path


def _at(key: Any, path: tuple[int, ...]) -> Any:
    for i in path:
        key = key[i] if isinstance(key, tuple) and i < len(key) else None
    return key if type(key) is int else 0


def _with_caches(fit: Fit, items: Sequence[Any], names: list[str], cache: str) -> Maker:
    """Fit the attributes in `names`, and those entries of the `cache` dict that all three have."""
    tables = [getattr(item, cache) for item in items]
    keys = [key for key in tables[0] if all(key in table for table in tables)]
    require(keys or cache == "derivatives")
    own = fit.attributes(items, names)
    built = [(key, fit([table[key] for table in tables])) for key in keys]
    require(own)

    def made(at: Instance) -> Any:
        new = own(at)  # type: ignore[misc]
        setattr(new, cache, {key: make(at) if make else tables[0][key] for key, make in built})
        return new

    return made


def _record(fit: Fit, records: Sequence[Record]) -> Maker:
    names = "steps graph requests differentiable constants lifted changing hoisted".split()  # noqa: SIM905
    return _with_caches(fit, [*map(replace, records)], names, "programs")  # Without cached sizes.


def _programs(fit: Fit, items: Sequence[Programs]) -> Maker:
    has_forward = all(programs.built_forward for programs in items)
    made = _with_caches(fit, items, ["computation", *["built_forward"] * has_forward], "prepared")
    require(has_forward or not items[0].built_forward)
    return made


_SPECIAL = {
    Record: _record,
    Programs: _programs,
    Program: lambda fit, items: _with_caches(
        fit, items, ["fn", "outputs", "summed", "kernel"], "derivatives"
    ),
    cpu.Kernel: fit_kernel,
}
