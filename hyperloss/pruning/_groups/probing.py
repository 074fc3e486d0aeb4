"""Measuring what the outputs really lose when one layer is cut and refitted.

Each probe is one set of a Target. Those of neighbouring layers run together, so the layers before
them run once.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory
from hyperloss._engine import memory
from hyperloss.pruning._calls import losses_of
from hyperloss.pruning._refit.data import Data
from hyperloss.pruning._refit.outputs import Output, divergence, outputs_of, run_for_outputs

_TOGETHER = 4  # The most probes in one call.
_SHARE = 1 / 64  # Of the data.
_FEWEST_ROWS = 32  # With no more rows of outputs than this, probes are not trusted at all.


class Probes:
    """Collects probes, and runs them a few at a time.

    Attributes:
        trust: From 0 to 1, by how many rows of outputs a probe has. At 0, none is worth running.
        divergences: By the name under which each probe was added. `flush` completes them.
    """

    def __init__(self, data: Data) -> None:
        self._data, self._tensors = data, Inventory(data.module).tensors
        self._pieces = data.held_out[: data.count(_SHARE, data.held_out)]
        self._dense = [run_for_outputs(data.module, data.module, piece) for piece in self._pieces]
        rows = sum(len(outputs[0].rows) for outputs in self._dense)
        self.trust = max(1 - _FEWEST_ROWS / max(rows, 1), 0)
        self._output_bytes = max(sum(o.rows.nbytes for o in outputs) for outputs in self._dense)
        self._waiting: dict[str, Mapping[str, Tensor]] = {}
        self.divergences: dict[str, float] = {}

    def add(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """A probe is the dense module with new values for a few tensors."""
        self._waiting[name] = tensors
        size = sum(t.nbytes for probe in self._waiting.values() for t in probe.values())
        count = len(self._waiting)
        if count >= _TOGETHER or (size + self._output_bytes) * (count + 1) > self._data.memory / 3:
            self.flush()

    def flush(self) -> None:
        probes, self._waiting, module = self._waiting, {}, self._data.module
        names = dict.fromkeys(name for probe in probes.values() for name in probe)
        if not names:
            return
        own = self._tensors
        sets = {
            n: torch.stack([p.get(n, own[n]).to(own[n]) for p in probes.values()]) for n in names
        }
        select = [own[name] for name in names if isinstance(own[name], nn.Parameter)]
        losses_for = losses_of(module, select)

        def loss(model: nn.Module, args: Any, kwargs: Any, dense: list[Output]) -> Tensor:
            return divergence(dense, outputs_of(module, args, kwargs, model(*args, **kwargs)))

        pairs = zip(self._pieces, self._dense, strict=True)
        losses = [losses_for(sets, loss, *p.cloned().arguments(), dense) for p, dense in pairs]
        self.divergences |= zip(probes, torch.stack(losses).mean(0).tolist(), strict=True)
        del sets, probes
        memory.trim_heap()
