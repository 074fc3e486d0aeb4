"""Private operators that torch's own layers and distributions call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions.dirichlet import _Dirichlet_backward

NN: Any = torch._C._nn
PACK_SEQUENCE = torch._pack_padded_sequence
PAD_SEQUENCE = torch._pad_packed_sequence
WEIGHT_NORM = torch._weight_norm
VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
ASSERT = torch.ops.aten._assert_async.default
ASSERT_WITH_MESSAGE = torch.ops.aten._assert_async.msg
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
TO_COPY = torch.ops.aten._to_copy.default
ZERO_TENSOR = torch.ops.aten._efficientzerotensor.default
SHAPE_QUERIES = (
    torch.ops.aten.is_same_size.default,
    torch.ops.aten._has_same_storage_numel.default,
)
MAKE_DUAL = torch._make_dual
SAMPLE_DIRICHLET = torch._sample_dirichlet
# Each with its backward, which takes the draws, their concentration and their gradient.
GAMMA_SAMPLERS: dict[Any, Callable[..., Tensor]] = {
    torch._standard_gamma: lambda draws, alpha, grad: (
        grad * torch._standard_gamma_grad(alpha, draws)
    ),
    SAMPLE_DIRICHLET: _Dirichlet_backward,
}


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is autograd's zero without memory. No mode sees the operators on one."""
    return tensor._is_zerotensor()


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, as they are stored."""
    return tensor._indices(), tensor._values()


def onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on oneDNN's kernels, which torch does not use for float32. No autograd."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, None, "none", [], "")


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair. On CUDA, tensors of one dtype take one launch."""
    for dtype in {tensor.dtype for tensor in sources}:
        alike = [pair for pair in zip(destinations, sources, strict=True) if pair[1].dtype == dtype]
        torch._foreach_copy_([pair[0] for pair in alike], [pair[1] for pair in alike])


def is_custom_operator(func: Any) -> bool:
    """Whether it is in `torch.ops`, but not one of torch's own. It may then run any code."""
    packet = func.overloadpacket if isinstance(func, torch._ops.OpOverload) else func
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_operator and not packet._qualified_op_name.startswith(("aten::", "prims::"))


def is_custom_function_call(func: Any) -> bool:
    """Whether it is what an `autograd.Function` is applied through under a transform."""
    return func is torch._functorch.autograd_function.custom_function_call


@cache
def has_batching_rule(op: Any) -> bool:
    """Without one, vmap runs an ATen operator once for each set."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "FuncTorchBatched")


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def out_of_place_twin(op: Any) -> Any:
    """For an elementwise operator that writes to its first argument, the one that does not."""
    return _twin(op, op._schema.name.removesuffix("_"))


def in_place_twin(op: Any) -> Any:
    return _twin(op, f"{op._schema.name}_")


@cache
def _twin(op: Any, name: str) -> Any:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    twin = getattr(packet, op._overloadname, None)
    if twin is None or twin is op or torch.Tag.pointwise not in {*twin.tags} & {*op.tags}:
        return None
    kinds = [[str(argument.type) for argument in each._schema.arguments] for each in (op, twin)]
    return twin if kinds[0] == kinds[1] else None


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults of those that were not passed."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@cache
def is_composite(op: Any) -> bool:
    """Whether it is only a recipe of other operators. Under `torch.func`, a mode may see those."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    keys = torch._C.DispatchKey
    return has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For some ATen operators, a function that computes the same with simpler ones."""
    from torch._decomp import decomposition_table

    return dict(decomposition_table)
