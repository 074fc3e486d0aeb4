"""The kernels behind `torch.optim.Adam(fused=True)`."""

from typing import Any

import torch

# Unlike `torch.optim.adam.adam`, they run no Python, so no interrupt can fall inside them.
fused_adam: Any = torch._fused_adam_
fused_adamw: Any = torch._fused_adamw_
