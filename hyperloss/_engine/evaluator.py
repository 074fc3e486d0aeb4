"""Checking the arguments of a call, and handing it to the planner."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.sets import Sets, SetsLike, read_sets
from hyperloss._core.settings import as_rows
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import sharding
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.autograd.walking import behind, leaves_of
from hyperloss._engine.call import Call, stacked_tensors
from hyperloss._engine.constants import constant_buffers
from hyperloss._engine.losses import check_function
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.planner import Planner
from hyperloss._engine.sandbox.blueprint import Blueprint, LatestBlueprint
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._engine.shortcut import shortcut_for
from hyperloss._engine.stacked import Stacked


class Evaluator(NamedTuple):
    """One module, with the options and the caches under which it is evaluated."""

    module: nn.Module
    layout: Layout
    has_selection: bool  # Whether the user gave a `select`.
    randomness: str
    planner: Planner
    latest: LatestBlueprint

    def read(self, sets: SetsLike, held: Collection[str] = ()) -> tuple[Inventory, Sets]:
        """What the module holds now, and `sets` checked against that.

        A setting that all stacked modules had alike becomes part of the sets, if the Target's
        module has another value, or if it is one of `held`.
        """
        inventory = self.latest.of(self.module).inventory
        checked = read_sets(sets, self.layout, inventory)
        if stacked := Stacked.behind(next(iter(checked.tensors.values()))):
            for name in [*stacked.differences(self.module, self.latest), *held]:
                if name not in checked.tensors and name in stacked.common:
                    values = [stacked.common[name]] * checked.count
                    checked.tensors[name] = as_rows(values, inventory.device)
        return inventory, checked

    def call(
        self,
        sets: Sets,
        fn: Callable[..., Any],
        arguments: Arguments,
        blueprint: Blueprint | None = None,
        **fields: Any,
    ) -> Call:
        """The `Call` of `fn` on checked sets. `fields` are passed on to its constructor."""
        blueprint = blueprint or self.latest.of(self.module)
        constant = constant_buffers(sets, blueprint.inventory)
        stacked, bases = stacked_tensors(sets, constant, arguments)
        fields.setdefault("total", sets.count)
        return Call(
            blueprint=blueprint,
            layout=self.layout,
            fn=fn,
            arguments=arguments,
            stacked=stacked,
            bases=bases,
            sparse=tuple(sets.positions),
            constant=constant,
            settings=sets.settings(blueprint.inventory),
            count=sets.count,
            device=blueprint.inventory.parameters[next(iter(self.layout.shapes))].device,
            randomness=self.randomness,
            **fields,
        )

    @_torch.entry_point
    def evaluate(
        self,
        sets: SetsLike,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_loss: bool,
        distributed: Distributed = False,
        keeps_writes: bool = False,
        seed: Seed | None = None,
    ) -> Outcome:
        """Plan and run `fn` for sets as users give them, and update the buffers among them."""
        fields = {"is_loss": is_loss, "keeps_writes": keeps_writes, "seed": seed or Seed()}

        def checked_call() -> tuple[Sets, Call]:
            check_function(fn, "loss_fn" if is_loss else "fn")
            blueprint = self.latest.of(self.module)
            checked = read_sets(sets, self.layout, blueprint.inventory)
            if stacked := Stacked.behind(next(iter(checked.tensors.values()))):
                stacked.check_call(self.module, self.latest, checked.tensors, fn)
            arguments = Arguments(args, kwargs, checked.count)
            return checked, self.call(checked, fn, arguments, blueprint, **fields)

        # A transform's tensors cannot be sent, so under one, each rank runs all the sets.
        if distributed is False or _torch.transformed():
            checked, call = checked_call()
            if call.blueprint.averages_over_ranks and distributed is False:
                _check_nothing_to_average(call)
            outcome = self.planner.run(call)
            if not keeps_writes and (shortcut := shortcut_for(call, sets, checked)):
                self.planner.add_shortcut(shortcut)
        else:
            with Ranks(distributed, self.module).together() as ranks:
                checked, call = checked_call()
                outcome = sharding.evaluate(call, self.planner, ranks)
        if checked.buffers:
            checked.write_back(outcome.buffers)
        return outcome


def _check_nothing_to_average(call: Call) -> None:
    """DDP averages only the gradients that come through its own forward, which a call bypasses."""
    if not torch.is_grad_enabled():
        return
    sources = leaves_of(behind(*call.stacked.values()))
    for name, parameter in call.inventory.parameters.items():
        if parameter.requires_grad and (name not in call.layout.shapes or id(parameter) in sources):
            raise RuntimeError(
                f"This call gives {name!r} a gradient that the DistributedDataParallel around it "
                "would not average, so the ranks would drift apart. Wrap a module that holds the "
                "Target in DDP instead, or make the Target of `ddp.module` and average yourself."
            )
