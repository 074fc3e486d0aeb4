"""Which positions of an image each result of a convolution, pooling or resampling reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Phase(NamedTuple):
    """Every `step`th pixel of a row from `first` on, with zeros on either side."""

    first: int
    step: int
    length: int
    before: int
    after: int


class Tap(NamedTuple):
    """What one of a kernel's weights multiplies, for a run of results."""

    weight: int
    start: int  # In the packed row, for the first result.
    inside: range  # The results for which it is not padding.


class Slide(NamedTuple):
    """How a convolution's kernel moves along one axis of the source.

    Along a row, the kernels need consecutive results to read consecutive pixels. So with a stride,
    the source is packed as one phase after another. If it is transposed, the result is instead.
    """

    source: int
    result: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    transposed: bool

    @property
    def packed_result(self) -> int:
        return -(-self.result // self.stride) * self.stride if self.transposed else self.result

    def reads(self, result: int) -> list[tuple[int, int]]:
        """Each weight that this result uses, and the position in the source that it multiplies."""
        return [(weight, at) for weight, at in self._reads(result) if 0 <= at < self.source]

    def packing(self) -> tuple[list[Phase], list[list[Tap]]]:
        """The parts of a packed row of the source, and the taps for each phase of the result."""
        runs, step = (self.stride, 1) if self.transposed else (1, self.stride)
        length, phases, end = self.packed_result // runs, [], 0
        taps: list[list[Tap]] = [[] for _ in range(runs)]
        reads = [(run, w, *divmod(at, step)) for run in range(runs) for w, at in self._reads(run)]
        for first in range(step):
            size = len(range(first, self.source, step))
            own = [
                (run, weight, shift, inside)
                for run, weight, shift, phase in reads
                if phase == first and (inside := range(max(-shift, 0), min(size - shift, length)))
            ]
            if shifts := [shift for _, _, shift, _ in own]:
                before, after = max(-min(shifts), 0), max(max(shifts) + length - size, 0)
                phases.append(Phase(first, step, size, before, after))
                for run, weight, shift, inside in own:
                    taps[run].append(Tap(weight, end + before + shift, inside))
                end += before + size + after
        return phases, taps

    def _reads(self, result: int) -> list[tuple[int, int]]:
        shifts = enumerate(k * self.dilation - self.padding for k in range(self.kernel))
        if not self.transposed:
            return [(weight, result * self.stride + shift) for weight, shift in shifts]
        found = ((weight, *divmod(result - shift, self.stride)) for weight, shift in shifts)
        return [(weight, at) for weight, at, rest in found if not rest]


Slides = tuple[Slide, Slide]  # Along the height and the width.


class Windows(NamedTuple):
    """For each result along an axis, the positions that it reads, with a weight for each."""

    members: tuple[tuple[tuple[int, float], ...], ...]
    source: int  # The length of the axis that they read.

    @classmethod
    def of(cls, members: Iterable[Iterable[tuple[int, float]]], source: int) -> "Windows":
        return cls(tuple(map(tuple, members)), source)

    @classmethod
    def boxes(cls, axes: Sequence[Sequence[Sequence[int]]], sizes: Sequence[int]) -> "Windows":
        """Over a flattened image, given the positions of each window along each of its axes."""
        boxes, source = [[0]], 1
        for windows, size in zip(axes, sizes, strict=True):
            boxes = [[at * size + i for at in box for i in w] for box in boxes for w in windows]
            source *= size
        return cls.of(([(at, 1.0) for at in box] for box in boxes), source)

    def transposed(self) -> "Windows":
        """For each position, the results that read it."""
        readers: list[list[tuple[int, float]]] = [[] for _ in range(self.source)]
        for result, window in enumerate(self.members):
            for at, weight in window:
                readers[at].append((result, weight))
        return Windows.of(readers, len(self.members))
