"""Ridge regression for the change in a layer's weights, from sums over rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hyperloss._engine import matmul

_RIDGES = tuple(10 ** (-n / 2) for n in range(-2, 11))  # Relative to an input's mean square.
_JUDGES = 128  # So many rows of weights choose the ridge.
_BLOCK = 512  # The rows, and the columns of a Gram matrix, that are multiplied at a time.
_ITERATIONS = 5  # Of conjugate gradients, for each ridge.
_LARGEST_CHANGE = 4.0  # Of a row of weights, relative to the dense row.


class Gram:
    """XᵀX, and YᵀX if there is a Y, added up over batches of rows."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, ...]] = []  # Products of few rows would be slow.
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, *y: Tensor) -> None:
        self._waiting.append((x, *y))
        if sum(len(batch[0]) for batch in self._waiting) >= _BLOCK:
            # Always so many rows, since oneDNN keeps the code that it compiles for each shape.
            *blocks, rest = zip(*(t.tensor_split(_ends(t)) for t in self._joined()), strict=True)
            self._waiting = [tuple(t.clone() for t in rest)]
            for block in blocks:
                self._multiply(block, matmul.product)

    def sums(self) -> list[Tensor]:
        """The finished sums. No more rows can be added afterwards."""
        self._multiply(self._joined(), torch.mm)
        (lower, *others), self._sums, self._waiting = self._sums, [], []
        return [lower.tril_().add_(lower.tril(-1).T), *others]

    def _joined(self) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*self._waiting, strict=True)]

    def _multiply(
        self, rows: Sequence[Tensor], product: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        x, *y = (each.T.contiguous() for each in rows)
        self._sums = self._sums or [x.new_zeros(len(each), len(x)) for each in (x, *y)]
        for start in range(0, len(x), _BLOCK):  # Only the lower triangle.
            stop = start + _BLOCK
            self._sums[0][start:stop, :stop] += product(x[start:stop], x[:stop].T)
        for total, each in zip(self._sums[1:], y, strict=True):
            total += product(each, x.T)


def _ends(rows: Tensor) -> list[int]:
    return [*range(_BLOCK, len(rows) + 1, _BLOCK)]


def penalties(gram: Tensor) -> Tensor:
    """What a ridge of 1 adds to the diagonal. An input that is seldom active gets more."""
    squares = gram.diagonal()
    typical = squares[squares > 0].median().nan_to_num(1) if squares.any() else 1
    return (squares + typical) / 2


class Regression:
    """Finds the change that brings `x @ change.T` nearest to some errors.

    About an eighth of the rows are held out to choose the ridge, and then join the others.
    """

    def __init__(self) -> None:
        self._grams, self.count = [Gram(), Gram()], 0

    def add(self, x: Tensor, errors: Tensor) -> None:
        places = torch.arange(self.count, self.count + len(x), device=x.device)
        # Neighbouring rows are alike, so they are held out in runs, which grow with their number.
        is_held = torch.where(places < 64, places % 4 == 1, (places.sqrt() / 2).long() % 8 == 7)
        self.count += len(x)
        for gram, own in zip(self._grams, (~is_held, is_held), strict=True):
            gram.add(x[own], errors[own])

    def solve(self, free: Tensor, dense: Tensor) -> Tensor:
        """The change, which is zero where `free` is False.

        Args:
            dense: The dense weights, which limit the size of the change.
        """
        (gram, products), (held, held_products) = (each.sums() for each in self._grams)
        if not all(each.sum().isfinite() for each in (gram, held, products, held_products)):
            raise ValueError("The module's activations on these batches are not finite.")
        penalty, judges = penalties(gram), slice(None, None, max(len(products) // _JUDGES, 1))
        change, ridge, lowest = torch.zeros_like(products[judges]), None, 0.0
        for smaller in _RIDGES:
            other = solved(gram, products[judges], smaller * penalty, free[judges], change)
            error = float(((other @ held - 2 * held_products[judges]) * other).sum())
            if error < lowest:
                change, ridge, lowest = other, smaller, error
            elif ridge is not None:
                break
        change = torch.zeros_like(products)
        ridge = 1.0 if self.count == 1 else ridge
        if ridge is None:
            return change
        gram += held
        del held
        change = solved(gram, products + held_products, ridge * penalty, free, change, 8)
        # A branch with a tiny gain would need huge weights to undo the errors of the stream.
        sizes = [(each.square() @ gram.diagonal()).sqrt() for each in (dense, change)]
        return change * (_LARGEST_CHANGE * sizes[0] / sizes[1]).nan_to_num(1).clamp(max=1)[:, None]


def solved(
    gram: Tensor, products: Tensor, ridge: Tensor, free: Tensor, start: Tensor, effort: int = 1
) -> Tensor:
    """Solve by Cholesky if all rows have the same free entries, or else by conjugate gradients."""
    columns = free.any(0, keepdim=True)
    if (free == columns)[free.any(1)].all():
        system = gram * columns
        system.mul_(columns.T).diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        del system
        return start if failed else torch.cholesky_solve((products * free).T, factor).T

    def times(rows: Tensor) -> Tensor:
        return matmul.product(rows, gram).addcmul_(rows, ridge).mul_(free)

    diagonal, solution = gram.diagonal() + ridge, start.clone()
    residual = products * free - times(solution)
    direction = residual / diagonal
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(effort * _ITERATIONS):
        image = times(direction)
        step = (size / (direction * image).sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        solution.addcmul_(direction, step)
        residual.addcmul_(image, -step)
        before, size = size, (residual.square() / diagonal).sum(1, keepdim=True)
        direction = residual / diagonal + direction * (size / before).nan_to_num(0, 0, 0)
    return solution
