"""Each ATen operator that the native executor knows, in terms of `expressions`.

An entry takes the operator's own arguments, with an expression for each tensor. It raises
`NotImplementedError` for options that it lacks. An operator with no entry is first taken apart by
torch's decompositions.
"""

from hyperloss._engine.ir.operators import (  # noqa: F401  These fill the table.
    arithmetic,
    convolution,
    indexing,
    losses,
    pooling,
    resampling,
)
