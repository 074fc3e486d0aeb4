"""`Trainer`: K models in training, one step at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import check_count
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory
from hyperloss._core.masks import MasksLike
from hyperloss._core.sets import SetsLike
from hyperloss._core.stored import from_stored
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Distributed
from hyperloss._engine import LossFn, Seed, Target, distribution_of, evaluator_of, policy
from hyperloss._training import hyperparameters, lifecycle, saving
from hyperloss._training.current import CurrentRun
from hyperloss._training.handout import Handout
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.roster import Roster
from hyperloss._training.run import Options, Run
from hyperloss._training.shared import check_shared
from hyperloss._training.starting import read_start, start_run
from hyperloss._training.state import copy_of
from hyperloss._training.to_torch import member_to_torch
from hyperloss._training.user_update import Transform


class Trainer:
    """Trains K sets at once, each as `torch.optim` would train its own copy of the module.

    With gradients on, the steps since the start or the last `detach` are differentiable, as in
    `unroll`. After 32 of them, or as few as 8 if the sets are large, their graph is dropped, and a
    backward through them raises. From then on, as always under `torch.no_grad()`, this is plain
    training of K models, in place and in constant memory.

    After an error or Ctrl-C, the run holds exactly `steps` steps. If the loss raises only with some
    members' weights, a `RuntimeWarning` names them: they become NaN, and the others go on. Under
    float16 autocast, a member whose gradients are not finite skips the step.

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
        optimizer: One from `hyperloss.optim`, or a subclass of `Optimizer`. Or a dict of those by
            parameter name or glob, in which the first match wins.
        masks: K masks, to train sparse networks: they multiply the starting sets and every
            gradient, or a factored weight as a whole.
        first_order: Treat the steps as constants, so that the derivative of later sets in the
            starting ones is the identity. This needs no second derivatives.
        checkpoint: Keep no activations, and repeat each step during backward. The gradients are
            the same. Until then, leave the batches and shared parameters as they are.
        clip_norm: Clip each member's gradients to this total norm, as `clip_grad_norm_` does. It is
            a number, a scalar or `[K]`.
        transform: A function from one member's gradients, as a dict by name, to those that the
            optimiser should get. It comes after `clip_norm`.
        snapshots: As `checkpoint`, but hold the weights and optimiser state of at most this many
            steps, and recompute the others. The gradients are the same, but cannot be
            differentiated again.
        keep_graph: Keep the graph of every step until `detach`, however many there are.
            `checkpoint` and `snapshots` do so too.
        distributed: True, or a process group, splits the members over the ranks. All must then
            make the same calls with the same values. None does as the Target does.
        seeds: An int for each member. Its random draws then depend only on that seed and on its
            own step count, and not on the other members or on torch's global generator.
        shared: An optimiser from `torch.optim` for the module's own parameters, which all members
            use. Each step also steps it, on the mean of the losses. No step is then differentiable.
            A member whose loss or shared gradient is not finite skips the step, and is left out.
    """

    # An assignment to any other attribute, such as `run.lr`, would have no effect, and so raises.
    __slots__ = ("__weakref__", "_current", "_handout", "_target")

    @_torch.entry_point
    def __init__(
        self,
        target: Target,
        sets: SetsLike,
        loss_fn: LossFn,
        optimizer: Optimizers,
        *,
        masks: MasksLike | None = None,
        first_order: bool = False,
        checkpoint: bool = False,
        clip_norm: float | Tensor | None = None,
        transform: Transform | None = None,
        snapshots: int | None = None,
        keep_graph: bool = False,
        distributed: "Distributed | None" = None,
        seeds: Sequence[int] | Tensor | None = None,
        shared: torch.optim.Optimizer | None = None,
    ) -> None:
        evaluator = evaluator_of(target, "Trainer")
        distributed = distribution_of(target) if distributed is None else distributed
        options = Options(
            first_order,
            checkpoint,
            snapshots,
            clip_norm,
            transform,
            keep_graph=keep_graph,
            shared=shared,
        )
        run = start_run(evaluator, sets, loss_fn, optimizer, masks, options, distributed)
        run.restart(run.state.map(copy_of))
        if seeds is not None:
            if evaluator.randomness == "same":
                raise ValueError('seeds give each member its own draws, but randomness is "same".')
            run.roster = Roster(seeds=_read_seeds(seeds, run.members.total))
        if shared is not None:
            replaced = evaluator.layout.shapes.keys() - run.setup.bases.keys()
            check_shared(shared, [run.inventory.parameters[name] for name in replaced])
        self._target, self._current = target, CurrentRun(run)
        self._handout = Handout(self._current)
        self.optimizer, self.clip_norm = optimizer, clip_norm  # The setters check them against K.

    @property
    def _run(self) -> Run:
        return self._current.get()

    @_torch.uncompiled
    def step(
        self, *batch: Any, active: Sequence[bool] | Tensor | None = None, **kwargs: Any
    ) -> Any:
        """One optimiser step on `loss_fn(model, *batch)`.

        Returns the `[K]` losses from before the update, or `(losses, extra)` as `Target.loss` does.
        Mark a member's own data with `PerSet` or `Ragged`.

        Args:
            active: K bools. The other members cost nothing, and nothing of theirs changes. Their
                results are NaN, or 0 in a tensor of integers.
        """
        steady, seed = self._current.steady, Seed()
        rows = None if active is None else _read_flags(active, len(self))
        if rows is None and steady is not None and (outcome := steady.step(batch, kwargs, seed)):
            return outcome[0]
        return self._step(batch, kwargs, seed, rows)

    @_torch.entry_point
    def _step(self, batch: Any, kwargs: dict[str, Any], seed: Seed, rows: list[int] | None) -> Any:
        if policy.is_capturing(next(iter(self._current.peek().state.weights.values())).device):
            raise RuntimeError(
                "A Trainer keeps its step count and its state in Python, so a CUDA graph of `step` "
                'would repeat this one step. Use `Target(..., backend="cudagraphs")` instead.'
            )
        self._handout.absorb()
        if rows is not None:
            return self._current.step_some(rows, batch, kwargs, seed, self._handout.close())
        return self._current.step(batch, kwargs, seed, self._handout.close())

    @property
    @_torch.entry_point
    def sets(self) -> dict[str, Tensor]:
        """The present sets, with their settings, and any buffers that were given or updated.

        Until the next step, a change to this dict or to its tensors reaches the run. Later steps
        leave them as they are. An assignment, of the same K, keeps the optimiser's state.
        """
        return self._handout.read()

    @sets.setter
    @_torch.entry_point
    def sets(self, sets: SetsLike) -> None:
        self._handout.absorb()
        named = read_start(self._run.evaluator, sets, self._run.state.buffers)[1]
        run = self._current.assigned(named)
        self._handout.close()
        self._current.set(run)

    @property
    @_torch.uncompiled
    def optimizer(self) -> Any:
        """The optimiser, with its values for the present members. Assign one to change them.

        As in `run.optimizer = run.optimizer.replace(lr=0.01)`. A parameter's optimiser state is
        kept, unless its new optimiser is of another class. A dict of optimisers is read-only.
        """
        optimizer = self._current.peek().optimizer
        return MappingProxyType(optimizer) if isinstance(optimizer, dict) else optimizer

    @optimizer.setter
    @_torch.uncompiled
    def optimizer(self, optimizer: Optimizers) -> None:
        run, optimizer = self._run, hyperparameters.checked(optimizer)
        state, by_parameter = run.state, run.setup.by_parameter
        by_parameter.check(optimizer, len(self))
        old, new = (
            by_parameter.classes(each, state.weights) for each in (run.optimizer, optimizer)
        )
        if changed := {name for name in state.weights if old.get(name) is not new.get(name)}:
            slots = {key: t for key, t in state.slots.items() if key[0] not in changed}
            steps = {name: count for name, count in state.steps.items() if name not in changed}
            run = run.fork()
            run.restart(state._replace(slots=slots | state.masks(), steps=steps))
        run.optimizer = optimizer
        self._current.set(run)

    @property
    def clip_norm(self) -> float | Tensor | None:
        """As it was given, for the present members. It may be assigned."""
        return self._current.peek().options.clip_norm

    @clip_norm.setter
    def clip_norm(self, clip_norm: float | Tensor | None) -> None:
        run = self._run
        hyperparameters.check_clip_norm(clip_norm, len(self))
        run.options = run.options._replace(clip_norm=clip_norm)

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._current.steps()

    @property
    @_torch.uncompiled
    def member_steps(self) -> Tensor:
        """How many steps each member has been active in since it started. Schedules get these."""
        return torch.tensor(self._run.member_steps())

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

        Each takes all that it has along: buffers, settings, mask, optimiser state,
        hyper-parameters, step count, seed and best sets. K bools keep the members that have True.
        """
        self._handout.absorb()
        run = self._current.guarded().fork()
        with run.members.ranks.together() as ranks:
            if not (chosen := _read_indices("select", indices, len(self))):
                raise ValueError("select would leave no member, but K must be at least 1.")
            ranks.agree("select", partial(digest, {"indices": chosen}))
            run.select(chosen)
        self._handout.close()
        self._current.set(run)

    @_torch.entry_point
    def reset(
        self,
        indices: Sequence[int] | Tensor,
        sets: SetsLike,
        *,
        seeds: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Start some members afresh: weights, buffers, optimiser state, step count and best score.

        They keep their masks and hyper-parameters, and any settings that `sets` does not bring.

        Args:
            indices: Which members, as for `select`.
            sets: One for each of them, or one for all.
            seeds: New ones for them, if the Trainer has seeds. By default they keep theirs.
        """
        self._handout.absorb()
        run = self._current.guarded().fork()
        with run.members.ranks.together() as ranks:
            if len(set(chosen := _read_indices("reset", indices, len(self)))) < len(chosen):
                raise ValueError(f"reset got a member twice, in {chosen}.")
            if seeds is not None and not run.roster.seeds:
                raise ValueError("reset got seeds, but this Trainer was made without them.")
            new_seeds = () if seeds is None else _read_seeds(seeds, len(chosen))
            ranks.agree("reset", partial(digest, {"indices": chosen, "seeds": new_seeds}))
            if not chosen:
                return
            lifecycle.reset(run, chosen, sets, new_seeds)
        self._current.set(run)
        self._handout.close()

    @_torch.entry_point
    def keep_best(self, scores: Sequence[float] | Tensor) -> Tensor:
        """Keep the present sets of each member whose score is its lowest so far, as `best`.

        Returns K bools, which say who has improved. A score of NaN is no improvement. With
        `shared`, this is refused: keep the `state_dict()` at the best score instead.
        """
        self._handout.absorb()
        run = self._run
        with run.members.ranks.together() as ranks, torch.inference_mode(False), torch.no_grad():
            given = torch.as_tensor(
                scores, dtype=None if torch.is_tensor(scores) else torch.float64
            )
            if given.shape != (len(self),) or given.is_complex() or given.dtype == torch.bool:
                raise ValueError(
                    f"keep_best takes a real score for each of the {len(self)} members, but got "
                    f"shape {list(given.shape)} of {given.dtype}."
                )
            ranks.agree("keep_best", partial(digest, {"scores": given}))
            return lifecycle.keep_best(run, given.detach().cpu().double()).to(given.device)

    @property
    @_torch.entry_point
    def best(self) -> dict[str, Tensor]:
        """Copies of each member's sets, with its buffers, as they were at its lowest score."""
        return lifecycle.best_sets(self._current.peek())

    @property
    def best_scores(self) -> Tensor:
        """Each member's lowest score so far, or infinity if it has had none."""
        best = self._current.peek().best
        return torch.full((len(self),), torch.inf).double() if best is None else best.scores.clone()

    @_torch.entry_point
    def to_torch(self, index: int) -> tuple[Any, ...]:
        """A copy of one member to train on alone, as `(module, optimizer)` from `torch.optim`.

        The optimiser has the member's state, and its present hyper-parameters as numbers. For a
        dict of optimisers there is one of each class, in the order of their first parameters.
        What `torch.optim` cannot go on with is refused: your own optimiser, `eps_root`, another
        `ns_dtype`, a value for each element, masks and factored weights.
        """
        self._handout.absorb()
        with torch.inference_mode(False), torch.no_grad():
            return member_to_torch(self._run, *_read_indices("to_torch", [index], len(self)))

    @_torch.entry_point
    def state_dict(self) -> dict[str, Any]:
        """Copies of all that the members have, and of the `shared` parameters and their optimiser.

        It holds only tensors and plain values, so `torch.load` reads it with `weights_only=True`.
        """
        self._handout.absorb()
        with self._run.members.ranks.together(), torch.no_grad():
            return saving.state_dict(self._run)

    @_torch.entry_point
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with its K and its hyper-parameters.

        A schedule, the loss and a `transform` are code, so they stay as this Trainer has them. So
        does a hyper-parameter that requires a gradient, if it has the saved values. The `shared`
        parameters are overwritten. A state dict that does not fit is refused, and nothing changes.
        """
        self._handout.absorb()
        run = self._current.guarded().fork()
        with uninterrupted():
            saving.load_state_dict(run, state)
            self._handout.close()
            self._current.set(run)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the arguments and the state dict, and none of the graph."""
        run = self._current.peek()
        if run.members.rows is not None:
            raise TypeError(
                "A Trainer whose members are on several ranks cannot be copied or pickled. "
                "Call `state_dict()` on every rank, and save that."
            )
        names = "first_order", "checkpoint", "clip_norm", "transform", "snapshots", "keep_graph"
        options = {name: getattr(run.options, name) for name in (*names, "shared")}
        return _rebuilt, (self._target, run.loss_fn, run.optimizer, options, self.state_dict())

    def __repr__(self) -> str:
        module, optimizer = type(self._target.module), hyperparameters.kind_of(self.optimizer)
        return f"Trainer({module.__name__}, K={len(self)}, {optimizer}, steps={self.steps})"


def _rebuilt(
    target: Target, loss_fn: LossFn, optimizer: Optimizers, options: dict[str, Any], state: Any
) -> Trainer:
    """Users' `torch.save` files name this function."""
    sets = from_stored(state["sets"], Inventory(target.module))
    run = Trainer(target, sets, loss_fn, optimizer, distributed=False, **options)
    run.load_state_dict(state)
    return run


def _as_list(values: Any, what: str) -> list[Any]:
    given = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise TypeError(f"{what} as a list or a 1-D tensor, but got {values!r}.")
    return [item.tolist() if hasattr(item, "tolist") else item for item in given]


def _read_indices(caller: str, indices: Any, count: int) -> list[int]:
    given = _as_list(indices, f"{caller} takes indices")
    if given and all(isinstance(item, bool) for item in given):
        if len(given) != count:
            raise ValueError(f"{caller} got {len(given)} flags, but there are {count} members.")
        return [k for k, flag in enumerate(given) if flag]
    for index in given:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise TypeError(f"{caller} takes integer indices, but got {index!r}.")
        if not -count <= int(index) < count:
            raise IndexError(f"{caller} got index {index}, but there are {count} members.")
    return [int(index) % count for index in given]


def _read_flags(active: Any, count: int) -> list[int] | None:
    """The indices of the active members, or None if all are."""
    flags = _as_list(active, "active takes a bool for each member,")
    if not {bool}.issuperset(map(type, flags)):
        raise TypeError(f"active takes a bool for each member, and no indices, but got {active!r}.")
    if len(flags) != count:
        raise ValueError(f"active has {len(flags)} flags, but there are {count} members.")
    return None if all(flags) else [k for k, flag in enumerate(flags) if flag]


def _read_seeds(seeds: Any, count: int) -> tuple[int, ...]:
    given = _as_list(seeds, "Give seeds")
    if len(given) != count:
        raise ValueError(f"There are {len(given)} seeds, but {count} members. Give one for each.")
    for seed in given:
        check_count("Each seed", seed, 0)
    return tuple(map(int, given))
