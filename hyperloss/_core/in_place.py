"""Writes in place that a `Trainer` has to know of: its own steps, and calls that update buffers."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from hyperloss import _torch

# For the memory of each buffer that `Trainer.sets` has given out, an object with a `let_go` method.
HANDOUTS_BY_BUFFER: WeakValueDictionary[int, Any] = WeakValueDictionary()


def before_write_back(buffers: Iterable[Tensor]) -> None:
    """A call is about to update these, which must not disturb the Trainer that they came from."""
    for key in map(_torch.memory_key, buffers if HANDOUTS_BY_BUFFER else ()):
        if (handout := HANDOUTS_BY_BUFFER.pop(key, None)) is not None:
            handout.let_go(key)


class InPlace:
    """Permission for one training step to overwrite some tensors, and a record of its progress.

    Overwritten values cannot be brought back, so a step that is interrupted from then on has to be
    finished. Python raises KeyboardInterrupt only between its own instructions. So each write is
    made and recorded within a single call of a built-in function.
    """

    def __init__(self, keys: Collection[Any]) -> None:
        self.keys = keys
        # Gives the outcome of the engine's call once anything has been overwritten, or else None.
        self.outcome: Callable[[], Any] = lambda: None
        # Completes the step from that outcome, and gives the next state. It may be called again.
        self.finish: Callable[[Any], Any] = lambda outcome: None
        self.begun: dict[str, Any] = {}  # How far `finish` has got with each weight.

    def close(self) -> None:
        """Free the step's tensors now. They are in a reference cycle with this record."""
        vars(self).clear()


class Overwritable(NamedTuple):
    """The same permission, in the terms of one kernel."""

    # The positions of an output, and of an input whose memory it may use.
    pairs: tuple[tuple[int, int], ...]
    step: InPlace
    read: Callable[[list[Any]], Any]  # Turns the kernel's outputs into the outcome of the call.

    def launch(self, kernel: Callable[[bytes], Any], argument: bytes, outputs: list[Any]) -> bool:
        """Call a C function that either fills `outputs`, or returns 0 and has changed nothing."""
        succeeded: list[Any] = []
        self.step.outcome = lambda: self.read(outputs) if any(succeeded) else None
        succeeded.extend(map(kernel, [argument]))
        return any(succeeded)
