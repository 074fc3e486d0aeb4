"""CUDA tensors without values, on a machine without CUDA.

They have real CUDA placement rules and real CUDA autocast. Backward and generators do not work.
"""

import ctypes
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

# Indexing and autograd ask for a device guard, and the CPU build of torch has none for CUDA.
SOURCE = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)
"""


def register_device_guard(folder):
    if torch.backends.cuda.is_built():
        return
    root, library = Path(torch.__file__).parent, folder / "guard.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    ctypes.CDLL(str(library))


class Generator:
    """Stands in for `torch.Generator`, and notes the devices that are asked for."""

    devices = []  # noqa: RUF012

    def __init__(self, device="cpu"):
        self.devices.append(torch.device(device).type)

    def manual_seed(self, seed):
        return None  # As `generator=None`. There are no values to draw.


@contextmanager
def fake_cuda():
    """Inside, `device="cuda"` makes fake tensors, and `torch.autocast("cuda")` works."""
    Generator.devices.clear()
    with (
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch("hyperloss._engine.sandbox.draws.Seed.value", 0),
        mock.patch("torch.Generator", Generator),
        FakeTensorMode(allow_non_fake_inputs=True) as mode,
    ):
        yield mode
