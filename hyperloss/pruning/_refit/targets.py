"""What a layer should give: its output, or the residual sum that its output enters.

Fitting a layer to the dense module's residual sum lets it undo the errors of earlier layers too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperloss._core.numerics import at_least_float32
from hyperloss._core.operations import tensors_in
from hyperloss.pruning._refit.replay import Stop
from hyperloss.pruning._refit.sites import Site
from hyperloss.pruning._refit.uses import Rows, Use, Watcher

# Functions that only move entries or ask about them. Dropout does nothing in eval mode.
_MOVES = frozenset(
    "view reshape permute transpose contiguous flatten unflatten squeeze unsqueeze roll to "  # noqa: SIM905
    "type_as float clone detach dropout __get__ size dim numel __len__ is_contiguous".split()
)
_SCALES, _SUMS = ("mul", "rmul", "truediv", "div"), ("add", "radd", "iadd")


class Seen(NamedTuple):
    use: Use
    output: Tensor
    sums: int = 0  # How many residual sums it has entered.
    total: Tensor | None = None  # The last of those, in the place and on the scale of the output.
    running_mean: str | None = None  # Of a batch norm that comes straight after the product.

    @property
    def offset(self) -> str | None:
        """The name of the tensor by which the output can be shifted."""
        return self.use.bias or self.running_mean


def shifted(name: str, offset: Tensor, shift: Tensor) -> Tensor:
    """The value of a `Seen.offset` that adds `shift` to the output."""
    return (offset - shift if name.endswith("running_mean") else offset + shift).to(offset.dtype)


class StageWatcher(Watcher):
    """Collects the uses of a stage's weights in one forward, and then ends that forward.

    Args:
        sites: All of them. The first one after the stage shows that no more uses will come.
        may_stop: Whether the forward has done all else that was wanted of it.
    """

    def __init__(
        self,
        module: nn.Module,
        stage: Sequence[Site],
        sites: Sequence[Site],
        may_stop: Callable[[], bool],
    ) -> None:
        later = [site for site in sites if stage and site.nodes.start >= stage[-1].nodes.stop]
        super().__init__(module, [*stage, *later])
        self._stage, self._may_stop = stage, may_stop
        self._follows = len(stage) == 1 and stage[0].is_aligned

    def __enter__(self) -> Any:
        self.seen: list[Seen] = []
        self._output: Tensor | None = None  # While it is being followed.
        self._sum: Tensor | None = None
        self._is_complete = False
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._settle()

    def with_rows(self, rows: list[Rows] | None) -> list[tuple[Seen, Rows]]:
        """Each use, with its `rows` as from `Calibration.rows`."""
        if rows is None:
            ones = (output.new_ones(use.row_count(output)) for use, output, *_ in self.seen)
            rows = [Rows(torch.arange(len(x), device=x.device), at_least_float32(x)) for x in ones]
        return [*zip(self.seen, rows, strict=False)][: 1 if len(self._stage) > 1 else None]

    def on_use(self, use: Use, output: Tensor) -> Tensor:
        if not any(use.site is site for site in self._stage):
            self._is_complete = True
            return output
        arguments = use.arguments | {"input": use.arguments["input"].clone()}
        self.seen.append(Seen(use._replace(arguments=arguments), output))
        if self._follows:
            self._output = output.detach().requires_grad_()
            return self._output.clone()
        self._is_complete = use.site.is_aligned and use.site is self._stage[-1]
        return output.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._output is not None:
            tensors = list(tensors_in([*args, *(kwargs or {}).values()]))
            if followed := [tensor for tensor in tensors if tensor.requires_grad]:
                name = getattr(func, "__name__", "")
                others = [tensor for tensor in tensors if not tensor.requires_grad]
                if len(followed) == 1 and self._is_affine(name, others, kwargs or {}):
                    output = func(*args, **(kwargs or {}))
                    if name.strip("_") in _SUMS and others and others[0].shape == followed[0].shape:
                        self._sum = output.clone()
                        self.seen[0] = self.seen[0]._replace(sums=self.seen[0].sums + 1)
                    elif name == "batch_norm" and self._comes_first(followed[0]):
                        self.seen[0] = self.seen[0]._replace(running_mean=self.name_of(args[1]))
                    return output
                self._settle()
        if self._is_complete and self._may_stop():
            raise Stop
        with torch.no_grad() if self._is_complete else torch.enable_grad():
            return super().__torch_function__(func, types, args, kwargs)

    def _is_affine(self, name: str, others: list[Tensor], kwargs: dict[str, Any]) -> bool:
        if name == "batch_norm":
            return not kwargs.get("training")
        if name.strip("_") in _SCALES or name == "__getitem__":
            return all(map(self.name_of, others)) and not (others and name == "__getitem__")
        return name in _MOVES or name.strip("_") in _SUMS

    def _comes_first(self, tensor: Tensor) -> bool:
        sources = getattr(tensor.grad_fn, "next_functions", [(None,)])
        return getattr(sources[0][0], "variable", None) is self._output

    def _settle(self) -> None:
        """Each entry of the sum is some entry of the output, times a factor, plus the rest."""
        output, total, self._output = self._output, self._sum, None
        if output is None:
            return
        self._is_complete = True
        if total is not None:
            factors, moved = (
                at_least_float32(torch.autograd.grad(total, output, each, retain_graph=True)[0])
                for each in (torch.ones_like(total), total.detach())
            )
            scaled = (moved / factors.square()).where(factors != 0, output.detach())
            self.seen[0] = self.seen[0]._replace(total=scaled)
