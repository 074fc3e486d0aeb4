"""The engine as the rest of the package sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.sets import Sets, SetsLike, read_sets
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import sharding
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.autograd_nodes import behind, leaves_of
from hyperloss._engine.call import Call, Update
from hyperloss._engine.losses import check_function
from hyperloss._engine.outcomes import Outcome
from hyperloss._engine.planner import Planner
from hyperloss._engine.sandbox.blueprint import Blueprint, LatestBlueprint
from hyperloss._engine.sandbox.draws import Seed
from hyperloss._engine.sandbox.settings import check_not_read


class Evaluator(NamedTuple):
    """One module, with the options and the caches under which it is evaluated."""

    module: nn.Module
    layout: Layout
    has_selection: bool  # Whether the user gave a `select`.
    randomness: str
    planner: Planner
    latest: LatestBlueprint

    def read(self, sets: SetsLike) -> tuple[Inventory, Sets]:
        """What the module holds now, and `sets` checked against that."""
        inventory = self.latest.of(self.module).inventory
        return inventory, read_sets(sets, self.layout, inventory)

    def call(
        self,
        sets: Sets,
        fn: Callable[..., Any],
        arguments: Arguments,
        is_loss: bool,
        seed: Seed,
        update: Update | None = None,
        blueprint: Blueprint | None = None,
    ) -> Call:
        blueprint = blueprint or self.latest.of(self.module)
        return Call(
            blueprint, self.layout, sets, fn, arguments, is_loss, self.randomness, seed, update
        )

    def evaluate(
        self,
        sets: SetsLike,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_loss: bool,
        distributed: Distributed = False,
        keeps_writes: bool = False,
    ) -> Outcome:
        """Run `fn` for sets as users give them, and update the buffers among them."""
        # A transform's tensors cannot be sent, so under one, each rank runs all the sets.
        if distributed is False or _torch.transformed():
            checked, call = self._checked_call(sets, fn, args, kwargs, is_loss, keeps_writes)
            if call.blueprint.averages_over_ranks and distributed is False:
                _check_nothing_to_average(call)
            outcome = self.planner.run(call)
        else:
            with Ranks(distributed, self.module).together() as ranks:
                checked, call = self._checked_call(sets, fn, args, kwargs, is_loss, keeps_writes)
                outcome = sharding.evaluate(call, self.planner, ranks)
        if checked.buffers:
            checked.write_back(outcome[1])
        return outcome

    def _checked_call(
        self,
        sets: SetsLike,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_loss: bool,
        keeps_writes: bool,
    ) -> tuple[Sets, Call]:
        check_function(fn, "loss_fn" if is_loss else "fn")
        blueprint = self.latest.of(self.module)
        checked = read_sets(sets, self.layout, blueprint.inventory)
        check_not_read(checked.tensors.values(), fn)
        arguments = Arguments(args, kwargs, checked.count)
        call = self.call(checked, fn, arguments, is_loss, Seed(), blueprint=blueprint)
        call.keeps_writes = keeps_writes
        return checked, call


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
