"""RNN, GRU and LSTM, as layers and as cells, which vmap does not support.

They are written out as linear and pointwise operations. Each layer's input projection is one
product over all time steps, so only the recurrent product is left inside the loop. Where torch's
own layer is faster, it runs on all sets as one batch if they share the weights, or else set by set.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._engine.autograd.node import differentiable_twice
from hyperloss._engine.devices import policy
from hyperloss._engine.fallback import Unbatchable
from hyperloss._engine.sandbox.mode import Mode, rule
from hyperloss._engine.vmap.rules.common import Op
from hyperloss._engine.vmap.rules.random import drop
from hyperloss._torch.autocast import autocast_dtype, lowered
from hyperloss._torch.backends import without_cudnn_and_onednn

Hidden = tuple[Tensor, ...]  # (h,) or (h, c).


class _Weights(NamedTuple):
    """The weights of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None = None


# One time step: (projected input, state, transposed hidden weights, hidden bias) -> state. Each
# tensor has a leading axis of sets. Only a GRU uses the hidden bias here; the other cells have it
# added to the input bias.
_TimeStep = Callable[[Tensor, Hidden, Tensor, Tensor | None], Hidden]


def adapt(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        # On CUDA, this method would move the weights, the user's included, into one buffer.
        vars(module)["flatten_parameters"] = lambda: None


def _tanh(projected: Tensor, state: Hidden, w_hh: Tensor, b_hh: Tensor | None) -> Hidden:
    return (torch.baddbmm(projected, state[0], w_hh).tanh(),)


def _relu(projected: Tensor, state: Hidden, w_hh: Tensor, b_hh: Tensor | None) -> Hidden:
    return (torch.baddbmm(projected, state[0], w_hh).relu(),)


def _gru(projected: Tensor, state: Hidden, w_hh: Tensor, b_hh: Tensor | None) -> Hidden:
    recurrent = state[0] @ w_hh if b_hh is None else torch.baddbmm(b_hh[:, None], state[0], w_hh)
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    input_gates, input_new = projected.split(sizes, -1)
    hidden_gates, hidden_new = recurrent.split(sizes, -1)
    reset_gate, update_gate = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
    new_gate = (input_new + reset_gate * hidden_new).tanh()
    return (new_gate + update_gate * (state[0] - new_gate),)


def _lstm(projected: Tensor, state: Hidden, w_hh: Tensor, b_hh: Tensor | None) -> Hidden:
    gates = torch.baddbmm(projected, state[0], w_hh)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, -1)
    # tanh is several times slower on strided input, so a contiguous copy pays for itself.
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.contiguous().tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


_STEPS: dict[str, _TimeStep] = {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}
_CELLS = {getattr(torch, f"{name}_cell"): step for name, step in _STEPS.items()}
_LAYERS = {getattr(torch, name): step for name, step in _STEPS.items()}


@rule(*_CELLS)
def cell(
    mode: Mode,
    op: Op,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | Hidden:
    state = _as_state(hx)
    if any(len(part) != len(input) for part in state):
        raise RuntimeError("The input and the hidden state have different batch sizes.")
    if policy.autocast_lowers_recurrent_state(input, is_plain_lstm=False):
        state = tuple(map(lowered, state))
    weights = _Weights(w_ih, w_hh, b_ih, b_hh)
    _, state = _scan(mode, _CELLS[op], input, [len(input)], state, weights, backwards=False)
    return state[0] if isinstance(hx, Tensor) else state


@rule(*_LAYERS, always=True)
def layers(mode: Mode, op: Op, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    packed = not isinstance(args[2], bool)
    if packed:
        batch_sizes, hx, parameters, has_biases, num_layers, p, train, bidirectional = args
    else:
        hx, parameters, has_biases, num_layers, p, train, bidirectional, batch_first = args
    if not (train and num_layers > 1) and (isinstance(p, Tensor) or p):
        place = 5 if packed else 4
        p, args = 0.0, (*args[:place], 0.0, *args[place + 1 :])
    # torch's kernels draw their own dropout.
    drops = isinstance(p, Tensor) or p != 0
    mode.draws.operations += 0 if drops else num_layers - 1  # As in the rule for dropout.
    if not drops and mode.is_plain() and policy.uses_recurrent_kernels(input.device):
        if not mode.level and policy.recurrent_kernels_differentiate_twice(input.device):
            return op(input, *args)
        if not packed and (found := _by_torch(mode, op, input, *args)):
            return found

    if packed:
        with _torch.untransformed():
            rows, sizes = input, _torch.physical(batch_sizes).tolist()
    else:
        steps = input.transpose(0, 1) if batch_first else input
        rows, sizes = steps.flatten(0, 1), [steps.shape[1]] * len(steps)
    directions = 2 if bidirectional else 1
    weights = _group(parameters, num_layers * directions, has_biases)
    state = _as_state(hx)
    is_plain_lstm = op is torch.lstm and not packed and weights[0].projection is None
    if policy.autocast_lowers_recurrent_state(input, is_plain_lstm):
        state = tuple(map(lowered, state))
    initial = list(zip(*(part.unbind() for part in state), strict=True))
    final: list[Hidden] = []
    for layer in range(num_layers):
        rows = drop(mode, rows, p) if layer and drops else rows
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


def _by_torch(
    mode: Mode, op: Op, input: Tensor, hx: Any, parameters: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...] | None:
    """The results of torch's own layers, unless writing them out is faster."""
    state, count, batch_axis = _as_state(hx), mode.count, 0 if options[-1] else 1
    if mode.second_order or autocast_dtype(input.device) is not None:
        return None

    def run(input: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]) -> Any:
        with _torch.below_transforms():
            return _kernel(op, input, state, parameters, options)

    if not any(map(mode.varies, (input, *state, *parameters))):
        return run(input, state, parameters)
    if not any(map(mode.varies, parameters)):
        axes = batch_axis, *[1] * len(state)
        folded = [
            mode.for_each(tensor).movedim(0, axis).flatten(axis, axis + 1)
            for tensor, axis in zip((input, *state), axes, strict=True)
        ]
        pairs = zip(run(folded[0], folded[1:], parameters), axes, strict=True)
        return tuple(mode.unstacked(t.unflatten(i, (count, -1)).movedim(i, 0)) for t, i in pairs)

    sizes = count, input.shape[1 - batch_axis], state[0].shape[1:].numel()
    is_plain_lstm = op is torch.lstm and state[0].shape == state[-1].shape  # No projection.
    if not (is_plain_lstm and policy.lstm_is_faster_set_by_set(input, *sizes)):
        return None
    columns = [
        [tensor] * count if (rows := mode.stacked(tensor)) is None else rows.unbind()
        for tensor in (input, *state, *parameters)
    ]
    results = [run(one[0], one[1:3], one[3:]) for one in zip(*columns, strict=True)]
    return tuple(mode.unstacked(torch.stack(parts)) for parts in zip(*results, strict=True))


def _kernel(
    op: Op, input: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor], options: Any
) -> Sequence[Tensor]:
    count, (has_biases, num_layers, _, _, *rest) = len(state), options
    # cuDNN has a backward only in train mode. Without dropout, the two modes give the same.
    options = has_biases, num_layers, 0.0, torch.is_grad_enabled(), *rest

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        hx = tensors[1 : 1 + count] if op is torch.lstm else tensors[1]
        return op(tensors[0], hx, tensors[1 + count :], *options)

    if policy.recurrent_kernels_differentiate_twice(input.device):
        return run([input, *state, *parameters])
    tensors = [input, *(part.contiguous() for part in state), *parameters]
    with warnings.catch_warnings():  # A set's weights do not lie in cuDNN's order. It copies them.
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        return differentiable_twice(run(tensors), tensors, without_cudnn_and_onednn()(run))


@rule(_torch.PACK_SEQUENCE)
def pack(
    mode: Mode, op: Op, input: Tensor, lengths: Tensor, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """Packs the positions instead of the data, then gathers. torch still checks the lengths."""
    if mode.varies(lengths):
        raise Unbatchable(
            "it packs sequences whose lengths differ between sets",
            "Share the lengths, or run the padded sequences and mask the outputs.",
        )
    with _torch.untransformed():
        positions = torch.arange(input.shape[:2].numel(), device=input.device).view(input.shape[:2])
        rows, batch_sizes = op(positions, _torch.physical(lengths), batch_first)
    return input.flatten(0, 1).index_select(0, rows), batch_sizes


@rule(_torch.PAD_SEQUENCE)
def pad(
    mode: Mode,
    op: Op,
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: int,
) -> tuple[Tensor, Tensor]:
    """Pads the positions, as in `pack`. Padding indexes an extra row that holds `padding_value`."""
    with _torch.untransformed():
        positions = torch.arange(len(data), device=data.device)
        sizes = _torch.physical(batch_sizes)
        rows, lengths = op(positions, sizes, batch_first, len(data), total_length)
    return torch.cat([data, torch.full_like(data[:1], padding_value)])[rows], lengths


def _scan(
    mode: Mode,
    step: _TimeStep,
    rows: Tensor,
    sizes: list[int],
    state: Hidden,
    weights: _Weights,
    backwards: bool,
) -> tuple[Tensor, Hidden]:
    """One layer in one direction, over packed rows: step t holds the first `sizes[t]` sequences."""
    # Unwrapping the batched tensors once avoids vmap's overhead on each small operation below.
    stacked = mode.stacked(weights.hidden)

    def add_set_axis(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return tensor[None] if stacked is None else mode.for_each(tensor)

    def drop_set_axis(tensor: Tensor) -> Tensor:
        return tensor.squeeze(0) if stacked is None else mode.unstacked(tensor)

    w_input, w_hidden, bias, hidden_bias, projection = map(add_set_axis, map(lowered, weights))
    if step is not _gru and hidden_bias is not None:
        bias = hidden_bias if bias is None else bias + hidden_bias
    inputs, w_hidden = add_set_axis(lowered(rows)), w_hidden.mT
    state = tuple(map(add_set_axis, state))
    projected = (
        inputs @ w_input.mT if bias is None else torch.baddbmm(bias[:, None], inputs, w_input.mT)
    )

    outputs = []
    for step_input in projected.split(sizes, 1)[:: -1 if backwards else 1]:
        size = step_input.shape[1]
        all_active = size == state[0].shape[1]
        active = state if all_active else tuple(part[:, :size] for part in state)
        new = step(step_input, active, w_hidden, hidden_bias)
        if projection is not None:
            new = (new[0] @ projection.mT, *new[1:])
        outputs.append(new[0])
        # The other sequences have ended or not begun, and keep their state.
        pairs = zip(new, state, strict=True)
        state = new if all_active else tuple(torch.cat([a, b[:, size:]], 1) for a, b in pairs)
    joined = torch.cat(outputs[::-1] if backwards else outputs, 1)
    return drop_set_axis(joined), tuple(map(drop_set_axis, state))


def _group(parameters: Sequence[Tensor], count: int, has_biases: bool) -> list[_Weights]:
    size = len(parameters) // count
    groups: list[Any] = [parameters[i : i + size] for i in range(0, len(parameters), size)]
    return [
        _Weights(*g) if has_biases else _Weights(g[0], g[1], None, None, *g[2:]) for g in groups
    ]


def _as_state(hx: Tensor | Sequence[Tensor]) -> Hidden:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)
