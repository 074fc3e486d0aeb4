"""How the module is called on a loader's batches."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.errors import BatchingError, BatchingWarning
from hyperloss._core.inventory import unwrapped
from hyperloss._editing.resize.borrowing import borrow_for
from hyperloss._editing.resize.example import Example
from hyperloss._engine import LossFn, Target, check_function, policy, without_extra
from hyperloss._training.batches import NO_BATCHES, Batch, moved, read_batches


def forward_on(module: nn.Module, first: Any, *others: Any) -> Any:
    """In place of a `loss_fn`: the module on as many items of a batch as its forward requires.

    A first item that is a dict gives keyword arguments.
    """
    if isinstance(first, Mapping):
        return module(**first)
    required = 1
    with suppress(ValueError):  # A scripted forward has no signature.
        parameters = inspect.signature(module.forward).parameters.values()
        required = sum(
            p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters
        )
    return module(first, *others[: max(required - 1, 0)])


class _Called(Exception):
    pass


def examples_in(
    module: nn.Module, loader: Iterable[Any], loss_fn: LossFn | None
) -> Iterator[Example]:
    """The arguments of the module's first call on each batch of one pass over the loader."""
    if loss_fn is not None:
        check_function(loss_fn, "loss_fn")
    run: Any = loss_fn or forward_on
    examples, device, copy = list[Example](), device_of(module), None

    def stop(layer: nn.Module, args: Any, kwargs: Any) -> None:
        # A loader may fill the same tensors again for its next batch.
        examples.append(Example.of(layer, args, kwargs).cloned())
        raise _Called

    def call(copy: nn.Module, batch: Batch) -> None:
        hook = copy.register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
        with hook, suppress(_Called), torch.no_grad():
            run(copy, *moved(batch, device))

    for batch in read_batches(loader, "loader"):
        if copy is None:
            copy = borrow_for(unwrapped(module), lambda each: call(each, batch))  # noqa: B023
        else:
            call(copy, batch)
        if not examples:
            raise ValueError(
                "Groups are found from the module's forward, but loss_fn never calls `model(...)`. "
                "If it calls another method or a submodule, wrap that in a module of your own."
            )
        yield examples.pop()
        examples.clear()
    if copy is None:
        raise ValueError(NO_BATCHES)


def losses_of(module: nn.Module, select: list[Any]) -> Callable[..., Tensor]:
    """`Target.loss` for a job too short for recording to pay, without warnings about batching."""
    targets = [Target(module, select, randomness="same", backend=b) for b in ("vmap", "loop")]

    def losses(*arguments: Any) -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", BatchingWarning)
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                return without_extra(targets[0].loss(*arguments))
            except BatchingError:
                del targets[:-1]
                return without_extra(targets[0].loss(*arguments))

    return losses


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Turn off the caller's inference mode, gradients and autocast, for work on private copies."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def seeded(seed: int | None, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else policy.seeded_generators(seed, device)
