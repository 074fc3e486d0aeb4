"""Testing an edit on copies before it is applied.

The dependency graph guesses at reshapes and concatenations, and assumes that every unknown
operation is elementwise. So each edit is tested with random weights: every layer's output must
match that of the unedited module with the outgoing weights of the removed units set to zero.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._editing.resize.edit import NEW, Edit
from hyperloss._editing.resize.example import Example
from hyperloss._editing.resize.layers import MIXING, WEIGHTED, Place


@torch.no_grad()
def check(module: nn.Module, example: Example, edit: Edit) -> None:
    before, example = _randomised(module), example.widened()
    tensors = Inventory(before).tensors
    for name, axis, place in edit.cuts(before):
        if place.side == "in":
            columns = tensors[name].movedim(axis, 0)
            columns[sorted(set(range(len(columns))).difference(edit.sources[place]))] = 0
    after = copy_module(before)
    edit.apply(after)
    growing = any(NEW in source for source in edit.sources.values())
    for layer in () if growing else (*before.modules(), *after.modules()):
        if isinstance(layer, MIXING):  # Removing a unit rightly changes their statistics.
            vars(layer)["forward"] = partial(_affine, layer)

    expected = layer_values(before, example)
    try:
        actual = layer_values(after, edit.example_after(example))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"The resized module would not run ({str(error).strip().splitlines()[0]}). Its forward "
            "may have a size written into it, as in `x.view(-1, 400)` for `x.flatten(1)`. Or it "
            "uses the units in a way that the dependency graph does not follow: in a weight "
            "outside its layer, after `detach`, or in a layer such as Bilinear or GLU."
        ) from error
    other = example.in_mode(not example.training)
    if layers_run(before, other) and not layers_run(after, edit.example_after(other)):
        raise ValueError(
            f"The resized module would not run in {'train' if other.training else 'eval'} mode, "
            "where its forward uses other layers or has a size written into it."
        )
    for name, calls in expected.items():
        source = edit.sources.get(Place(name, "out"))
        if source is not None and edit.normed:
            continue  # Its units were rescaled for a norm.
        axis = channel_axis(before.get_submodule(name))
        for (_, old), (_, new) in zip(calls, actual[name], strict=True):
            old, new = old.movedim(axis, 0), new.movedim(axis, 0)
            if source is not None:
                old, new = old[[i for i in source if i != NEW]], new[[i != NEW for i in source]]
            if not agree(new, old):
                raise ValueError(
                    f"The resize would change what reaches {name!r}: something before it computes "
                    "across units, such as a softmax or norm, or moves them in a way that the "
                    "dependency graph does not follow."
                )
    if growing:
        outputs = zip(example.run(before), edit.example_after(example).run(after), strict=True)
        if not all(
            agree(new, old) for old, new in outputs if new.shape == old.shape and old.numel()
        ):
            raise ValueError(
                "The new units would change the module's output: they are summed into it, as by a "
                "dot product, with no later layer whose weights could start at zero."
            )


def agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = torch.finfo(expected.dtype).eps ** 0.45 * float(expected.nan_to_num().abs().max())
    return actual.shape == expected.shape and actual.allclose(
        expected, 0, tolerance, equal_nan=True
    )


def channel_axis(layer: Any) -> int:
    return -1 - len(getattr(layer, "kernel_size", ()))


def layer_values(module: nn.Module, example: Example) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """The input and output of each call of each Linear and Conv."""
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def record(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        calls.setdefault(name, []).append(((*args, *kwargs.values())[0].clone(), output.clone()))

    layers = [(name, m) for name, m in module.named_modules() if isinstance(m, WEIGHTED)]
    hooks = [m.register_forward_hook(partial(record, name), with_kwargs=True) for name, m in layers]
    try:
        example.run(module)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def layers_run(module: nn.Module, example: Example) -> set[str]:
    """The names of the Linear and Conv layers that run. None do if the module raises."""
    try:
        return set(layer_values(module, example))
    except Exception:  # In train mode, it may want labels that the example lacks.
        return set()


def _randomised(module: nn.Module) -> nn.Module:
    """A copy with random weights, because zeros in the real ones could hide a mistake."""
    copy, generator = copy_module(module), torch.Generator().manual_seed(0)
    inventory = Inventory(copy)
    for name, tensor in inventory.tensors.items():
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.float()
        if tensor.is_floating_point() and (name in inventory.parameters or "running_" in name):
            noise = torch.rand(tensor.shape, generator=generator, device="cpu")
            fan_in = tensor.shape[1:].numel() if tensor.ndim > 1 else 0
            tensor.copy_((noise - 0.5) * (24 / fan_in) ** 0.5 if fan_in else noise / 2 + 0.25)
    return copy


def _affine(layer: Any, input: Tensor) -> Tensor:
    shape = [-1, *[1] * (input.ndim - 2)] if isinstance(layer, nn.GroupNorm) else None
    weight, bias = (getattr(layer, key, None) for key in ("weight", "bias"))
    output = input if weight is None else input * weight.view(shape or weight.shape)
    return output if bias is None else output + bias.view(shape or bias.shape)
