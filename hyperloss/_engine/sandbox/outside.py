"""State that the code uses up as it runs: iterators, and random number generators outside torch.

K copies would each take the next batch or the next draw. So such code must run once for each set,
in turn, with no trial before it and no recomputation after. A generator can be rewound, so it
counts only once it is seen to move. An iterator cannot, so it counts if the code can reach it.
"""

import io
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from hyperloss._core.errors import listing
from hyperloss._engine.sandbox.blueprint import Blueprint
from hyperloss._engine.sandbox.influence import counted, influential
from hyperloss._engine.sandbox.reach import Reach

T = TypeVar("T")


class RunInTurn(BaseException):
    """The sets must each run once, one after another. Both texts are as in `Obstacle`.

    Random draws can be undone, so that the call can start again. An iterator's items cannot.
    """

    def __init__(self, cause: str, fix: str, is_random: bool = True) -> None:
        self.cause, self.fix, self.is_random = cause, fix, is_random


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


_MOST_GENERATORS = 16
_GLOBAL = (Generator("numpy.random", np.random), Generator("random", random))
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class OutsideState:
    """Watches what one call's code does to generators, iterators and counters.

    Args:
        known: The generators that earlier calls' code has named, by id. This call's are added.
        reach: Gives what the user's code can reach now.
        is_split: Whether ranks share the sets. Otherwise a rule deals with a `torch.Generator`.
    """

    def __init__(
        self, known: dict[int, Generator], reach: Callable[[], Reach], is_split: bool
    ) -> None:
        self._known, self._reach, self._is_split = known, reach, is_split
        self._states = {key: (g, g.state()) for key, g in known.copy().items()} if known else {}
        self._before: Reach | None = None

    def look(self, blueprint: Blueprint) -> None:
        """Find the generators and iterators that the code can reach, and save their states.

        This is too slow for every call, so it is done only before the code is recorded or tried.
        """
        if self._before is not None:
            return
        reach = self._before = self._reach()
        on_module = set(map(id, blueprint.values.leaves))
        named = [] if reach.names.isdisjoint(("random", "rvs")) else [*_GLOBAL]
        for key, (name, value) in reach.objects.items():
            cls = type(value)
            if issubclass(cls, _GENERATOR_TYPES) and not issubclass(cls, random.SystemRandom):
                named.append(Generator(name, value, key in on_module))
            elif self._is_split and issubclass(cls, torch.Generator):
                named.append(Generator(name, value))
            elif issubclass(cls, Iterator) and not issubclass(cls, io.IOBase):
                raise _refusal_or_turns(name, key in on_module)
        self._remember(named)
        self._states = {id(g.owner): (g, g.state()) for g in (*_GLOBAL, *named)} | self._states

    def watching(self, run: Callable[[], T]) -> T:
        """`run()`, which runs the user's code. If that draws, this undoes the draws and raises."""
        for _ in range(2):  # The first time, an import or another thread may have drawn.
            result = run()
            if not (moved := self.rewind()):
                return result
        self._remember(moved)
        raise max(moved, key=lambda generator: generator.is_on_module).refusal_or_turns()

    def rewind(self) -> list[Generator]:
        """Put back the generators that have moved since the call began, and return them."""
        moved = [(g, state) for g, state in self._states.values() if not _same(g.state(), state)]
        for generator, state in moved:
            generator.restore(state)
        return [generator for generator, _ in moved]

    def check_counters(self, repeats: bool) -> None:
        """Refuse code whose result depends on outside state that it changes.

        Args:
            repeats: Whether the trial runs agreed. Even then, a counter may change a later result.
        """
        if self._before is None:
            return
        before = self._before.amounts
        suspects, code = set(before), self._before.code
        if repeats:
            numbers = {
                name for name in suspects if not {int, float}.isdisjoint(map(type, before[name]))
            }
            suspects = numbers & counted(code) & influential(code) if numbers else set()
        after = self._reach().amounts if suspects else {}
        changed = sorted(name for name in suspects if before[name] != after.get(name))
        if changed or not repeats:
            what = listing(changed) or "something outside the module, such as a queue or a sampler,"
            raise ValueError(
                f"The model or loss changes {what} as it runs, and its result depends on that. But "
                "hyperloss may run it any number of times for one call. Update or take such values "
                "outside the call, and pass them in as arguments. If they are just random, use "
                'backend="loop".'
            )

    def _remember(self, generators: list[Generator]) -> None:
        self._known.update({id(generator.owner): generator for generator in generators})
        for key in [*self._known][:-_MOST_GENERATORS]:
            self._known.pop(key, None)


def _refusal_or_turns(iterator: str, is_on_module: bool) -> BaseException:
    fix = "Take the item outside the call, and pass it in as an argument."
    if is_on_module:
        return ValueError(
            f"The model uses `{iterator}`, an iterator on the module. The module is only read, "
            f"and the sets cannot each have a copy of an iterator. {fix}"
        )
    cause = f"it uses the iterator `{iterator}`, from which each set takes its own items"
    return RunInTurn(cause, fix, is_random=False)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def reach_of(
    blueprint: Blueprint, fn: Callable[..., Any], arguments: Iterable[Any], libraries: bool
) -> Reach:
    """What a call's function, its arguments, and the module's layers and hooks can reach."""
    layers = [part.original for part in blueprint.parts.values()]
    roots = [("fn", fn), *(("an argument", value) for value in arguments)]
    roots += [("the module", value) for value in (*layers, *blueprint.hooks)]
    return Reach(roots, libraries)
