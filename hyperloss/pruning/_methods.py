"""The methods of `find_mask`, by name, with their defaults."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hyperloss._core.errors import listing, suggestion
from hyperloss._core.numerics import is_continuous
from hyperloss.optim import SGD, Optimizer
from hyperloss.pruning import _criteria
from hyperloss.pruning._criteria import ByCriterion, Score
from hyperloss.pruning._gradual import GradualMagnitude, IterativeMagnitude, Movement
from hyperloss.pruning._problem import Method, Problem
from hyperloss.pruning._search import Search
from hyperloss.pruning._wanda import wanda

# Weight decay shrinks the weights that the loss does not need, which is how pruning tells them.
_TRAINING = SGD(0.05, momentum=0.9, weight_decay=2e-3)


class Recipe(NamedTuple):
    make: Callable[[Problem], Method]
    rounds: int = 1
    optimizer: Optimizer = SGD(0.1)
    steps: int = 3
    pattern: str = "global"
    uses_loss: bool = True
    takes_effort: bool = False


def _by(criterion: Callable[[Problem], Score], regrow: bool = False) -> Callable[[Problem], Method]:
    return partial(ByCriterion, criterion, regrow)


METHODS = {
    "search": Recipe(Search, 60, _TRAINING, steps=0, takes_effort=True),
    "gmp": Recipe(GradualMagnitude, 60, _TRAINING, takes_effort=True),
    "imp": Recipe(IterativeMagnitude, 15, _TRAINING, takes_effort=True),
    "movement": Recipe(Movement, 240, _TRAINING, takes_effort=True),
    "wanda": Recipe(_by(wanda), pattern="row", uses_loss=False, takes_effort=True),
    "prospr": Recipe(_by(partial(_criteria.saliency, lookahead=True), regrow=True)),
    "snip": Recipe(_by(_criteria.saliency)),
    "grasp": Recipe(_by(_criteria.grasp)),
    "synflow": Recipe(_by(_criteria.synflow), 100, uses_loss=False),
    "force": Recipe(_by(_criteria.saliency, regrow=True), 60),
    "iterative_snip": Recipe(_by(_criteria.saliency), 60),
    "magnitude": Recipe(_by(_criteria.magnitude), uses_loss=False),
    "random": Recipe(_by(_criteria.random), uses_loss=False),
}
_FOR_REAL_WEIGHTS = ("movement", "wanda", "grasp", "synflow")
_BY_GRADIENT = ("prospr", "snip", "grasp", "synflow", "force", "iterative_snip")


def check_weights(method: Any, weights: Mapping[str, Tensor]) -> None:
    if method in _FOR_REAL_WEIGHTS and (names := [n for n, w in weights.items() if w.is_complex()]):
        others = [name for name in METHODS if name not in _FOR_REAL_WEIGHTS]
        raise TypeError(
            f"{method!r} prunes real weights, but {listing(names)} is complex. "
            f"Leave it out with `exclude`, or use {listing(others, len(others))}."
        )
    if method in _BY_GRADIENT and (names := [n for n in weights if not is_continuous(weights[n])]):
        raise TypeError(
            f"{method!r} ranks weights by their gradients, but {listing(names)} holds integers. "
            'Leave it out with `exclude`, or use "magnitude".'
        )


def recipe_for(method: Any, loader: Any) -> Recipe:
    if callable(method):
        return Recipe(_by(partial(_criteria.by_user, method, loader)), uses_loss=False)
    if method == "fisher":
        raise ValueError('"fisher" is for pattern="groups". For single weights, use "snip".')
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"There is no method {method!r}. {suggestion(method, METHODS)}")
    return METHODS[method]
