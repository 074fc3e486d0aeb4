"""K sets in training: their state, and the choice of how each step keeps its graph."""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import BatchingError, check_count, listing, warn
from hyperloss._core.factored import as_tensor
from hyperloss._core.factors import part_label, spread, weight_of
from hyperloss._core.in_place import InPlace
from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import is_continuous, is_differentiated
from hyperloss._core.operations import tensors_in
from hyperloss._core.sets import assembled, in_parts
from hyperloss._core.sparse import entries
from hyperloss._distributed.digest import Digest, digest
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import (
    LONGEST_LOOP,
    Arguments,
    Boundary,
    Evaluator,
    LaterSteps,
    LossFn,
    Memo,
    Seed,
    Tensors,
    TilePlan,
    check_function,
    memory,
    structure,
    without_extra,
)
from hyperloss._training import divergence, hyperparameters, shared, sparse, uneven
from hyperloss._training.advancing import advance, planned_call
from hyperloss._training.batches import Batch
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.members import Members
from hyperloss._training.recomputing import Recomputer
from hyperloss._training.roster import Roster
from hyperloss._training.snapshots import Snapshots
from hyperloss._training.state import GATE, POSITIONS, State, is_mask
from hyperloss._training.step import Following, Lost, Setup, Step, Taken, loss_call
from hyperloss._training.update import is_elementwise
from hyperloss._training.user_update import Transform
from hyperloss._training.window import Window, come_from_trained


def check_training(loss_fn: LossFn, optimizer: Optimizers, snapshots: int | None = None) -> None:
    check_function(loss_fn, "loss_fn")
    hyperparameters.checked(optimizer)
    if snapshots is not None:
        check_count("snapshots", snapshots, 1)
    check_grad_is_available()


def check_grad_is_available() -> None:
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Training steps need gradients, which `inference_mode` forbids. Use `torch.no_grad()`."
        )


class Options(NamedTuple):
    """How a run trains. Fields without a comment are the `Trainer` arguments of the same name."""

    first_order: bool = False
    checkpoint: bool = False
    snapshots: int | None = None
    clip_norm: float | Tensor | None = None
    transform: Transform | None = None
    expected_steps: int = 0  # Snapshots are placed a little better if this is known.
    # The selected parameters that are not trained. None is those that are frozen at each step.
    fixed: Collection[str] | None = ()
    # Whether gradients are multiplied by the masks too, by the masks as constants, or by nothing.
    gating: Literal["masks", "constants", "none"] = "masks"
    kept_only: bool = False  # Whether a derivative in a mask is wanted only where that is not 0.
    keep_graph: bool = True  # If not, the graph is dropped after a few steps. See `window`.
    shared: torch.optim.Optimizer | None = None


class Best(NamedTuple):
    """Each member at its lowest score so far."""

    scores: Tensor  # Of all ranks' members, on the CPU.
    tensors: Tensors  # As `Run.sets` gave them.


class Run:
    """K sets in training. With several ranks, all tensors are this rank's rows.

    Args:
        start: The sets, with each factored weight as its parts.
        masks: A plain weight is multiplied by its mask at the start, a factored one at every step.
        bases: For each factored weight, the base that all sets share.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        inventory: Inventory,
        start: Mapping[str, Tensor],
        loss_fn: LossFn,
        optimizer: Optimizers,
        masks: Mapping[str, Tensor],
        options: Options,
        bases: Tensors,
        members: Members | None = None,
    ) -> None:
        check_training(loss_fn, optimizer, options.snapshots)
        self.evaluator, self.loss_fn = evaluator, loss_fn
        self.optimizer = hyperparameters.checked(optimizer)
        weights = {key: t for key, t in start.items() if weight_of(key) in inventory.parameters}
        self.roster = Roster()
        self.best: Best | None = None
        self.numbering: Sequence[int] = ()  # If it holds only the active members: their indices.
        self.inventory, self.options, self.steps = inventory, options, 0
        count = len(next(iter((weights or masks).values())))
        self.members = members or Members(Ranks(False, evaluator.module), count)

        gates: Tensors = {}
        for name, mask in masks.items():
            if name in bases:
                weights[part_label(name, "mask")] = mask.to(bases[name].device, bases[name].dtype)
                continue
            # A derivative in a whole mask needs the entries that it prunes.
            needs_all = mask.requires_grad and is_differentiated() and not options.kept_only
            may_be_sparse = options.gating != "none" and self._is_elementwise() and not needs_all
            positions = sparse.positions_for(inventory, name, mask) if may_be_sparse else None
            if positions is None:
                gate = spread(mask, inventory.parameters[name])
                weights[name] = weights[name] * gate
            else:
                gates[name, POSITIONS] = positions
                gate = entries(mask, positions).to(weights[name].dtype)
                weights[name] = entries(weights[name], positions) * gate
            if options.gating != "none":
                gates[name, GATE] = gate if options.gating == "masks" else gate.detach()
        self.setup = self._setup_for(weights, bases, LaterSteps())
        buffers = {name: value.clone() for name, value in start.items() if name not in weights}
        self._recomputer: Recomputer | None = None
        self._in_place: InPlace | None = None  # The progress of a step that overwrites the state.
        self.restart(State({}, gates, buffers, {}, {}), weights)
        self.open_window()

    def fork(self) -> "Run":
        """A copy to change. This run stays as it is, unless the copy takes a step in place."""
        other = object.__new__(Run)
        vars(other).update(vars(self))
        self._recomputer = None  # If shared, it would record steps of a copy that may be discarded.
        return other

    def restart(self, state: State, weights: Tensors | None = None) -> None:
        """Replace the state from outside a step, optionally with new `weights` in it.

        Later steps get new snapshots, since they cannot be recomputed from the earlier ones.
        """
        if weights is not None:
            keeps_graph = is_differentiated() and not self.options.first_order
            own = weights if keeps_graph else {name: w.detach() for name, w in weights.items()}
            starts = weights if is_differentiated() and not keeps_graph else {}
            starts = {n: w for n, w in starts.items() if w.requires_grad or _torch.transformed()}
            starts = {n: w for n, w in state.starts.items() if n not in weights} | starts
            state = state._replace(weights=state.weights | own, starts=starts)
        self.state = state
        self._recomputer = None
        self.overwritable: set[Any] = set()  # The keys of the tensors that plain steps have made.
        self._steps_with_graph = 0
        self._lost: Lost | None = None
        if self.setup.memo is not None:
            self.setup.memo.kept = None

    def detach(self) -> None:
        lost = self._lost
        self.restart(self.state.detached())
        self._lost = lost
        self.open_window()

    def open_window(self) -> None:
        """Start a new `Window`. No gradient may reach the steps before this one."""
        options, state, parameters = self.options, self.state, self.inventory.parameters
        self.window = None
        self._is_unguarded = False  # Whether the graph has been dropped, and `guard` is still due.
        if not (options.keep_graph or options.checkpoint or options.snapshots):
            # Dense sizes, so that ranks with different numbers of sparse entries get one length.
            sizes = [
                parameters[key].nbytes if key in parameters else weight.nbytes // len(weight)
                for key, weight in state.weights.items()
            ]
            self.window = Window(state.flat().values(), sum(sizes) * self.members.total)

    def follow_graph_of(self, part: "Run") -> bool:
        """Keep, detach or drop the graph, as the active members' run `part` has.

        Returns whether it is kept.
        """
        state, is_dropped = self.state, part._is_unguarded
        is_kept = not is_dropped and (part.state.has_graph() or bool(part.state.starts))
        if is_dropped and part.window is not None:
            part.window.link((), [t for t in state.flat().values() if t.requires_grad])
        if not is_kept:
            cut = state._replace(starts={}).map(lambda t: t.detach() if t.requires_grad else t)
            self.state = cut._replace(slots=cut.slots | state.masks()) if is_dropped else cut
        self.window, self._is_unguarded = part.window, is_dropped
        return is_kept

    def guard(self) -> None:
        """Before the state is used outside a step, make backward raise if its graph was dropped."""
        if self._is_unguarded and self.window is not None:
            masks, flat = self.state.masks(), self.state.flat()
            keys = [
                key
                for key, tensor in flat.items()
                if key.table in ("weights", "slots")
                and key.name not in masks
                and is_continuous(tensor)
            ]
            with torch.inference_mode(False):  # This turns gradients on.
                guarded = self.window.guarded([flat[key] for key in keys])
            state = self.state.replaced(dict(zip(keys, guarded, strict=True)))
            vars(self).update(state=state, overwritable=set(), _is_unguarded=False)  # All or none.

    def assign(self, tensors: Tensors, bases: Tensors) -> None:
        """Replace some weights and buffers, and keep the optimiser's state."""
        state = self.dense_state()
        weights = {key: tensor for key, tensor in tensors.items() if key in state.weights}
        buffers = state.buffers | {key: t for key, t in tensors.items() if key not in weights}
        for name in weights:
            if (gate := state.slots.get((name, GATE))) is not None:
                weights[name] = weights[name].masked_fill(gate == 0, 0)
        self.restart_from_dense(state._replace(buffers=buffers), weights)
        if self.best and not all(base.equal(self.setup.bases[n]) for n, base in bases.items()):
            raise ValueError("The best sets are kept as changes to one base, which must stay.")
        if bases:
            self.renew_setup(self.setup.bases | bases)
        if self.window is not None:
            rest = {key: t for key, t in state.weights.items() if key not in weights}
            goes_on = state._replace(weights=rest).has_graph()
            if not (goes_on or come_from_trained(weights.values())):
                self.open_window()

    def whole_state(self) -> State:
        """The state in a form whose rows all ranks can exchange."""
        return uneven.aligned(self.dense_state(), self.members.ranks)

    def select(self, indices: Sequence[int]) -> None:
        count, clip_norm = self.members.total, self.options.clip_norm
        optimizer = hyperparameters.for_rows(self.optimizer, indices, count)
        clip_norm = hyperparameters.pick_rows("clip_norm", clip_norm, indices, count)
        state = self.whole_state()
        state = state.replaced(self.members.select(state.flat(), indices))
        self.restart_from_dense(uneven.simplified(state))
        if (best := self.best) is not None:
            self.best = Best(best.scores[[*indices]], self.members.select(best.tensors, indices))
        self.roster = self.roster.select(indices)
        self.optimizer, self.options = optimizer, self.options._replace(clip_norm=clip_norm)
        self.members = self.members._replace(total=len(indices))

    def sets(self) -> dict[str, Tensor]:
        state = self.state._replace(weights=self.setup.weights(self.state), starts={})
        slots = {(name, POSITIONS): positions for name, positions in state.positions().items()}
        return sparse.expanded(state._replace(slots=slots), self.inventory).weights | state.buffers

    def assembled(self, tensors: Tensors) -> Tensors:
        """`tensors` of all members, with the factored weights in place of their parts."""
        sets = {key: t for key, t in tensors.items() if weight_of(key) == key}
        count = len(next(iter(tensors.values())))
        for name, base in self.setup.bases.items():
            weight = assembled(name, base, tensors, count)
            sets[name] = weight if isinstance(weight, Tensor) else as_tensor(weight)
        return {name: sets[name] for name in (*self.evaluator.layout.shapes, *sets)}

    def in_parts(self, sets: Tensors) -> tuple[Tensors, Tensors]:
        """The inverse of `assembled`, and the bases. A weight that is trained whole is built."""
        return in_parts({n: t if n in self.setup.bases else t.to_dense() for n, t in sets.items()})

    def current_inventory(self) -> Inventory:
        """What the module holds now. `inventory` is what it held at the start."""
        return self.evaluator.latest.of(self.evaluator.module).inventory

    def member_steps(self) -> list[int]:
        return [self.roster.step_of(k, self.steps) for k in range(self.members.total)]

    def renew_setup(self, bases: Tensors) -> None:
        """Rebuild `setup` for the present weights and the module's `requires_grad` flags."""
        self.setup = self._setup_for(self.state.weights, bases, self.setup.later_steps)
        self._recomputer = None

    def _setup_for(self, weights: Tensors, bases: Tensors, later_steps: LaterSteps) -> Setup:
        trained, selected = tuple(self._trained(weights)), self.evaluator.layout.shapes
        return Setup(
            evaluator=self.evaluator,
            trained=trained,
            bases=bases,
            first_order=self.options.first_order,
            by_parameter=hyperparameters.ByParameter(self.inventory, selected, trained),
            memo=Memo() if len(trained) < len(self.inventory.parameters) else None,
            later_steps=later_steps,
        )

    def dense_state(self) -> State:
        return sparse.expanded(self.state, self.inventory)

    def restart_from_dense(
        self, state: State, weights: Tensors | None = None, positions: Tensors | None = None
    ) -> None:
        """As `restart`, but make weights sparse at `positions`, or by default by their masks."""
        self.restart(state, weights)
        if positions is not None:
            self.state = sparse.listed(self.state, positions)
        elif self._is_elementwise():
            self.state = sparse.compressed(self.state, self.inventory)

    def positions_for(self, masks: Tensors) -> Tensors:
        """The entries that `masks` keep, for each weight that trains faster in sparse form."""
        names = masks if self._is_elementwise() else ()
        found = {name: sparse.positions_for(self.inventory, name, masks[name]) for name in names}
        return {name: positions for name, positions in found.items() if positions is not None}

    def losses(self, batch: Batch, seed: Seed) -> Tensor:
        """The losses of the present sets on `batch`. No step is taken."""
        step = self.next_step(batch, {}, seed, scheduled=False)
        call = loss_call(self.setup.weights(self.state), self.state, step)
        grad_enabled, self.overwritable = torch.is_grad_enabled(), set()
        with torch.enable_grad():  # The loss may take derivatives of its own.
            losses = without_extra(self.evaluator.planner.run(call).result)
        return losses if grad_enabled else losses.detach()

    def plan(self, batches: Sequence[Batch]) -> TilePlan:
        """How many sets the engine would run at once in `train`, and what each would keep."""
        following = self._following(batches, [Seed(0)] * len(batches), 0, ends_in_loss=True)
        return self._plan(self.next_step(batches[0], {}, Seed(0), following=following))

    def train(
        self,
        batches: Sequence[Batch],
        seeds: Sequence[Seed],
        ends_in_loss: bool = False,
        progress: Callable[[int], object] = lambda batches: None,
    ) -> Any:
        """A step on each batch. The engine may take several in one launch.

        With `ends_in_loss`, the last batch only gives the losses, which are returned. The run may
        then be left in any of its earlier states.
        """
        done = 0
        while done < len(batches) - ends_in_loss:
            following = self._following(batches, seeds, done, ends_in_loss)
            taken = self.step(batches[done], seeds[done], following=following)
            done += taken.batches
            progress(taken.batches)
        if not ends_in_loss:
            return None
        if done == len(batches):
            losses = without_extra(taken.result)
            return losses if torch.is_grad_enabled() else losses.detach()
        losses = self.losses(batches[-1], seeds[-1])
        progress(1)
        return losses

    def _following(
        self, batches: Sequence[Batch], seeds: Sequence[Seed], done: int, ends_in_loss: bool
    ) -> Following | None:
        # In first order, the losses need a graph that the steps do not have.
        skips_last = ends_in_loss and self.options.first_order and torch.is_grad_enabled()
        total = len(batches) - skips_last
        rest = slice(done + 1, min(done + LONGEST_LOOP, total))
        if rest.start >= rest.stop or self.members.rows is not None:
            return None
        if hyperparameters.has_schedule(self.optimizer):
            return None  # A schedule may change what the loss reads, so it must not run early.
        return Following(
            batches=batches[rest],
            seeds=seeds[rest],
            total=total,
            ends_in_loss=ends_in_loss and rest.stop == len(batches),
        )

    def step(
        self, batch: Batch, seed: Seed, keywords: dict[str, Any] | None = None, **fields: Any
    ) -> Taken:
        """Take one step. `fields` go to the `Step`. After an error, call `has_finished`."""
        check_grad_is_available()
        trained = self.setup.trained
        if self.options.fixed is None and self._trained(self.state.weights) != list(trained):
            self.renew_setup(self.setup.bases)
        if not self._is_elementwise() and self.state.positions():
            self.restart(self.dense_state())
        step = self.next_step(batch, keywords or {}, self.roster.seed(self.steps, seed), **fields)
        if step.rows is not None:
            ragged = Arguments(step.batch, step.keywords, step.total).ragged
            if torch.is_grad_enabled() and any(
                t.requires_grad for t in tensors_in(structure.flatten(ragged)[0])
            ):
                raise ValueError("Training over ranks gives Ragged data no gradient. Detach it.")
            self.members.ranks.agree("a training step", partial(self._describe, step))
        try:
            taken = self._take(step)
        except divergence.ERRORS as error:
            taken = self._take_without_diverged(step, error)
        self._count_steps(taken.batches)
        return taken

    @_torch.entry_point
    def has_finished(self, steps: int) -> bool:
        """After an error: whether the run now holds so many `steps`.

        A step that has begun to overwrite the state is completed here. If none had, the tensors of
        the state are as they were before it.
        """
        if (in_place := self._in_place) is not None and (outcome := in_place.outcome()):
            with torch.inference_mode(False), torch.no_grad():
                self.state, self.overwritable = in_place.finish(outcome), set()
            self._count_steps(1)
        return self.steps == steps

    def _count_steps(self, count: int) -> None:
        in_place = self._in_place
        vars(self).update(steps=self.steps + count, _in_place=None)  # All or none.
        if in_place is not None:
            in_place.close()

    def _is_elementwise(self) -> bool:
        return is_elementwise(self.optimizer) and self.options.transform is None

    def _trained(self, weights: Tensors) -> list[str]:
        """The keys to update. A factored weight's parts are trained even if its base is frozen."""
        parameters, fixed = self.inventory.parameters, self.options.fixed

        def is_trained(key: str) -> bool:
            if key not in parameters:
                return not is_mask(key)
            return parameters[key].requires_grad if fixed is None else key not in fixed

        return list(filter(is_trained, weights))

    def _take(self, step: Step) -> Taken:
        options = self.options
        saves_memory = (options.checkpoint or options.snapshots) and not options.first_order
        if not is_differentiated():
            if self.window is not None and (
                self.window.first_step is not None or not self.overwritable
            ):
                self.state = self.state.detached()
                self.open_window()
            return self._plain_step(step)
        if self.window is None or _torch.transformed():
            self.guard()
        # First-order steps count towards the window only once a hyper-parameter needs a gradient.
        elif not options.first_order or self._is_unguarded or self.state.has_graph():
            used = self._tracked_inputs(step)
            if used and not self._has_history(self.window):
                self.open_window()
            if self.window.first_step is None:
                self.window.first_step = self.steps
            if self.steps - self.window.first_step >= self.window.length:
                return self._dropped_step(self.window, step, used)
            self.window.remember(used)
        if (saves_memory or step.rows is not None) and not _torch.transformed():
            if self._recomputer is None:
                limit = options.snapshots
                snapshots = Snapshots[State](limit, options.expected_steps) if limit else None
                self._recomputer = Recomputer(snapshots, self.members.ranks)
            taken = self._recomputer.advance(self.state, step)
        else:
            self._warn_of_memory(step, bool(saves_memory))
            taken, self._recomputer = advance(self.state, step), None
            self._steps_with_graph += taken.batches
        self.state, self.overwritable = taken.state, set()
        return taken._replace(plan=None)  # Only a plain step may be repeated by its plan.

    def _has_history(self, window: Window) -> bool:
        """Whether anything in the steps so far has required a gradient."""
        return window.link() is not None if self._is_unguarded else self.state.has_graph()

    def _tracked_inputs(self, step: Step) -> list[Tensor]:
        """What requires a gradient beside the state, as far as is known before the step runs."""
        selected = self.evaluator.layout.shapes
        values = [
            step.clip_norm,
            hyperparameters.tensors_of(step.optimizer),
            Arguments(step.batch, step.keywords, step.total).leaves,
            *self.setup.bases.values(),
            *[t for name, t in self.inventory.parameters.items() if name not in selected],
        ]
        return [tensor for tensor in tensors_in(values) if tensor.requires_grad]

    def _dropped_step(self, window: Window, step: Step, used: list[Tensor]) -> Taken:
        """A step with gradients on that runs as under `no_grad`."""
        state = self.state
        if self._is_unguarded:
            window.link(used)
        else:
            window.link(used, [t for t in state.flat().values() if t.requires_grad])
            cut = state.detached()
            self.state = cut._replace(slots=cut.slots | state.masks())
        window.boundary = boundary = Boundary()
        self._is_unguarded = True
        with torch.no_grad():
            taken = self._plain_step(step._replace(boundary=boundary))
        result = window.guarded_result(taken.result, taken.differentiable, self.steps)
        has_sources = used or boundary.earlier() or boundary.survivors()
        return taken._replace(result=result, plan=None if has_sources else taken.plan)

    def _take_without_diverged(self, step: Step, error: Exception) -> Taken:
        """Retry a failed step with the diverged members replaced. If that fails, raise `error`."""
        _torch.raise_hidden_interrupt(error)
        is_overwritten = self._in_place is not None and self._in_place.outcome()
        cannot_tell = is_overwritten or _torch.transformed() or memory.ran_out(error)
        if cannot_tell or isinstance(error, BatchingError):
            raise error
        are_all = step.local_count == step.total and not self.numbering
        if (lost := divergence.lost_members(self.state, step, are_all)) is None:
            raise error
        try:
            # Their replacement is another member or the module, whose sparse positions differ.
            if self.state.positions():
                self.state, self.overwritable = self.dense_state(), set()
            taken = self._take(step._replace(lost=lost))
        except divergence.ERRORS:
            raise error from None
        first, known = step.rows.start if step.rows else 0, self._lost.rows if self._lost else ()
        numbering = self.numbering or range(self.members.total)
        if new := sorted(numbering[first + k] for k in lost.rows.difference(known)):
            warn(
                f"Members {listing(new)} seem to have diverged: with their weights, the step "
                f"raised {type(error).__name__}: {textwrap.shorten(str(error), 200)} Their losses "
                "and weights are NaN from here on. The other members go on as usual.",
                RuntimeWarning,
            )
        self._lost = lost
        return taken

    def next_step(
        self,
        batch: Batch,
        keywords: dict[str, Any],
        seed: Seed,
        scheduled: bool = True,
        **fields: Any,
    ) -> Step:
        """The inputs of the next step. Without `scheduled`, they serve only to compute losses."""
        optimizer = self.optimizer
        if scheduled:
            optimizer = hyperparameters.at_step(optimizer, self.roster.steps(self.steps))
        if self.options.shared is not None:
            fields["shared"] = shared.trained_by(self.options.shared)
        return Step(
            setup=self.setup,
            loss_fn=self.loss_fn,
            batch=batch,
            keywords=keywords,
            seed=seed,
            optimizer=optimizer,
            clip_norm=self.options.clip_norm,
            transform=self.options.transform,
            total=self.members.total,
            rows=self.members.rows,
            lost=self._lost,
            **fields,
        )

    def _plain_step(self, step: Step) -> Taken:
        """A step without a graph. It overwrites only the tensors that nothing else holds."""
        state = self.state if self.overwritable or self.window else self.state.detached()
        before, overwritable = state.weights | state.slots, self.unshared(state)
        self._in_place = InPlace(overwritable)
        taken = advance(state, step, self._in_place)
        self.state = taken.state
        after = self.state.weights | self.state.slots
        self.overwritable = overwritable | {
            key for key, t in after.items() if t is not before.get(key)
        }
        self._recomputer, self._steps_with_graph = None, 0
        return taken

    def unshared(self, state: State) -> set[Any]:
        """The keys of the tensors that may be overwritten."""
        tensors = state.weights | state.slots
        return {key for key in self.overwritable if key in tensors and _is_unshared(tensors[key])}

    def _plan(self, step: Step) -> TilePlan:
        call = planned_call(self.state, step)
        with torch.enable_grad():
            return self.evaluator.planner.tile_plan(call)

    def _warn_of_memory(self, step: Step, saves_memory: bool) -> None:
        planner = self.evaluator.planner
        if _torch.transformed():
            if saves_memory and self.options.snapshots and not _torch.in_forward_mode():
                planner.warn_once("snapshots", _UNDER_A_TRANSFORM)
        elif planner.limit is not None and self._steps_with_graph and not self.options.first_order:
            kept = self.members.total * (self._steps_with_graph + 1)
            if self._plan(step._replace(seed=Seed(0))).exceeds_limit(kept):
                planner.warn_once("unroll", _OVER_LIMIT)

    def _describe(self, step: Step) -> Digest:
        leaves = Arguments(step.batch, step.keywords, step.total).leaves
        inventory, held = self.current_inventory(), self.state.weights | self.state.buffers
        values: dict[str, Any] = {f"argument {i}": leaf for i, leaf in enumerate(leaves)}
        values |= {f"the module's {n!r}": t for n, t in inventory.tensors.items() if n not in held}
        values |= {"clip_norm": step.clip_norm, "train mode": inventory.root.training}
        values |= {"recording gradients": torch.is_grad_enabled(), "the step count": self.steps}
        return digest(values | hyperparameters.describe(step.optimizer))


def _is_unshared(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and _torch.is_sole_owner(tensor)


_OVER_LIMIT = (
    "Exact unrolling keeps the activations of every step, which passes memory_limit. "
    "Use checkpoint=True, snapshots, first_order=True, or fewer sets a call."
)
_UNDER_A_TRANSFORM = (
    "Under a torch.func transform, every step is kept for backward in spite of `snapshots`. "
    "Use `backward` or `torch.autograd.grad` instead."
)
