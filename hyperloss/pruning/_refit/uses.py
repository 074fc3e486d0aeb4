"""Catching the forward where it multiplies by a weight, and reading the rows of that product.

Unlike `ProductWatcher`, this works above autograd, so a product's output can be differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import GROUPED_PRODUCTS
from hyperloss._core.numerics import at_least_float32
from hyperloss._editing.resize.borrowing import origin_of
from hyperloss._engine import matmul
from hyperloss.pruning._refit.sites import Site

_LINEAR, _MATMUL = ("input", "weight", "bias"), ("input", "weight")
_KERNEL = (*_LINEAR, "stride", "padding", "dilation")
# The arguments of each function that may multiply by a weight.
_PRODUCTS = {
    "linear": _LINEAR,
    "addmm": ("bias", "input", "weight"),
    **dict.fromkeys(["mm", "matmul", "__matmul__"], _MATMUL),
    **dict.fromkeys(GROUPED_PRODUCTS, (*_MATMUL, "offs")),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _KERNEL),
}


class Rows(NamedTuple):
    """Some rows of a product, each with the square root of its weight in a sum of squares."""

    places: Tensor
    scale: Tensor


class Use(NamedTuple):
    """One product with a site's weight, or with a part of it, such as one expert's matrix."""

    site: Site
    arguments: dict[str, Any]
    first: int  # The row of the site's matrix at which that part starts.
    bias: str | None  # The name of the parameter that is added.

    @property
    def axis(self) -> int:
        """The axis of the result that counts units."""
        return int(1 - self.arguments["weight"].ndim) if self.site.is_kernel else -1

    def outputs(self, output: Tensor) -> Tensor:
        return output_rows(output, self.axis)

    def row_count(self, output: Tensor) -> int:
        return output.numel() // output.shape[self.axis]

    def inputs(self, rows: Rows) -> Tensor:
        """The inputs at these rows, scaled, and with a last column that stands for a bias."""
        x = self.arguments["input"].detach()
        if self.site.is_kernel:
            x = self._patches(x, rows.places)
        else:
            x = x.reshape(-1, x.shape[-1])[rows.places]
        return F.pad(at_least_float32(x), (0, 1), value=1).mul_(rows.scale[:, None])

    def parts(self, rows: Rows, size: int) -> Iterator[tuple[range, Rows]]:
        """The rows of the site's matrix for each part, with those of `rows` that it multiplies."""
        if (ends := self.arguments.get("offs")) is None:
            yield range(self.first, self.first + size), rows
            return
        owners = torch.searchsorted(ends.long(), rows.places, right=True)
        for part in owners.unique().tolist():
            own = Rows(rows.places[owners == part], rows.scale[owners == part])
            yield range(part * size, (part + 1) * size), own

    def _patches(self, x: Tensor, index: Tensor) -> Tensor:
        kernel = self.arguments["weight"].shape[2:]

        def option(name: str, default: int) -> Any:
            value = self.arguments.get(name, default)
            values = value if isinstance(value, list | tuple) else [value]
            return [*values] * (len(kernel) // len(values))

        spans = [d * (k - 1) for d, k in zip(option("dilation", 1), kernel, strict=True)]
        sides = [
            {"same": (span // 2, span - span // 2), "valid": (0, 0)}.get(pad, (pad, pad))
            for span, pad in zip(spans, option("padding", 0), strict=True)
        ]
        x = F.pad(x if x.ndim > len(kernel) + 1 else x[None], [n for s in sides[::-1] for n in s])
        steps = zip(spans, option("stride", 1), option("dilation", 1), strict=True)
        for axis, (span, stride, dilation) in enumerate(steps, start=2):
            x = x.unfold(axis, span + 1, stride)[..., ::dilation]
        x = x.movedim(1, len(kernel) + 1)  # [batch, *positions, channels, *kernel]
        return x[torch.unravel_index(index, x.shape[: len(kernel) + 1])].flatten(1)


def output_rows(output: Tensor, axis: int) -> Tensor:
    """The output as a matrix, with a row for each position and a column for each unit."""
    return output.movedim(axis, -1).reshape(-1, output.shape[axis])


class FastProducts(TorchFunctionMode):
    """Gives the products of linear layers to the library that is fastest on this processor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = None
        if func is F.linear and len(args) == 3 and args[1].ndim == 2:
            output = matmul.shared_linear(*args)
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            output = matmul.shared_linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {})) if output is None else output


class Watcher(FastProducts):
    """Calls `on_use(use, output)` after each product with one of the sites' weights.

    What that returns takes the place of the output.
    """

    def __init__(
        self,
        module: nn.Module,
        sites: Sequence[Site],
        on_use: Callable[[Use, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.inventory, self._on_use = Inventory(module), on_use
        self._sites = {site.name: site for site in sites}

    def on_use(self, use: Use, output: Tensor) -> Tensor:
        return self._on_use(use, output) if self._on_use else output

    def name_of(self, tensor: Any) -> str | None:
        """The name of the parameter or buffer that this tensor is, or is a view of."""
        if not isinstance(tensor, Tensor):
            return None
        name, base = self.inventory.names.get(id(origin_of(tensor))), _torch.view_base(tensor)
        return name or self.name_of(base)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_function__(func, types, args, kwargs)
        if names := _PRODUCTS.get(getattr(func, "__name__", "")):
            arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
            site = self._sites.get(self.name_of(arguments.get("weight")) or "")
            if site and (use := self._use(site, arguments)) and output.numel():
                return self.on_use(use, output)
        return output

    def _use(self, site: Site, arguments: dict[str, Any]) -> Use | None:
        view, whole = arguments["weight"], self.inventory.tensors[site.name]
        columns = whole.shape[1:].numel() if site.is_kernel else whole.shape[site.axis]
        is_whole, first = view.numel() == whole.numel(), 0
        if not site.is_kernel and arguments["input"].shape[-1] != columns:
            return None
        if view.ndim == 3 and not site.is_kernel and "offs" not in arguments:
            return None
        if not is_whole:
            base = _torch.view_base(view)
            if base is None or site.is_aligned or (whole.ndim == 2 and site.axis == 0):
                return None
            first = (view.storage_offset() - base.storage_offset()) // columns
        bias = self.name_of(arguments.get("bias")) if is_whole else None
        is_own = bias and self.inventory.tensors[bias].shape == (whole.numel() // columns,)
        return Use(site, arguments, first, bias if is_own else None)
