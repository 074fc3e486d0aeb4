"""What a checkpoint records of the weights, the data and the user's code, to know them again.

Code is known by what it computes, so that moving or renaming it does not matter.
"""

import math
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.inventory import copy_module
from hyperloss._core.masks import maskable
from hyperloss._distributed.digest import Digest
from hyperloss._engine import policy, structure
from hyperloss._training import hyperparameters
from hyperloss._training.batches import Batch, Stream, moved
from hyperloss._training.hyperparameters import Optimizers
from hyperloss.optim import Optimizer
from hyperloss.pruning._calls import forward_on
from hyperloss.pruning._generators import generators_restored
from hyperloss.pruning._scorer import Scorer

_CHUNK = 2**16
_SCHEDULE_STEPS = (*range(100), *(round(100 * 1.05**power) for power in range(150)))


class Fingerprints:
    """For each label, a weighted sum of every value that was added, with a tolerance.

    Unlike a `digest` it misses no entry, and unlike a checksum it allows for the rounding errors
    of another processor or number of threads.
    """

    def __init__(self) -> None:
        self._sums: dict[str, tuple[int, float, float]] = {}

    def add(self, label: str, value: Any, rounding: float = 1e-6) -> None:
        """`rounding` is the relative error that floating-point values may have."""
        if isinstance(value, str | Number):
            value = np.array(value if type(value) is float else zlib.crc32(ascii(value).encode()))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(value.copy())
        if not isinstance(value, Tensor) or value.is_nested or not _torch.is_ordinary(value):
            return
        flat = value.detach().resolve_conj().flatten()
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        rounding = rounding if flat.is_floating_point() else 1e-13
        count, total, error = self._sums.get(label, (0, 0.0, 0.0))
        for part in flat.split(_CHUNK):
            chunk = part.cpu().double().nan_to_num(0.5, 2, -2)
            total += (2 + math.cos(count)) / 2 * float(chunk @ _coefficients()[: len(chunk)])
            count, error = count + len(chunk), math.hypot(error, rounding * float(chunk.norm()))
        self._sums[label] = count, total, error

    def add_computed(self, label: str, value: Any) -> None:
        """A gradient or score. Its rounding errors are larger than those of stored values."""
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        self.add(label, value, torch.finfo(value.dtype if is_float else torch.float).eps ** 0.5)

    def digest(self) -> Digest:
        return {label: [f"{n} numbers", *numbers] for label, (n, *numbers) in self._sums.items()}


@cache
def _coefficients() -> Tensor:
    """Between 1 and 2 in size, in no regular order."""
    irregular = torch.arange(_CHUNK, dtype=torch.double, device="cpu").square().cos()
    return irregular + irregular.sign()


class FingerprintedStream(Stream):
    """A Stream that keeps its `first` batch, and the `fingerprints` of all that it has read."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fingerprints = Fingerprints()
        self.first: Batch | None = None

    def sample(self, most: int) -> list[Batch]:
        return list(map(self._noted, super().sample(most)))

    def _next(self) -> Batch:
        return self._noted(super()._next())

    def _noted(self, batch: Batch) -> Batch:
        self.first = batch if self.first is None else self.first
        for place, leaf in enumerate(structure.flatten(batch)[0]):
            self.fingerprints.add(f"item {place} of the batches", leaf)
        return batch


@contextmanager
def same_draws(scorer: Scorer) -> Iterator[None]:
    device = next(iter(scorer.weights.values())).device
    with generators_restored(), policy.seeded_generators(0, device):
        random.seed(0)
        np.random.seed(0)
        yield


def of_start(scorer: Scorer, optimizer: Optimizers, scores: Mapping[str, Tensor]) -> Digest:
    """A digest of all weights and buffers, the optimiser's code, and a user's `scores`."""
    found = Fingerprints()
    for name, tensor in scorer.inventory.tensors.items():
        found.add(f"the whole of the module's {name!r}", tensor)
    found.add("the list of trained parameters", str(sorted(scorer.weights.keys() - scorer.fixed)))
    with same_draws(scorer):
        for each in hyperparameters.each_of(optimizer):
            _add_optimizer(found, each)
    for score in scores.values():
        found.add_computed("the result of `method`", score)
    return found.digest()


def _add_optimizer(found: Fingerprints, optimizer: Optimizer) -> None:
    for name, value in hyperparameters.schedules_of(optimizer).items():
        what = "the learning rate's schedule" if name == "lr" else f"the schedule of {name}"
        for schedule in filter(callable, hyperparameters.leaves(value)):
            with suppress(Exception):  # A schedule need not be defined beyond its last step.
                for step in _SCHEDULE_STEPS:
                    found.add(what, schedule(step))
    if type(optimizer).update.__module__ != Optimizer.__module__:
        weight, state = _coefficients()[:16].view(4, 4).to(torch.get_default_dtype()), {}  # type: ignore[var-annotated]
        with suppress(Exception):  # Its hyper-parameters may fit only the real weights.
            for step in range(3):
                stepping = hyperparameters.at_step(optimizer, step)
                before, weight = weight, stepping.update(weight, weight.cos(), state, step + 1)
                found.add_computed("the optimizer's update", weight - before)


def of_loss(scorer: Scorer, batch: Batch, with_gradient: bool) -> Digest:
    """A digest of what the loss and the module compute on `batch`.

    They run on a copy with some weights halved, because all losses that compare a module with its
    own outputs agree at its own weights.
    """
    found, copy = Fingerprints(), copy_module(scorer.inventory.root)
    weights = [p for name, p in maskable(copy).parameters.items() if name in scorer.weights]
    with torch.no_grad():
        for weight in weights:
            if weight.ndim > 1 and weight.is_floating_point():
                weight[..., ::2] /= 2
    own = structure.map_tensors(Tensor.clone, moved(batch, weights[0].device))
    run = forward_on if scorer.loss_fn is None else scorer.loss_fn
    with same_draws(scorer), torch.set_grad_enabled(with_gradient):
        results = structure.flatten(run(copy, *own))[0]
        results = [x for x in results if isinstance(x, Tensor) and x.is_floating_point()]
        for result in results[: 1 if with_gradient else None]:
            rounding = min(100 * torch.finfo(result.dtype).eps, 1e-2)
            found.add("the result of loss_fn and the module", result, max(rounding, 1e-10))
        trained = [weight for weight in weights if weight.requires_grad]
        if with_gradient and trained and results and results[0].requires_grad:
            for gradient in torch.autograd.grad(results[0].sum(), trained, allow_unused=True):
                found.add_computed("the gradient of loss_fn", gradient)
    return found.digest()
