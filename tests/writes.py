"""The ways in which a program can write to a tensor with two or more axes."""

import operator

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WRITES = {
    "method": lambda t: t.mul_(2),
    "function": lambda t: torch.clamp_(t, 1, 2),
    "operator": lambda t: torch.ops.aten.add_.Scalar(t, 1),
    "augmented": lambda t: operator.iadd(t, 1),
    "index": lambda t: operator.setitem(t, -1, 3.0),
    "index of a row": lambda t: operator.setitem(t[-1], 0, 3.0),
    "init": nn.init.normal_,
    "init by a method": nn.init.xavier_uniform_,
    "init by a view": nn.init.orthogonal_,
    "data": lambda t: t.data.zero_(),
    "new data": lambda t: setattr(t, "data", torch.zeros(t.shape)),
    "detached": lambda t: t.detach().zero_(),
    "views": lambda t: t.view(-1)[1:].zero_(),
    "transposed": lambda t: t.mT.zero_(),
    "narrowed": lambda t: torch.narrow(t, 1, 0, 1).zero_(),
    "loop": lambda t: [row.zero_() for row in t],
    "pieces": lambda t: t.chunk(2, -1)[0].zero_(),
    "no conversion": lambda t: t.to(t.device, t.dtype).zero_(),
    "contiguous": lambda t: t.contiguous().zero_(),
    "out": lambda t: torch.zeros(t.shape, out=t),
    "several outs": lambda t: torch.sort(torch.ones(t.shape), out=(t, torch.empty(0).long())),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "inplace": lambda t: F.relu(t, inplace=True),
    "numpy": lambda t: t.detach().numpy().fill(0),
    "array": lambda t: np.asarray(t.detach()).fill(0),
}
