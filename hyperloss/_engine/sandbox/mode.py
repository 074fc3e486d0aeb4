"""The torch function mode under which the user's code runs."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.operations import METADATA, tensors_in, writes_first_argument
from hyperloss._engine.autograd.walking import Boundary
from hyperloss._engine.devices import autocast
from hyperloss._engine.sandbox import stand_ins, strides
from hyperloss._engine.sandbox.draws import Draws
from hyperloss._engine.sandbox.lender import Lender, may_write
from hyperloss._engine.sandbox.module_copy import ModuleCopy
from hyperloss._engine.sandbox.placeholder import Placeholder
from hyperloss._engine.sandbox.prefix import PRODUCTS, Prefix
from hyperloss._torch.autocast import any_autocast

Rule = Callable[..., Any]

# Filled by `rule`: operation -> (its replacement, whether that applies without vmap too).
_RULES: dict[Callable[..., Any], tuple[Rule, bool]] = {}

# Filled by `factored_rule`: operation -> its replacement where a weight is held in parts.
_FACTORED_RULES: dict[Callable[..., Any], Rule] = {}

_NUMBERS, _TENSORS = frozenset({int, float, bool, type(None)}), (Tensor, torch.nn.Parameter)

# Python wrappers in these modules are entered, so their argument checks run as usual, and rules and
# write protection meet the primitive operations inside: `relu_` rather than `relu(inplace=True)`.
_TRANSPARENT = ("torch.nn.functional", "torch.nn.init")


def rule(*operations: Callable[..., Any], always: bool = False) -> Callable[[Rule], Rule]:
    """Register `replacement(mode, operation, *args, **kwargs)` for some torch operations.

    It applies under a `torch.func` transform and in a recording. With `always`, it also applies to
    a set that runs alone.
    """

    def register(replacement: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operations, (replacement, always)))
        return replacement

    return register


def factored_rule(*operations: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """As `rule`, for calls that have a `Placeholder` among their arguments.

    To decline, the replacement calls the operation, and the weight is built in full.
    """

    def register(replacement: Rule) -> Rule:
        _FACTORED_RULES.update(dict.fromkeys(operations, replacement))
        return replacement

    return register


class Mode(TorchFunctionMode):
    """Sends each torch operation of one tile past write protection, then to its rule if any.

    Args:
        lender: The tensors that the tile borrows.
        draws: Its random streams.
        copy: Its private copy of the module, if it has one.
        recording: Whether the operations go into a graph, which must hold for any values and be
            differentiable to any order.
    """

    def __init__(
        self, lender: Lender, draws: Draws, copy: ModuleCopy | None, recording: bool = False
    ) -> None:
        super().__init__()
        self.lender = lender
        self.draws = draws
        self.count = len(draws.sets)  # The number of sets in the tile.
        self.replaced, self.modules = (copy.replaced, copy.copies) if copy else ({}, [])
        self.stand_ins = copy.stand_ins if copy else stand_ins.StandIns(())
        self.recording = recording
        self.level = 0 if draws.anchor is None else _torch.current_level()
        # Whether the code leaves the backward pass alone, and can be run again with one result.
        self.pure = True
        self.second_order = False  # Whether its gradient is known to be differentiated again.
        self.rules_applied = 0
        self.failure: BaseException | None = None
        self.folded: Any = None  # What the convolution rules last returned, and its other form.
        self.results: list[weakref.ref[Tensor]] = []  # Under vmap, all that the code has made.
        self.boundary: Boundary | None = None
        self.prefix: Prefix | None = None
        self._context = _context()
        self._plain: set[Any] = set()  # The functions that have passed `_only_reads`.
        # The ids of tensors that have been checked, or made here. If one is freed, only a tensor
        # that is made during the call can get its id.
        self._known: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, known = kwargs or {}, self._known
        if func in self._plain and not (
            kwargs or self.lender.aliases.outdated or _torch.transformed()
        ):
            for arg in args:  # This loop is the mode's main overhead for a set that runs alone.
                if type(arg) not in _NUMBERS and not (type(arg) in _TENSORS and id(arg) in known):
                    break
            else:
                if type(result := func(*args)) is Tensor:
                    known.add(id(result))
                return result
        if func in METADATA:
            return func(*args, **kwargs)
        if func in stand_ins.QUESTIONS:
            answer = self.stand_ins.answer(func, args, kwargs)
            if answer is not NotImplemented:
                return answer
        for cls in types:
            # A subclass goes first, as it does outside. What it then calls comes back here.
            if cls is not Tensor and cls is not Placeholder and _torch.handles_functions(cls):
                with self:
                    answer = cls.__torch_function__(func, types, args, kwargs)
                if answer is not NotImplemented:
                    return answer
        named = func  # If a patch came before our import, the rule is registered for the patch.
        func = _torch.unreplaced(func) if type(func) is FunctionType else func
        replacement, always = _RULES.get(func if func in _RULES else named, (None, False))
        if replacement is not None and not (always or self.general()):
            replacement = None
        if replacement is None and type(func) is FunctionType and func.__module__ in _TRANSPARENT:
            with self:
                return _torch.enter(func, types, args, kwargs)

        for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
            if type(tensor) is Placeholder:
                # Inside a custom `autograd.Function` or a transform, its parts are out of reach.
                replacement = _FACTORED_RULES.get(func) if _context() == self._context else None
                tensor = tensor.held.base
            elif id(tensor) in self.replaced:
                self._check_stray(tensor)
            elif id(tensor) in known:
                continue
            else:
                known.add(id(tensor))
            if self.boundary is not None:
                self.boundary.note([tensor])
        if named is func and not (always or self.general()) and self._only_reads(func):
            self._plain.add(func)
        try:
            if self.lender.aliases.outdated:
                self.lender.before_read(tensors_in((*args, *kwargs.values())))
            self.lender.before_call(func, args, kwargs)
            run = func if replacement is None else partial(replacement, self, func)
            self.rules_applied += replacement is not None
            if any_autocast() and Placeholder not in types and (replacement or self.general()):
                run = partial(autocast.call, run, func)
            if self.prefix is not None and func in PRODUCTS and not kwargs:
                result = self.prefix.result(partial(run, *args), func, args)
            else:
                result = run(*args, **kwargs)
            if self._needs_strides(replacement, always, result) and not writes_first_argument(func):
                result = strides.as_in_torch(result, func, args, kwargs, always and not self.level)
        except Exception as error:
            # If the model catches this, it takes a branch that a set on its own might not have.
            if self.level and not isinstance(error, AttributeError | TypeError):
                self.failure = self.failure or error
            raise
        if type(result) is Tensor and id(result) not in self.replaced:
            known.add(id(result))
        if self.level:
            self.results += map(weakref.ref, tensors_in([result]))
        return result

    def _only_reads(self, func: Any) -> bool:
        """Whether `func` needs nothing of this mode, in a set that runs alone."""
        is_shared = self.prefix is not None and func in PRODUCTS
        return not (is_shared or func in stand_ins.QUESTIONS or may_write(func))

    def _needs_strides(self, replacement: Rule | None, always: bool, result: Any) -> bool:
        """Whether `result` must be given the strides that torch's own kernel would give it.

        Under vmap, rules choose strides for speed, until the code is seen to depend on them.
        """
        if self.level:
            return self.lender.precautions.exact_strides and self.is_innermost()
        if replacement is None or not self.is_innermost():
            return False
        # The other rules replace kernels whose results are contiguous, or like their input.
        return always or (type(result) is Tensor and not result.is_contiguous())

    def is_innermost(self) -> bool:
        """Whether the code is outside any `torch.func` transform of its own."""
        return _torch.current_level() == self._context[1]

    def general(self) -> bool:
        """Whether an operation must be able to batch and to differentiate to any order."""
        return self.recording or _torch.transformed()

    def is_plain(self) -> bool:
        """Whether no recording or transform is active, apart from the engine's own vmap."""
        only_own = _torch.current_level() == self.level <= 1 and not _torch.in_forward_mode()
        return only_own and not self.recording

    def varies(self, tensor: Tensor | None) -> bool:
        """Whether `tensor` is batched over the tile's sets."""
        return bool(self.level) and tensor is not None and _torch.is_batched(tensor, self.level)

    def stacked(self, tensor: Tensor | None) -> Tensor | None:
        """The `[tile, ...]` tensor behind one that varies, for a rule that does its own batching.

        None if it is shared, or if any transform of the user's is active too.
        """
        if tensor is None or not self.level == _torch.current_level() == 1:
            return None
        return _torch.unbatch(tensor, self.level)

    def for_each(self, tensor: Tensor) -> Tensor:
        """As `stacked`, but a shared tensor is expanded to `[tile, ...]`."""
        stacked = self.stacked(tensor)
        return tensor.expand(self.count, *tensor.shape) if stacked is None else stacked

    def unstacked(self, tensor: Tensor) -> Tensor:
        """The inverse of `stacked`."""
        return _torch.rebatch(tensor, self.level)

    def overwrite(self, tensor: Tensor, value: Tensor) -> Tensor:
        """Finish an in-place operation that gives `tensor` this value.

        A shared tensor has no room for a value that varies by set. Most callers go on with what
        the operation returns, so that is enough; one that reads `tensor` again is stopped.
        """
        if self.varies(tensor) or not self.varies(value):
            return tensor.copy_(value)
        self.lender.aliases.skipped_write(tensor)
        return value

    def _check_stray(self, tensor: Tensor) -> None:
        """Raise if the model, and not the loss, uses a module tensor that the set replaces."""
        inside = {id(module) for module in self.modules}
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in inside:
                raise RuntimeError(
                    f"The model uses the module's own {self.replaced[id(tensor)]!r} instead of the "
                    "set's, through a global variable or an object that cannot be copied. Reach it "
                    "through `self`. If you pass it to the model on purpose, pass a `.clone()`."
                )
            frame = frame.f_back


def _context() -> tuple[bool, int]:
    return torch.is_grad_enabled(), _torch.current_level()
