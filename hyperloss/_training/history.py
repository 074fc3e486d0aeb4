"""The last few values of a module's parameters, and gradients at them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.derived import Indices
from hyperloss._core.errors import check_count, listing
from hyperloss._core.inventory import Inventory
from hyperloss._core.numerics import is_continuous
from hyperloss._core.selection import Selection
from hyperloss._engine import LossFn, Planner, Target, attach, evaluator_of, without_extra
from hyperloss._training.saving import check_version

_VERSION = 1
_ALIVE: WeakSet["History"] = WeakSet()


class History:
    """A ring buffer of the module's last `size` parameter sets, with its buffers.

    After a `resize` or `freeze` that changes which units its sets hold, it refuses to go on.

    >>> module = nn.Linear(1, 1, bias=False)
    >>> history = hl.History(module, size=2)
    >>> for value in (1.0, 2.0, 3.0):
    ...     _ = nn.init.constant_(module.weight, value)
    ...     history.push()
    >>> history.stack()["weight"].flatten()
    tensor([2., 3.])
    >>> _ = history.backward(hl.supervised(nn.MSELoss()), torch.ones(1), torch.zeros(1), delay=1)
    >>> module.weight.grad  # Of w^2, at w = 2.
    tensor([[4.]])

    Args:
        module: The module that is being trained.
        size: How many sets to keep. Their memory is allocated at once.
        select: Which parameters to keep, as for `Target`. The others are always the live ones.
        device: Where to keep them. By default, beside the module's own.
        dtype: A floating-point dtype to keep the parameters in, to save memory.
    """

    def __init__(
        self,
        module: nn.Module,
        size: int,
        *,
        select: Selection = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_count("size", size, 1)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, but got {dtype!r}.")
        self._target, self._size, self._pushes = Target(module, select), int(size), 0
        inventory, self._ring = Inventory(module), {}
        for name in (*self._target.layout.shapes, *inventory.buffers):
            live = inventory.tensors[name]
            cast = live.is_floating_point() and name in inventory.parameters
            options: Any = {"device": device, "dtype": dtype if cast else None}
            self._ring[name] = live.new_zeros(size, *live.shape, **options)
        self._resized: str | None = None  # A tensor whose units have changed since the last push.
        _ALIVE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_resized": None} | state)
        _ALIVE.add(self)

    @property
    def size(self) -> int:
        """The most sets that are kept. `len` gives how many there are now."""
        return self._size

    def __len__(self) -> int:
        return min(self._pushes, self._size)

    def __repr__(self) -> str:
        return f"History({type(self._target.module).__name__}, {len(self)} of {self._size} sets)"

    @_torch.entry_point
    def push(self) -> None:
        """Copy in the module's present values, over the oldest set if the ring is full."""
        live = self._inventory().tensors
        row = self._pushes % self._size
        copies = [(ring[row], live[name].detach()) for name, ring in self._ring.items()]
        self._write(copies, _pushes=self._pushes + 1)

    def _write(self, copies: list[tuple[Tensor, Tensor]], **attributes: Any) -> None:
        """Copy and assign in one call of a built-in function, which Ctrl-C cannot interrupt."""
        calls: list[Any] = [partial(destination.copy_, source) for destination, source in copies]
        calls.append(partial(vars(self).update, attributes))
        with _torch.ignoring_function_modes():
            list(map(operator.call, calls))

    @_torch.uncompiled
    def stack(self) -> dict[str, Tensor]:
        """Copies of all the sets, oldest first, on the module's devices and in its dtypes."""
        return self._take(range(len(self) - 1, -1, -1))

    @_torch.uncompiled
    def sample(
        self, n: int, *, generator: torch.Generator | None = None, replacement: bool = True
    ) -> dict[str, Tensor]:
        """Copies of `n` sets, drawn uniformly by `generator` or else by torch's global one."""
        check_count("n", n, 1)
        self._check_filled()
        if not replacement and n > len(self):
            raise ValueError(f"Cannot draw {n} different sets, since there are only {len(self)}.")
        weights = torch.ones(len(self), device=generator.device if generator else "cpu")
        return self._take(torch.multinomial(weights, n, replacement, generator=generator).tolist())

    @_torch.entry_point
    def backward(
        self,
        loss_fn: LossFn,
        /,
        *batch: Any,
        delay: int | Sequence[int] | Tensor = 0,
        **kwargs: Any,
    ) -> Tensor:
        """Add the gradient at an earlier set to the live parameters' `.grad`; return the losses.

        The live buffers are used, and are updated as by one forward. With several delays, both the
        gradient and that update are the mean over them. The live weights change only if the forward
        writes to its weights, as `Embedding(max_norm=...)` does: it then runs on them too.
        Gradients are always dense. With a `GradScaler`, scale the loss inside `loss_fn`.

        Args:
            loss_fn: `loss_fn(model, *batch, **kwargs)`, a scalar. Any extra result is dropped.
            delay: How many pushes back, or several such numbers. 0 is the newest set. Until the
                ring has filled, a delay past its oldest set means that one.

        Returns:
            A `[K]` tensor with the loss at each delay, detached.
        """
        delays, inventory = self._read_delays(delay), self._inventory()
        stale = self._take(delays, list(self._target.layout.shapes))
        evaluator = evaluator_of(self._target, "History")
        if len(delays) == 1:  # With torch's own kernels, a delay of 0 is ordinary training exactly.
            evaluator = evaluator._replace(planner=Planner("loop", None).kept_for(evaluator.module))
        run = partial(
            evaluator.evaluate,
            fn=loss_fn,
            args=batch,
            kwargs=kwargs,
            is_loss=True,
            keeps_writes=True,
        )
        with torch.enable_grad():
            sets = {n: _standing_for(inventory.parameters[n], v) for n, v in stale.items()}
            result, written = run(sets)
            losses = without_extra(result)
            if rewritten := written.keys() & stale.keys():
                live = {n: inventory.parameters[n].expand_as(v) for n, v in stale.items()}
                own = run(live)[1]
                written |= {name: own.get(name, live[name])[:1] for name in rewritten}
            losses.mean().backward()
        with torch.no_grad():
            for name, rows in written.items():
                inventory.tensors[name].copy_(rows.mean(0) if is_continuous(rows) else rows[0])
        return losses.detach()

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the sets as they are stored, oldest first, and the version of this format."""
        rows = self._rows(range(len(self) - 1, -1, -1))
        sets = {f"sets.{name}": ring[rows] for name, ring in self._ring.items()}
        return {"version": torch.tensor(_VERSION, device="cpu"), **sets}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the sets with those of `state`. If it has more than `size`, keep the newest.

        Sets of other names, shapes or frozen parts are refused, and nothing then changes.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("This is not the state dict of a History: it has no 'version'.")
        check_version(int(state["version"]), _VERSION)
        sets = {
            key.removeprefix("sets."): value for key, value in state.items() if key != "version"
        }
        if mismatched := sorted(sets.keys() ^ self._ring.keys()):
            raise ValueError(
                f"Only one of the state dict and this History has {listing(mismatched)}."
            )
        if others := [
            name for name, value in sets.items() if not (isinstance(value, Tensor) and value.ndim)
        ]:
            raise ValueError(
                f"The state dict is damaged: {listing(others)} is not a stack of sets."
            )
        count, live = len(next(iter(sets.values()))), Inventory(self._target.module).tensors
        for name, ring in self._ring.items():
            if sets[name].shape != (count, *ring.shape[1:]):
                raise ValueError(
                    f"The state dict has shape {list(sets[name].shape)} for {name!r}, "
                    f"but expected {[count, *ring.shape[1:]]}."
                )
            dtype = sets[name].dtype
            if dtype != ring.dtype and not (dtype.is_floating_point and ring.is_floating_point()):
                raise ValueError(
                    f"The state dict has dtype {dtype} for {name!r}, but expected {ring.dtype}."
                )
            if type(live.get(name)) is Indices and (sets[name] != live[name].to(sets[name])).any():
                raise ValueError(
                    f"Other parts of {name.rpartition('_')[0]!r} are frozen now than in the state "
                    "dict. Freeze the same parts first."
                )
        kept = min(count, self._size)
        newest = {name: value.detach()[count - kept :] for name, value in sets.items()}
        copies = [(ring[:kept], newest[name].to(ring.device)) for name, ring in self._ring.items()]
        self._write(copies, _pushes=kept, _resized=None)

    def _inventory(self) -> Inventory:
        inventory = Inventory(self._target.module)
        for name, ring in self._ring.items():
            if name not in inventory.tensors or inventory.tensors[name].shape != ring.shape[1:]:
                raise ValueError(
                    f"The module has changed shape: it no longer has {name!r} of shape "
                    f"{list(ring.shape[1:])}. Make a new History."
                )
            live = inventory.tensors[name]
            if self._pushes and type(live) is Indices and not live.equal(ring[0].to(live.device)):
                raise ValueError(
                    f"Other parts of {name.rpartition('_')[0]!r} are frozen now than in the stored "
                    "sets. Make a new History."
                )
        if self._resized:
            raise ValueError(
                f"The module has been resized, so {self._resized!r} has other units than in the "
                "stored sets. Make a new History."
            )
        return inventory

    def _check_filled(self) -> None:
        if not self._pushes:
            raise ValueError("The History is empty. Call `push()` first.")

    def _read_delays(self, delay: Any) -> list[int]:
        given = delay.tolist() if hasattr(delay, "tolist") else delay
        delays = given if isinstance(given, Sequence) else [given]
        if not delays:
            raise ValueError("delay is empty, but at least one is needed.")
        for value in delays:
            check_count("delay", value, 0)
            if value >= self._size:
                raise ValueError(
                    f"A delay of {value} needs a History of size {value + 1}, not {self._size}."
                )
        return [min(int(value), len(self) - 1) for value in delays]

    def _rows(self, delays: Sequence[int]) -> list[int]:
        return [(self._pushes - 1 - delay) % self._size for delay in delays]

    def _take(self, delays: Sequence[int], names: Sequence[str] = ()) -> dict[str, Tensor]:
        self._check_filled()
        live, rows = self._inventory().tensors, self._rows(delays)
        return {name: self._ring[name][rows].to(live[name]) for name in names or self._ring}


def units_changed(tensors: Iterable[Tensor]) -> None:
    """Invalidate each History of these resized tensors, even if their shapes are unchanged."""
    changed = set(map(id, tensors))
    for history in filter(len, _ALIVE):
        for name, tensor in Inventory(history._target.module).tensors.items():
            if id(tensor) in changed and name in history._ring:
                history._resized = name


def _standing_for(live: Tensor, earlier: Tensor) -> Tensor:
    """K earlier values of a parameter, whose gradients go to the live one."""
    return attach([earlier.detach()], [live], lambda node, saved, grads: [grads[0].sum(0)])[0]
