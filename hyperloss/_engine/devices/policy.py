"""The engine's choices that depend on the kind of device."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_CPU = torch.device("cpu")  # Comparing with it is quicker than reading `device.type`.


def is_accelerator(device: torch.device) -> bool:
    """Whether Python only launches the work, and must wait for the device to read a result.

    The choices for speed below all ask this, so tests can make the CPU take an accelerator's.
    """
    return device != _CPU and device.type != "cpu"


def runs_native_code(device: torch.device) -> bool:
    return not is_accelerator(device)


def threads_per_set(count: int) -> int:
    """How many threads torch's operators can give to each set. The native executor gives one."""
    return max(torch.get_num_threads() // count, 1)


def reads_values_cheaply(device: torch.device) -> bool:
    return not is_accelerator(device)


def compiles_convolutions(device: torch.device) -> bool:
    """On the CPU, Inductor's convolutions lose to the channels-last ones of the rules."""
    return is_accelerator(device)


def image_format(device: torch.device) -> torch.memory_format:
    """How the rules lay out a batch of images. The CPU's fastest kernels are channels-last.

    An accelerator's are not all right: on CUDA, a padded `avg_pool2d` has a wrong gradient before
    torch 2.14 (pytorch#188344), as do batch norm and pooling on MPS (#175189 and #175190).
    """
    return torch.contiguous_format if is_accelerator(device) else torch.channels_last


def most_in_attention_batch(device: torch.device) -> int:
    """CUDA's fused attention has a row of its grid for each sample, and a grid has this many."""
    return 65_535 if is_accelerator(device) else sys.maxsize


def counts_launches(device: torch.device) -> bool:
    """Whether fewer operators are worth some more Python."""
    return is_accelerator(device)


def tiles_fit_the_cache(device: torch.device) -> bool:
    """Elsewhere than on the CPU, tiles are as large as the memory allows."""
    return not is_accelerator(device)


def most_elements(device: torch.device) -> int | None:
    """The limit for one tensor of a tile, since many CUDA kernels index with 32 bits."""
    return 2**31 - 1 if is_accelerator(device) else None


def scratch_bytes(device: torch.device) -> int:
    """What a recorded program's draws, and its gradients in shared tensors, may take at once."""
    return 2**30 if is_accelerator(device) else 2**25


def has_fused_optimizers(tensor: Tensor) -> bool:
    """Not in half precision, where the fused kernels round unlike `torch.optim`'s default."""
    is_usual = tensor.layout == torch.strided and tensor.dtype in (torch.float32, torch.float64)
    return is_usual and not is_accelerator(tensor.device)


def trains_sparse_weights(device: torch.device) -> bool:
    return not is_accelerator(device)


def uses_recurrent_kernels(device: torch.device) -> bool:
    """cuDNN's kernels round in TF32 and have not been run with the engine, so they are opt-in."""
    return not is_accelerator(device) or os.environ.get("HYPERLOSS_CUDNN_RNN") == "1"


def recurrent_kernels_differentiate_twice(device: torch.device) -> bool:
    """cuDNN's kernels have no second derivative."""
    return not is_accelerator(device)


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
    """Whether torch's LSTM for each of `count` sets beats a loop over the steps for all.

    A call of oneDNN's kernel takes about 350 microseconds, and 2 more a step, beside the
    arithmetic. A step of the loop takes about 130. With a large `state` (batch times width), the
    kernel's fused arithmetic is faster too. On an accelerator, the loop launches about ten kernels
    a step for all sets, and cuDNN about two for each set.
    """
    if is_accelerator(input.device):
        return count <= 4
    if not _has_onednn_lstm(input):
        return False
    return state >= 2**11 or count * (350 + 2 * steps) < 130 * steps


def sets_per_stream(device: torch.device, size: int, total: int) -> int:
    """How many neighbouring sets, of `total`, share one random stream for `size` values each.

    Small draws then do not pay for seeding a generator each, or on an accelerator, for a launch.
    There, unlike on the CPU, a set's draws therefore depend on K.
    """
    size = max(size, 1)
    return max(min(2**24 // size, total) if is_accelerator(device) else 2**14 // size, 1)


def is_capturing(device: torch.device) -> bool:
    """Whether the user's code is capturing a CUDA graph, in which no Python will run again."""
    return (
        is_accelerator(device)
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def sent(numbers: Tensor, device: torch.device) -> Tensor:
    """A new CPU tensor on `device`. A blocking copy would wait for all the work launched so far."""
    return numbers.to(device, non_blocking=device.type == "cuda")


def random_state(device: torch.device) -> Tensor:
    """The state of torch's global generators, for the CPU and for `device`."""
    states = [torch.get_rng_state()]
    if _has_generator(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


@contextmanager
def seeded_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    before = torch.get_rng_state()
    module = torch.get_device_module(device) if _has_generator(device) else None
    on_device = module and module.get_rng_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        if module:
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(before)
        if module:
            module.set_rng_state(on_device, device)


def _has_generator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type
