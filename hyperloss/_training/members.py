"""The members of a run, split over ranks. Each stays on its rank until it is selected elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hyperloss import _torch
from hyperloss._distributed.ranks import Ranks
from hyperloss._engine import Tensors


class Members(NamedTuple):
    """Moves tensors between their whole form, which all ranks have, and this rank's rows."""

    ranks: Ranks
    total: int

    @property
    def rows(self) -> slice | None:
        """None with a single process."""
        return self.ranks.rows(self.total) if self.ranks.size > 1 else None

    def scatter(self, whole: Mapping[Any, Tensor]) -> Tensors:
        return self._moved(whole, gathers=False)

    def gather(self, local: Mapping[Any, Tensor]) -> Tensors:
        return self._moved(local, gathers=True)

    def select(self, local: Tensors, indices: Sequence[int]) -> Tensors:
        """This rank's rows of the members at `indices`.

        Only members that change rank are sent, unless gradients must flow back, which needs all.
        """
        ranks, new = self.ranks, self._replace(total=len(indices))
        if ranks.size == 1 or any(map(_is_tracked, local.values())):
            rows = torch.tensor(indices, device="cpu")
            whole = self.gather(local).items()
            return new.scatter({key: t.index_select(0, rows.to(t.device)) for key, t in whole})
        moving = sorted(
            {
                indices[row]
                for rank in range(ranks.size)
                for row in ranks.share(new.total, rank) or [0]
                if indices[row] not in (ranks.share(self.total, rank) or [0])
            }
        )
        fetched = ranks.fetch(local, self.total, moving)
        held = [*range(self.total)[ranks.rows(self.total)], *moving]
        order = [held.index(index) for index in indices[ranks.rows(new.total)]]
        return {key: torch.cat([t, fetched[key]])[order] for key, t in local.items()}

    def _moved(self, tensors: Mapping[Any, Tensor], gathers: bool) -> Tensors:
        if self.ranks.size == 1:
            return dict(tensors)
        return dict(zip(tensors, _Move.apply(self, gathers, *tensors.values()), strict=True))

    def move(self, tensors: Sequence[Tensor], gathers: bool) -> list[Tensor]:
        if not gathers:
            return [tensor[self.rows].clone() for tensor in tensors]
        named = {str(i): tensor for i, tensor in enumerate(tensors)}
        return [whole.clone() for whole in self.ranks.gather(named, self.total).values()]


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Move(torch.autograd.Function):
    """Scatter or gather. Each is the other's backward, as all ranks have one whole gradient."""

    @staticmethod
    def forward(ctx: Any, members: Members, gathers: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.members, ctx.gathers = members, gathers
        ctx.set_materialize_grads(False)
        moved = members.move(tensors, gathers)
        ctx.mark_non_differentiable(
            *(new for new, old in zip(moved, tensors, strict=True) if not old.requires_grad)
        )
        ctx.kinds = [(t.shape, t.dtype, t.device) for t in moved]
        return tuple(moved)

    @staticmethod
    @once_differentiable
    @_torch.uncompiled
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        members, ranks = ctx.members, ctx.members.ranks
        with ranks.together():
            present = ranks.anywhere("backward", [g is not None for g in grad_outputs])
            given = [
                torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
                for gradient, (shape, dtype, device), is_present in zip(
                    grad_outputs, ctx.kinds, present, strict=True
                )
                if is_present
            ]
            moved = members.move(given, not ctx.gathers)
        # A rank with no share only repeats the first member.
        if ctx.gathers and not ranks.share(members.total):
            moved = [torch.zeros_like(gradient) for gradient in moved]
        remaining = iter(moved)
        return None, None, *(next(remaining) if is_present else None for is_present in present)
