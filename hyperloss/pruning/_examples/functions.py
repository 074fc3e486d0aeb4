"""The user's `loss_fn` and `measure`, in the form in which the engine takes them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperloss._core.operations import tensors_in
from hyperloss._engine import LossFn, Target, structure, without_extra
from hyperloss._training.batches import Batch
from hyperloss.pruning._examples import batch_norm
from hyperloss.pruning._examples.batch_norm import Statistics
from hyperloss.pruning._generators import generators_restored


@dataclass(frozen=True)
class WeightedLoss:
    """The mean over a batch of each row's weight times its loss, and the updated statistics."""

    loss_fn: LossFn

    def __call__(
        self, model: nn.Module, weights: Tensor, statistics: Statistics, *rows: Any
    ) -> tuple[Tensor, Statistics]:
        statistics = dict(statistics)
        if statistics:
            with batch_norm.updating(model, statistics):
                losses = without_extra(self.loss_fn(model, *rows))
        else:  # The engine cannot guard code that adds hooks, so that runs only if it must.
            losses = without_extra(self.loss_fn(model, *rows))
        if not isinstance(losses, Tensor) or losses.numel() != len(weights):
            raise ValueError(
                f"loss_fn must give one loss for each of the batch's {len(weights)} rows, but gave "
                f'{_described(losses)}. Use reduction="none", and reduce any further axes.'
            )
        return (weights * losses.reshape(-1)).mean(), statistics


@dataclass(frozen=True)
class Measure:
    """The measure of one query, in eval mode, and whether it came with an axis for the batch."""

    measure: LossFn
    has_batch_axis: bool

    def __call__(
        self, model: nn.Module, statistics: Statistics, *query: Any
    ) -> tuple[Tensor, bool]:
        if not self.has_batch_axis:
            query = structure.map_tensors(lambda tensor: tensor[0], query)
        with batch_norm.depending_on(model, statistics):
            value = without_extra(self.measure(model.eval(), *query))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError(
                f"measure must give a tensor of one number, but gave {_described(value)}."
            )
        return value.reshape(()), value.ndim > 0


def _described(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


class Trial(NamedTuple):
    """What one call of each function has shown."""

    measure: Measure
    statistics: Statistics  # At the start, for the layers that training updates.
    functions: set[str]  # The names of torch's functions that the loss calls.
    step_bytes: int  # Of all their results, as an estimate of the work in a step.


class _Noting(TorchFunctionMode):
    def __init__(self) -> None:
        self.names, self.bytes = set[str](), 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if kwargs.get("training", True) and kwargs.get("p", 1):  # Dropout may be switched off.
            self.names.add(getattr(func, "__name__", "").strip("_"))
        self.bytes += sum(t.numel() * t.element_size() for t in tensors_in([result]))
        return result


def try_functions(
    module: nn.Module, loss: WeightedLoss, batch: Batch, measure: LossFn, queries: Iterable[Batch]
) -> Trial:
    """Call each on the module's own weights, so that a mistake shows before any training.

    The `batch` is the weights of some rows, and then those rows.
    """
    name, first = next(module.named_parameters())
    call = partial(Target(module, [first], backend="loop").loss, {name: first.detach()[None]})
    zeros, notes = batch_norm.zero_statistics(module), list[_Noting]()

    def noted_loss(model: nn.Module, *batch: Any) -> Any:
        notes.append(noting := _Noting())
        with noting:
            return loss(model, *batch)

    with generators_restored(), torch.enable_grad():
        _, after = call(noted_loss, batch[0], zeros, *batch[1:])
        found = _form_of(measure, call, queries)
    # The loss may switch a layer to train mode by itself.
    updated = {n: t for n, t in zeros.items() if module.get_submodule(n).training or after[n].any()}
    return Trial(found, updated, notes[-1].names, notes[-1].bytes)


def _form_of(measure: LossFn, call: Callable[..., Any], queries: Iterable[Batch]) -> Measure:
    """Whether it is written for a batch of one row or for a bare row. In doubt, it is refused."""
    batched, bare = Measure(measure, has_batch_axis=True), Measure(measure, has_batch_axis=False)
    for query in queries:
        try:
            with generators_restored():
                value, is_for_each_row = call(batched, {}, *query)
        except Exception as error:
            with suppress(Exception):
                call(bare, {}, *query)
                return bare
            error.add_note("measure was called on one query, as a batch of one row.")
            raise
        try:
            if is_for_each_row or torch.allclose(call(bare, {}, *query)[0], value, equal_nan=True):
                return batched
        except Exception:
            return batched
    raise ValueError(
        "measure gives one number for a batch of one row, and another for the bare row, so it is "
        "unclear which it is meant for. Write it for a batch, with a number for each row, as "
        "loss_fn is."
    )
