"""TorchScript modules, whose operations no rule can see."""

from contextlib import AbstractContextManager

import torch


def unoptimized() -> AbstractContextManager[None]:
    """From its second call on, the optimising executor gives wrong second derivatives."""
    return torch.jit.optimized_execution(False)
