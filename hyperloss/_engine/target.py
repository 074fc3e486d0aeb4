"""The engine's public face."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import check_choice
from hyperloss._core.holder import Holder
from hyperloss._core.inventory import Inventory
from hyperloss._core.layout import Layout
from hyperloss._core.selection import Selection
from hyperloss._core.sets import SetsLike
from hyperloss._core.sizes import parse_bytes
from hyperloss._distributed.ranks import Distributed, check_distributed
from hyperloss._engine.arguments import Arguments
from hyperloss._engine.backends import ORDER
from hyperloss._engine.evaluator import Evaluator
from hyperloss._engine.losses import LossFn, NotAScalar, check_function
from hyperloss._engine.planner import Planner
from hyperloss._engine.sandbox.blueprint import LatestBlueprint
from hyperloss._engine.sandbox.draws import Seed

Randomness = Literal["different", "same", "error"]
Backend = Literal["auto", "vmap", "loop", "compile", "replay", "cudagraphs"]


class Target(Holder):
    """One unmodified module, evaluated at K parameter sets at once.

    Values, gradients and second derivatives are those of K separate copies of the module. The
    module is never changed. Its train or eval mode, device, dtype and unselected tensors are read
    anew on every call.

    Sets are a flat `[K, P]` tensor, a dict of name to `[K, *shape]`, or a list of K dicts. Buffers
    among them are per set, and are updated in place wherever the module would update its own. A
    dict may also hold settings, such as a dropout rate, as those from `stack` do.

    A Target is a module itself. As part of a larger one, it passes `to`, `train` and `state_dict`
    on to `module`, and lists the shared parameters as its own, but not those that sets replace.

    >>> target = hl.Target(nn.Linear(2, 1))
    >>> sets = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    >>> target(sets, torch.ones(2))
    tensor([[ 6.],
            [15.]])

    Args:
        module: The module to evaluate, which is then `target.module`.
        select: Which parameters make up a set: a name glob, module type, submodule, parameter or
            `predicate(name, parameter)`, or a list of these. None is every parameter.
        randomness: Whether dropout and other draws are "different" for each set, the "same" for
            all, or an "error".
        backend: "auto" runs small and medium models on the CPU in C++. Otherwise it replays small
            calls, runs others under vmap, and goes set by set where the code cannot be batched.
            "vmap" always uses vmap, and raises `BatchingError` there instead. "loop" always goes
            set by set. "compile" is as "auto", with `torch.compile` in place of vmap, which takes
            seconds to minutes at first. "replay" records the code once and replays its batched
            operators, at any size. "cudagraphs" also captures them in CUDA graphs, on CUDA.
        memory_limit: A bound on activation memory, in bytes or as a string such as "2GB".
        distributed: True, or a process group, makes `loss` split the sets over the ranks. All must
            then make the same calls with the same values, and each gets the whole result.
    """

    def __init__(
        self,
        module: nn.Module,
        select: Selection = None,
        *,
        randomness: Randomness = "different",
        backend: Backend = "auto",
        memory_limit: float | str | None = None,
        distributed: Distributed = False,
    ) -> None:
        super().__init__()
        check_choice("randomness", randomness, ("different", "same", "error"))
        check_choice("backend", backend, ORDER)
        check_distributed(distributed)
        self._layout, self._has_selection = Layout(module, select), select is not None
        self.module, self.training = module, module.training
        self._randomness = randomness
        self._planner = Planner(backend, parse_bytes(memory_limit))
        self._latest = LatestBlueprint(module)
        self._distributed = distributed

    @property
    def layout(self) -> Layout:
        """The names and shapes that make up a set, and their order in a flat one."""
        return self._layout

    @_torch.uncompiled
    def forward(self, sets: SetsLike, /, *args: Any, **kwargs: Any) -> Any:
        """`target(sets, ...)`: the module's output, with a leading K axis on every tensor."""
        return self._run(sets, _forward, args, kwargs, is_loss=False)

    @_torch.uncompiled
    def loss(self, sets: SetsLike, loss_fn: LossFn, /, *batch: Any, **kwargs: Any) -> Any:
        """`loss_fn(model, *batch)` for each set, as a `[K]` tensor.

        `loss_fn` is ordinary single-model code that returns a scalar. `model` acts as the module
        holding one set, with all its methods and submodules. This is faster than computing the
        loss from the module's outputs, and needs less memory. If you will not call backward, run
        it under `torch.no_grad()`, because gradients may be computed ahead of time.

        If `loss_fn` returns `(loss, extra)`, so does this, with `extra` stacked as by `map`.
        """
        return self._run(sets, loss_fn, batch, kwargs, is_loss=True)

    @_torch.uncompiled
    def map(self, sets: SetsLike, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fn(model, *args)` for each set: every tensor in the result gains a leading K axis."""
        return self._run(sets, fn, args, kwargs, is_loss=False)

    def _run(self, sets: SetsLike, fn: Any, args: Any, kwargs: Any, is_loss: bool) -> Any:
        """Run the call by the first shortcut whose guards hold, or else plan it."""
        module, seed = self._modules["module"], Seed()
        for shortcut in self._planner.shortcuts:
            if shortcut.is_loss is is_loss and (
                outcome := shortcut.run(sets, module, fn, args, kwargs, seed)
            ):
                return outcome.result
        distributed = self._distributed if is_loss else False
        evaluator = self._evaluator()
        return evaluator.evaluate(sets, fn, args, kwargs, is_loss, distributed, seed=seed).result

    @_torch.entry_point
    def explain(self, sets: SetsLike, /, *args: Any, **kwargs: Any) -> str:
        """How a call would run, and why.

        Pass the arguments of the call; for `loss` or `map`, the function first. The code is tried
        on the first sets. No buffer is updated, and torch's random state stays as it was.
        """
        fn: Callable[..., Any] = _forward
        if args and callable(args[0]):
            fn, args = args[0], args[1:]
            check_function(fn, "fn")
        evaluator = self._evaluator()
        checked = evaluator.read(sets)[1]
        arguments = Arguments(args, kwargs, checked.count)
        call = evaluator.call(checked, fn, arguments, is_loss=fn is not _forward, seed=Seed(0))
        try:
            lines = self._planner.explain(call)
        except NotAScalar:
            lines = self._planner.explain(call := replace(call, is_loss=False))
        if call.is_loss and self._distributed is not False:
            lines["ranks"] = "each runs its share of the sets in this way"
        sizes = f"K = {call.count}, P = {self._layout.size:,}"
        title = f"{type(self.module).__name__} at {sizes}, on {call.device}"
        return "\n".join([title, *(f"  {name + ':':10}{text}" for name, text in lines.items())])

    def __repr__(self) -> str:
        return (
            f"Target({type(self.module).__name__}, P={self._layout.size}, "
            f"randomness={self._randomness!r}, backend={self._planner.backend!r}, "
            f"memory_limit={self._planner.limit})"
        )

    def _replaced(self) -> list[Tensor]:
        parameters = Inventory(self.module).parameters
        return [parameters[name] for name in self._layout.shapes if name in parameters]

    def __getstate__(self) -> dict[str, Any]:
        """Copies and `torch.save` files hold its options as plain values, and none of its plans."""
        state = super().__getstate__()
        del state["_latest"]
        return state | {"_planner": (self._planner.backend, self._planner.limit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (
            "_runner" in state
        ):  # Release 0.1 saved no `_has_selection`, and trained all it selected.
            state |= {"_planner": state.pop("_runner"), "_has_selection": True}
        if isinstance(options := state["_planner"], tuple):  # Up to 0.2, it was the planner itself.
            state["_planner"] = Planner(*options)
        super().__setstate__(state | {"_latest": LatestBlueprint()})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Target":
        memo[id(self._distributed)] = self._distributed  # A process group cannot be copied.
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(deepcopy(self.__getstate__(), memo))
        return other

    def _evaluator(self) -> Evaluator:
        module: Any = self._modules["module"]  # Quicker than `nn.Module.__getattr__`.
        options = self._has_selection, self._randomness, self._planner, self._latest
        return Evaluator(module, self._layout, *options)


def check_target(target: object, caller: str) -> None:
    if not isinstance(target, Target):
        fix = " Pass `hyperloss.Target(module)`." if isinstance(target, nn.Module) else ""
        raise TypeError(f"{caller} takes a Target, but got {type(target).__name__}.{fix}")


def evaluator_of(target: Target, caller: str) -> Evaluator:
    """The way into the engine for the rest of the package."""
    check_target(target, caller)
    return target._evaluator()


def distribution_of(target: Target) -> Distributed:
    return target._distributed


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
