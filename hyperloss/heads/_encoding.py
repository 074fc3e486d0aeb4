"""Encoding a hypernetwork's inputs."""

import math

import torch
from torch import Tensor, nn


class MagnitudeInvariant(nn.Module):
    """Maps each input in [0, 1] to a point on a quarter circle: `[K, n]` to `[K, 2 n]`.

    A ReLU body's output grows in proportion to a scalar input, and with it every weight of the
    target. The encoding has the same norm for every input, which removes that (Gonzalez Ortiz et
    al. 2023). The other half of their method, learning a change to fixed weights, is what every
    head does by default.

    >>> hl.heads.MagnitudeInvariant(low=0, high=10)(torch.tensor([[0.0], [5.0]]))
    tensor([[1.0000, 0.0000],
            [0.7071, 0.7071]])

    Args:
        low: The input that maps to 0.
        high: The input that maps to 1. Inputs a little outside the range continue along the circle.
    """

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        super().__init__()
        if not (math.isfinite(high - low) and low < high):
            raise ValueError(
                f"low and high must be finite, with low below high, but got {low} and {high}."
            )
        self.low, self.high = low, high

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` is `[K, n]`, or `[K]` for one input per set."""
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
        angles = (inputs - self.low) * (math.pi / 2 / (self.high - self.low))
        return torch.cat([angles.cos(), angles.sin()], -1)

    def extra_repr(self) -> str:
        return f"low={self.low}, high={self.high}"
