"""State that the code uses up as it runs: iterators, and random number generators outside torch.

K copies would each take the next batch or the next draw. So such code must run once for each set,
in turn, with no trial before it and no recomputation after. A generator can be rewound, so it
counts only once it is seen to move. An iterator cannot, so it counts if the code can reach it.
"""

import io
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.reach import Reach


class RunInTurn(BaseException):
    """The sets must each run once, one after another. Both texts are as in `Obstacle`."""

    def __init__(self, cause: str, fix: str, can_restart: bool = True) -> None:
        self.cause, self.fix, self.can_restart = cause, fix, can_restart


class Generator(NamedTuple):
    """A generator of random numbers, other than torch's global ones."""

    name: str
    owner: Any
    is_on_module: bool = False

    def state(self) -> Any:
        if isinstance(self.owner, np.random.Generator):
            return self.owner.bit_generator.state
        if isinstance(self.owner, torch.Generator):
            return self.owner.get_state()
        if hasattr(self.owner, "get_state"):
            return self.owner.get_state(legacy=False)
        return self.owner.getstate()

    def restore(self, state: Any) -> None:
        if isinstance(self.owner, np.random.Generator):
            self.owner.bit_generator.state = state
        elif hasattr(self.owner, "set_state"):
            self.owner.set_state(state)
        else:
            self.owner.setstate(state)

    def refusal_or_turns(self) -> BaseException:
        """What to raise once the code has drawn from it."""
        fix = "Draw with torch, as in `torch.rand`, or draw outside and pass the values in."
        if self.is_on_module:
            return ValueError(
                f"The model draws from `{self.name}`, a generator on the module. The module is "
                f"only read, so every set and every call would get the same numbers. {fix}"
            )
        return RunInTurn(f"it draws from `{self.name}`, which the sets must use in turn", fix)


GLOBAL_GENERATORS = (Generator("numpy.random", np.random), Generator("random", random))
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class Rewinder:
    """Holds the states that some generators had when a call began."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Generator, Any]] = {}

    def watch(self, generators: Iterable[Generator]) -> None:
        for generator in generators:
            if id(generator.owner) not in self._states:
                self._states[id(generator.owner)] = generator, generator.state()

    def rewind(self) -> list[Generator]:
        """Put back those that have moved, and return them."""
        moved = [(g, state) for g, state in self._states.values() if not _same(g.state(), state)]
        for generator, state in moved:
            generator.restore(state)
        return [generator for generator, _ in moved]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def reach_of(
    blueprint: Blueprint, fn: Callable[..., Any], arguments: Iterable[Any], libraries: bool
) -> Reach:
    """What a call's function, its arguments, and the module's layers and hooks can reach."""
    parts = blueprint.parts.values()
    hooks = [hook for part in parts for table in part.hooks.values() for _, hook in table]
    roots = [("fn", fn), *(("an argument", value) for value in arguments)]
    roots += [("the module", value) for value in (*(part.original for part in parts), *hooks)]
    return Reach(roots, libraries)


def generators_of(
    blueprint: Blueprint, fn: Callable[..., Any], arguments: Iterable[Any], is_split: bool
) -> list[Generator]:
    """The generators that the user's code names. It raises if that code can reach an iterator.

    A rule has the sets use a `torch.Generator` in turn, unless they are split over ranks.
    """
    reach = reach_of(blueprint, fn, arguments, libraries=False)
    on_module = set(map(id, blueprint.values.leaves))
    found = [] if reach.names.isdisjoint(("random", "rvs")) else [*GLOBAL_GENERATORS]
    for key, (name, value) in reach.objects.items():
        cls = type(value)
        if issubclass(cls, _GENERATOR_TYPES) and not issubclass(cls, random.SystemRandom):
            found.append(Generator(name, value, key in on_module))
        elif is_split and issubclass(cls, torch.Generator):
            found.append(Generator(name, value))
        elif issubclass(cls, Iterator) and not issubclass(cls, io.IOBase):
            fix = "Take the item outside the call, and pass it in as an argument."
            if key in on_module:
                raise ValueError(
                    f"The model uses `{name}`, an iterator on the module. The module is only read, "
                    f"and the sets cannot each have a copy of an iterator. {fix}"
                )
            cause = f"it uses the iterator `{name}`, from which each set takes its own items"
            raise RunInTurn(cause, fix, can_restart=False)
    return found
