"""The loss convention: `loss_fn(model, *batch)` gives one number, or `(loss, extra)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

LossFn = Callable[..., Any]


class NotAScalar(ValueError, TypeError):
    """A `loss_fn` returned the wrong type or the wrong shape."""


@dataclass(frozen=True, eq=False)
class Supervised:
    criterion: Callable[[Any, Any], Tensor]

    def __call__(self, model: nn.Module, *batch: Any) -> Tensor:
        if len(batch) != 2:
            raise TypeError(
                f"A supervised loss takes a batch of two items, (x, y), but got {len(batch)}. "
                "A list of batches is `[(x, y)]`, and a step is `step(x, y)`. For batches of "
                "another form, write your own `loss_fn(model, *batch)`."
            )
        return self.criterion(model(batch[0]), batch[1])


def supervised(criterion: Callable[[Any, Any], Tensor]) -> LossFn:
    """The `loss_fn(model, x, y)` that returns `criterion(model(x), y)`.

    >>> loss_fn = hl.supervised(F.cross_entropy)
    """
    if isinstance(criterion, type) or not callable(criterion):
        raise TypeError(
            "supervised takes a criterion such as `F.mse_loss` or `nn.MSELoss()`, "
            f"but got {criterion!r}."
        )
    return Supervised(criterion)


def check_function(fn: object, argument: str) -> None:
    if not callable(fn):
        raise TypeError(
            f"{argument} must be a function of (model, *args), but got {type(fn).__name__}."
        )
    if getattr(fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        name = getattr(fn, "__name__", type(fn).__name__)
        raise TypeError(
            f"{argument} is called with the model first, but {name} is a criterion of "
            "(output, y). Wrap it in `hyperloss.supervised(...)`."
        )


def as_loss(result: object) -> Any:
    """What a `loss_fn` returned, checked. The loss is then the first of its leaves."""
    if isinstance(result, tuple) and len(result) == 2:
        return _as_scalar(result[0]), result[1]
    return _as_scalar(result)


def without_extra(result: Any) -> Tensor:
    """The K losses among what a `loss_fn` gave."""
    return result[0] if isinstance(result, tuple) else result


def _as_scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        fix = "For other results, return a pair `(loss, extra)`, or use `map`."
        fix = "Drop `.item()`." if isinstance(loss, float) else fix
        raise NotAScalar(
            f"loss_fn must return a scalar tensor, but got {type(loss).__name__}. {fix}"
        )
    if loss.numel() != 1:
        raise NotAScalar(
            f"loss_fn must return a scalar, but got shape {list(loss.shape)}. "
            "Reduce it with `.mean()` or `.sum()`, or use `map`."
        )
    return loss.reshape(()) if loss.ndim else loss
