"""The engine's choices that depend on the kind of device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hyperloss._torch.autocast import autocast_dtype


def runs_native_code(device: torch.device) -> bool:
    return device.type == "cpu"


def threads_per_set(count: int) -> int:
    """How many torch's operators can give to each set. The native executor gives one."""
    return max(torch.get_num_threads() // count, 1)


def reads_values_cheaply(device: torch.device) -> bool:
    """On an accelerator, Python would have to wait for them."""
    return device.type == "cpu"


def compiles_convolutions(device: torch.device) -> bool:
    """On the CPU, Inductor's convolutions lose to the channels-last ones of the rules."""
    return device.type != "cpu"


def tiles_fit_the_cache(device: torch.device) -> bool:
    """Elsewhere than on the CPU, tiles are as large as the memory allows."""
    return device.type == "cpu"


def has_fused_optimizers(tensor: Tensor) -> bool:
    """In half precision they round otherwise than `torch.optim` does by default."""
    is_dense = tensor.layout == torch.strided
    return tensor.is_cpu and is_dense and tensor.dtype in (torch.float32, torch.float64)


def trains_sparse_weights(device: torch.device) -> bool:
    return device.type == "cpu"


def recurrent_kernels_differentiate_twice(device: torch.device) -> bool:
    """cuDNN's have no second derivative."""
    return device.type == "cpu"


def autocast_lowers_recurrent_state(input: Tensor, is_plain_lstm: bool) -> bool:
    """Whether a recurrent layer is one kernel, which autocast runs wholly in its dtype.

    Otherwise only the products are lowered, and the state keeps its precision. The CPU has such a
    kernel only for a float32 LSTM without packing or projections.
    """
    return not input.is_cpu or (is_plain_lstm and _has_onednn_lstm(input))


def _has_onednn_lstm(input: Tensor) -> bool:
    has_kernel = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(has_kernel) and input.is_cpu and input.dtype == torch.float32


def lstm_is_faster_set_by_set(input: Tensor, count: int, steps: int, state: int) -> bool:
    """Whether oneDNN's LSTM for each of `count` sets beats a loop over the steps for all.

    A call of the kernel takes about 350 microseconds, and 2 more a step, beside the arithmetic. A
    step of the loop takes about 130. With a large `state` (batch times width), the kernel's fused
    arithmetic is faster too.
    """
    if not _has_onednn_lstm(input):
        return False
    return state >= 2**11 or count * (350 + 2 * steps) < 130 * steps


def norm_dtype(input: Tensor) -> torch.dtype:
    """Of layer and group norm, which autocast runs in float32, except on the CPU."""
    widened = input.device.type != "cpu" and autocast_dtype(input.device) is not None
    return torch.promote_types(input.dtype, torch.float32) if widened else input.dtype


def values_per_stream(device: torch.device) -> int:
    """Neighbouring sets share a random stream of about this many values.

    Small draws then do not pay for seeding a generator each.
    """
    return 2**14 if device.type == "cpu" else 2**22


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seed torch's global generators, and put them back afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed(seed)
        yield
