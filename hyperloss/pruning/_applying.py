"""Putting a mask on a module, through `torch.nn.utils.prune`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from hyperloss import _torch
from hyperloss._core.derived import Computed, computed, marked
from hyperloss._core.factors import spread
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.masks import check_finite, check_masks, maskable
from hyperloss._core.sets import resolve_names


@_torch.entry_point
def apply_mask(module: nn.Module, mask: Mapping[str, Tensor]) -> nn.Module:
    """Prune `module` in place, and return it. Pruned weights stay zero under any optimiser.

    As with `torch.nn.utils.prune`, whose functions work on the result, `weight` becomes the product
    of a parameter `weight_orig` and a buffer `weight_mask`. The parameter is the same object as
    before, so an existing optimiser keeps working. A second mask adds to what is pruned.

    Every layer of `module` that holds a tied weight is masked, but no layer outside it. A write to
    `weight` is refused: write to `weight_orig`, or call `make_permanent` first.

    >>> module = hl.pruning.apply_mask(nn.Linear(2, 1), {"weight": torch.tensor([[True, False]])})
    >>> module.weight[0, 1].item() == 0
    True
    """
    inventory = maskable(module)
    named = resolve_names(mask, inventory, "mask")
    check_masks(named, inventory, stacked=False)
    check_finite(named)
    # Each place that holds a tied weight needs the mask.
    places = [
        (owner, attribute, named[inventory.names[id(parameter)]], parameter)
        for owner in inventory.modules.values()
        for attribute, parameter in owner._parameters.items()
        if parameter is not None and inventory.names[id(parameter)] in named
    ]
    for owner, attribute, _, _ in places:
        if isinstance(owner, torch.jit.ScriptModule | nn.utils.parametrize.ParametrizationList):
            raise ValueError(
                f"{attribute!r} belongs to a {type(owner).__name__}, which cannot be pruned in "
                "place. Apply the mask before scripting or parametrizing the module."
            )

    with uninterrupted():
        for owner, attribute, kept, parameter in places:
            kept = spread(kept.detach(), parameter).expand_as(parameter)
            original_name = attribute.removesuffix("_orig")
            if hook := pruning_hooks(owner).get(original_name):
                hook.__class__ = _Masked  # It may be one of torch's own methods.
                with torch.no_grad():
                    owner.get_buffer(f"{original_name}_mask").mul_(kept)
            else:
                with _torch.renaming(owner, attribute, f"{attribute}_orig"):
                    _Masked.apply(owner, attribute, kept)
        if _refresh not in _torch.pre_hooks(module).values():
            module.register_forward_pre_hook(_refresh)
            module.register_load_state_dict_post_hook(_refresh)
        _refresh(module, ())
    return module


@_torch.entry_point
def make_permanent(module: nn.Module) -> nn.Module:
    """Write the zeros into the weights and remove the masks, in place; return `module`.

    Its state dict is then an ordinary one, and further training may regrow the weights. Call it
    before code that expects the plain names, such as Hugging Face's `save_pretrained`.
    """
    owners = maskable(module).modules.values()
    _refresh(module, ())  # For its check.
    with uninterrupted():
        for owner in owners:
            for attribute in pruning_hooks(owner):
                with _torch.renaming(owner, f"{attribute}_orig", attribute):
                    prune.remove(owner, attribute)
            for hooks in (vars(owner).get(table, {}) for table in _torch.HOOK_TABLES):
                for key in [key for key, hook in hooks.items() if hook is _refresh]:
                    del hooks[key]
    return module


class _Masked(prune.CustomFromMask):
    """As torch's own method, but no write to the weight is lost, and it can be deep-copied."""

    latest: Tensor | None = None  # The weight that the layer was last given.

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        name = _torch.pruned_attribute(self)
        if name in module._parameters or self._was_replaced(vars(module).get(name)):
            vars(module).pop(name, None)
            module._parameters.pop(name, None)
            super().__call__(module, inputs)
            raise RuntimeError(
                f"A tensor was assigned to {name!r} of a masked {type(module).__name__}, which "
                f"computes that from `{name}_orig`. The assignment has been undone. Call "
                "`make_permanent` before it."
            )
        super().__call__(module, inputs)

    def _was_replaced(self, held: Tensor | None) -> bool:
        if torch.compiler.is_compiling() or _torch.functions_are_watched():
            return False
        if self.latest is None or held is None or type(held) is Computed:
            return False
        return not held.equal(self.latest.to(held))

    def apply_mask(self, module: nn.Module) -> Tensor:
        weight = computed(super().apply_mask(module))
        # The engine's copies of the module share this object.
        if torch.compiler.is_compiling() or not _torch.functions_are_watched():
            self.latest = weight if type(weight) is Computed else None
        return weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The weight is copied as a plain tensor, and the copy of the layer has the same one."""
        vars(self).update(state)
        if self.latest is not None:
            marked(self.latest, Computed)


def pruning_hooks(owner: nn.Module) -> dict[str, prune.BasePruningMethod]:
    """By the name of the attribute that each computes."""
    hooks = _torch.pre_hooks(owner).values()
    return {_torch.pruned_attribute(h): h for h in hooks if isinstance(h, prune.BasePruningMethod)}


def _refresh(module: nn.Module, args: Any) -> None:
    """Recompute every pruned weight.

    torch does that only when the weight's own layer is called, so a weight that its parent reads
    directly, as `MultiheadAttention` does with `out_proj.weight`, would never train.
    """
    for owner in module.modules():
        for hook in pruning_hooks(owner).values():
            hook(owner, ())
