"""`Trainer`: K models in training, one step at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import MasksLike
from hyperloss._core.sets import SetsLike
from hyperloss._core.stored import from_stored
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Distributed
from hyperloss._engine import LossFn, Seed, Target, distribution_of, evaluator_of, policy
from hyperloss._training import hyperparameters, saving
from hyperloss._training.current import CurrentRun
from hyperloss._training.handout import Handout
from hyperloss._training.run import Options, Run
from hyperloss._training.starting import check_step_options, read_start, start_run
from hyperloss._training.state import copy_of
from hyperloss._training.user_update import Transform
from hyperloss.optim import Optimizer


class Trainer:
    """Trains K sets at once, each as `torch.optim` would train its own copy of the module.

    With gradients on, the steps since the start or the last `detach` are differentiable, as in
    `unroll`. After 32 of them, or as few as 8 if the sets are large, their graph is dropped, and a
    backward through them raises. From then on, as always under `torch.no_grad()`, this is plain
    training of K models, in place and in constant memory.

    >>> target = hl.Target(nn.Linear(1, 1, bias=False))
    >>> optimizer = hl.optim.SGD(lr=torch.tensor([0.1, 0.5]))
    >>> run = hl.Trainer(target, torch.zeros(2, 1), hl.supervised(F.mse_loss), optimizer)
    >>> for _ in range(2):
    ...     losses = run.step(torch.ones(1), torch.ones(1))
    >>> losses
    tensor([0.6400, 0.0000])

    Args:
        target: The module. Only its selected parameters are trained. Without a `select`, those
            with `requires_grad=False` are left alone, unless all are frozen.
        sets: Where each member starts. They are copied, and left as they are. Of a weight from
            `low_rank` or `scaled`, the factors or gates are trained, and the base stays shared.
        loss_fn: `loss_fn(model, *batch)`, a scalar or `(loss, extra)`.
        optimizer: One from `hyperloss.optim`, or a subclass of `Optimizer`.
        masks: K masks, to train sparse networks: they multiply the starting sets and every
            gradient, or a factored weight as a whole.
        first_order: Treat the steps as constants, so that the derivative of later sets in the
            starting ones is the identity. This needs no second derivatives.
        checkpoint: Keep no activations, and repeat each step during backward. The gradients are
            the same.
        clip_norm: Clip each member's gradients to this total norm, as `clip_grad_norm_` does. It is
            a number, a scalar or `[K]`.
        transform: A function from one member's gradients, as a dict by name, to those that the
            optimiser should get. It comes after `clip_norm`.
        snapshots: As `checkpoint`, but hold the weights and optimiser state of at most this many
            steps, and recompute the others. The gradients are the same.
        keep_graph: Keep the graph of every step until `detach`, however many there are.
            `checkpoint` and `snapshots` do so too.
        distributed: True, or a process group, splits the members over the ranks. All must then
            make the same calls with the same values. None does as the Target does.
    """

    # An assignment to any other attribute, such as `run.lr`, would have no effect, and so raises.
    __slots__ = ("__weakref__", "_current", "_handout", "_target")

    @_torch.entry_point
    def __init__(
        self,
        target: Target,
        sets: SetsLike,
        loss_fn: LossFn,
        optimizer: Optimizer,
        *,
        masks: MasksLike | None = None,
        first_order: bool = False,
        checkpoint: bool = False,
        clip_norm: float | Tensor | None = None,
        transform: Transform | None = None,
        snapshots: int | None = None,
        keep_graph: bool = False,
        distributed: "Distributed | None" = None,
    ) -> None:
        evaluator = evaluator_of(target, "Trainer")
        distributed = distribution_of(target) if distributed is None else distributed
        options = Options(
            first_order, checkpoint, snapshots, clip_norm, transform, keep_graph=keep_graph
        )
        run = start_run(evaluator, sets, loss_fn, optimizer, masks, options, distributed)
        run.restart(run.state.map(copy_of))
        self._target, self._current = target, CurrentRun(run)
        self._handout = Handout(self._current)
        self.optimizer, self.clip_norm = optimizer, clip_norm

    @property
    def _run(self) -> Run:
        return self._current.get()

    @_torch.uncompiled
    def step(self, *batch: Any, **kwargs: Any) -> Any:
        """One optimiser step on `loss_fn(model, *batch)`. Mark a member's own data with `PerSet`.

        Returns the `[K]` losses from before the update, or `(losses, extra)` as `Target.loss` does.
        """
        steady, seed = self._current.steady, Seed()
        if steady is not None and (outcome := steady.step(batch, kwargs, seed)):
            return outcome[0]
        return self._step(batch, kwargs, seed)

    @_torch.entry_point
    def _step(self, batch: tuple[Any, ...], kwargs: dict[str, Any], seed: Seed) -> Any:
        if policy.is_capturing(next(iter(self._run.state.weights.values())).device):
            raise RuntimeError(
                "A Trainer keeps its step count and its state in Python, so a CUDA graph of `step` "
                'would repeat this one step. Use `Target(..., backend="cudagraphs")` instead.'
            )
        self._handout.absorb()
        return self._current.step(batch, kwargs, seed, self._handout.close())

    @property
    @_torch.entry_point
    def sets(self) -> dict[str, Tensor]:
        """The present sets, with any buffers that were given or that training has updated.

        Until the next step, a change to this dict or to its tensors reaches the run. Later steps
        leave them as they are. An assignment, of the same K, keeps the optimiser's state.
        """
        return self._handout.read()

    @sets.setter
    @_torch.entry_point
    def sets(self, sets: SetsLike) -> None:
        self._handout.absorb()
        run = self._current.assigned(read_start(self._run.evaluator, sets)[1])
        self._handout.close()
        self._current.set(run)

    @property
    @_torch.uncompiled
    def optimizer(self) -> Optimizer:
        """The optimiser, with its values for the present members. Assign one to change them.

        As in `run.optimizer = run.optimizer.replace(lr=0.01)`. The optimiser's state is kept,
        unless the new one is of another class.
        """
        return self._current.peek().optimizer

    @optimizer.setter
    @_torch.uncompiled
    def optimizer(self, optimizer: Optimizer) -> None:
        run = self._run
        hyperparameters.check_optimizer(optimizer)
        if not hyperparameters.has_schedule(optimizer):
            run.setup.by_parameter(optimizer, len(self))  # For its checks.
        if type(optimizer) is not type(run.optimizer):
            run = run.fork()
            run.restart(run.state._replace(slots=run.state.masks(), steps={}))
        run.optimizer = optimizer
        self._current.set(run)

    @property
    def clip_norm(self) -> float | Tensor | None:
        """As it was given, for the present members. It may be assigned."""
        return self._current.peek().options.clip_norm

    @clip_norm.setter
    def clip_norm(self, clip_norm: float | Tensor | None) -> None:
        options = self._run.options._replace(clip_norm=clip_norm)
        check_step_options(options)
        if isinstance(clip_norm, Tensor):
            hyperparameters.check_leading_axis("clip_norm", clip_norm, len(self))
        self._run.options = options

    @property
    def steps(self) -> int:
        """How many steps have been taken. A schedule gets this number."""
        return self._current.steps()

    def __len__(self) -> int:
        return self._current.peek().members.total

    @_torch.entry_point
    def detach(self) -> None:
        """Cut the graph, so that no later gradient reaches back past here. No value changes."""
        self._handout.absorb()
        run = self._current.guarded().fork()
        run.detach()
        self._handout.detach()
        self._current.set(run)

    @_torch.entry_point
    def select(self, indices: Sequence[int] | Tensor) -> None:
        """Keep, copy or reorder members: member k becomes what member `indices[k]` was.

        Each takes its buffers, mask, optimiser state and hyper-parameters along. A `[K]` bool
        tensor keeps the members at which it is True.
        """
        self._handout.absorb()
        run = self._current.guarded().fork()
        with run.members.ranks.together() as ranks:
            chosen = _read_indices(indices, len(self))
            ranks.agree("select", partial(digest, {"indices": chosen}))
            run.select(chosen)
        self._handout.close()
        self._current.set(run)

    @_torch.entry_point
    def state_dict(self) -> dict[str, Any]:
        """Copies of all members' sets, masks, optimiser state and hyper-parameters.

        It holds only tensors and plain values, so `torch.load` reads it with `weights_only=True`.
        """
        self._handout.absorb()
        with self._run.members.ranks.together(), torch.no_grad():
            return saving.state_dict(self._run)

    @_torch.entry_point
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with its K and its hyper-parameters.

        A schedule, the loss and a `transform` are code, so they stay as this Trainer has them.
        """
        self._handout.absorb()
        run = self._current.guarded().fork()
        saving.load_state_dict(run, state)
        self._handout.close()
        self._current.set(run)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the arguments and the state dict, and none of the graph."""
        run = self._run
        if run.members.rows is not None:
            raise TypeError(
                "A Trainer whose members are on several ranks cannot be copied or pickled. "
                "Call `state_dict()` on every rank, and save that."
            )
        names = "first_order", "checkpoint", "clip_norm", "transform", "snapshots", "keep_graph"
        options = {name: getattr(run.options, name) for name in names}
        return _rebuilt, (self._target, run.loss_fn, run.optimizer, options, self.state_dict())

    def __repr__(self) -> str:
        module, optimizer = type(self._run.evaluator.module), type(self.optimizer)
        return (
            f"Trainer({module.__name__}, K={len(self)}, {optimizer.__name__}, steps={self.steps})"
        )


def _rebuilt(
    target: Target, loss_fn: LossFn, optimizer: Optimizer, options: dict[str, Any], state: Any
) -> Trainer:
    """Users' `torch.save` files name this function."""
    sets = from_stored(state["sets"], Inventory(target.module))
    run = Trainer(target, sets, loss_fn, optimizer, distributed=False, **options)
    run.load_state_dict(state)
    return run


def _read_indices(indices: Any, count: int) -> list[int]:
    given = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(f"select takes a list or a 1-D tensor of indices, but got {indices!r}.")
    given = [item.tolist() if hasattr(item, "tolist") else item for item in given]
    if given and all(isinstance(item, bool) for item in given):
        if len(given) != count:
            raise ValueError(f"select got {len(given)} flags, but there are {count} members.")
        given = [k for k, keep in enumerate(given) if keep]
    if not given:
        raise ValueError("select would leave no member, but K must be at least 1.")
    for index in given:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise TypeError(f"select takes integer indices, but got {index!r}.")
        if not -count <= int(index) < count:
            raise IndexError(f"select got index {index}, but there are {count} members.")
    return [int(index) % count for index in given]
