"""RNN, GRU and LSTM, as layers and as cells, which vmap does not support.

They are written out as linear and pointwise operations. Each layer's input projection is one
product over all time steps, so only the recurrent product is left inside the loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss import _internals
from hyperloss._engine.mode import Mode, rule
from hyperloss._engine.rules.dropout import drop
from hyperloss._engine.rules.linear import linear

State = tuple[Tensor, ...]  # (h,) or (h, c).
Gates = Callable[[Tensor, Tensor, State], State]  # Of the projected input and hidden state.


def adapt(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        # On CUDA this would move the weights into one block in place, the user's own included.
        vars(module)["flatten_parameters"] = lambda: None


def _tanh(seen: Tensor, recalled: Tensor, state: State) -> State:
    return ((seen + recalled).tanh(),)


def _relu(seen: Tensor, recalled: Tensor, state: State) -> State:
    return ((seen + recalled).relu(),)


def _gru(seen: Tensor, recalled: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    seen_gates, seen_new = seen.split(sizes, -1)
    recalled_gates, recalled_new = recalled.split(sizes, -1)
    reset, update = (seen_gates + recalled_gates).sigmoid().chunk(2, -1)
    new = (seen_new + reset * recalled_new).tanh()
    return (new + update * (state[0] - new),)


def _lstm(seen: Tensor, recalled: Tensor, state: State) -> State:
    enter, forget, new, leave = (seen + recalled).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


_CELLS: dict[Any, Gates] = {
    torch.rnn_tanh_cell: _tanh,
    torch.rnn_relu_cell: _relu,
    torch.gru_cell: _gru,
    torch.lstm_cell: _lstm,
}
_LAYERS: dict[Any, Gates] = {
    torch.rnn_tanh: _tanh,
    torch.rnn_relu: _relu,
    torch.gru: _gru,
    torch.lstm: _lstm,
}


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None = None


@rule(*_CELLS)
def cell(
    mode: Mode,
    op: Any,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _as_state(hx)
    if any(len(part) != len(input) for part in state):
        raise RuntimeError("The input and the hidden state have different batch sizes.")
    seen = linear(mode, F.linear, input, w_ih, b_ih)
    state = _CELLS[op](seen, linear(mode, F.linear, state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


@rule(*_LAYERS, always=True)
def layers(mode: Mode, op: Any, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    packed = not isinstance(args[2], bool)
    if packed:
        batch_sizes, hx, parameters, biased, depth, p, train, bidirectional = args
    else:
        hx, parameters, biased, depth, p, train, bidirectional, batch_first = args
    p = p if train and depth > 1 else 0.0
    # The native kernels draw their own dropout, and cuDNN's has no second derivative.
    if not p and not _internals.transformed() and input.device.type == "cpu":
        return op(input, *args)

    if packed:
        rows, sizes = input, batch_sizes.tolist()
    else:
        steps = input.transpose(0, 1) if batch_first else input
        rows, sizes = steps.flatten(0, 1), [steps.shape[1]] * len(steps)
    directions = 2 if bidirectional else 1
    weights = _group(parameters, depth * directions, biased)
    initial = list(zip(*(part.unbind() for part in _as_state(hx)), strict=True))
    final: list[State] = []
    for layer in range(depth):
        rows = drop(mode, rows, p) if layer else rows
        runs = [
            _scan(mode, _LAYERS[op], rows, sizes, initial[i], weights[i], bool(i % directions))
            for i in range(layer * directions, (layer + 1) * directions)
        ]
        rows = torch.cat([outputs for outputs, _ in runs], -1) if bidirectional else runs[0][0]
        final += [state for _, state in runs]
    if not packed:
        rows = rows.unflatten(0, steps.shape[:2])
        rows = rows.transpose(0, 1) if batch_first else rows
    return rows, *(torch.stack(part) for part in zip(*final, strict=True))


def _scan(
    mode: Mode,
    gates: Gates,
    rows: Tensor,
    sizes: list[int],
    state: State,
    weights: _Weights,
    backwards: bool,
) -> tuple[Tensor, State]:
    """One layer in one direction, over packed rows: step t holds the first `sizes[t]` sequences."""
    steps = linear(mode, F.linear, rows, weights.input, weights.input_bias).split(sizes)
    outputs = []
    for seen in reversed(steps) if backwards else steps:
        everyone = len(seen) == len(state[0])
        active = state if everyone else tuple(part[: len(seen)] for part in state)
        recalled = linear(mode, F.linear, active[0], weights.hidden, weights.hidden_bias)
        new = gates(seen, recalled, active)
        if weights.projection is not None:
            new = (linear(mode, F.linear, new[0], weights.projection), *new[1:])
        outputs.append(new[0])
        # The other sequences have ended or not begun, and keep their state.
        pairs = zip(new, state, strict=True)
        state = new if everyone else tuple(torch.cat([a, b[len(a) :]]) for a, b in pairs)
    return torch.cat(outputs[::-1] if backwards else outputs), state


def _group(parameters: Sequence[Tensor], count: int, biased: bool) -> list[_Weights]:
    each = len(parameters) // count
    groups: list[Any] = [parameters[i : i + each] for i in range(0, len(parameters), each)]
    return [_Weights(*g) if biased else _Weights(g[0], g[1], None, None, *g[2:]) for g in groups]


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)
