"""Autograd's saved tensors and hooks, and which tensors share memory."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hyperloss._torch.functorch import physical, transformed

_functorch: Any = torch._C._functorch


def keeps_graph() -> bool:
    """In a backward pass: whether it was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_execute(node: Any) -> bool:
    """In a backward pass: whether it needs the gradient that goes to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf that `autograd.grad` has asked for.
        return True


def run_backward(
    outputs: tuple[Tensor, ...],
    grad_outputs: tuple[Tensor, ...],
    inputs: Iterable[Tensor],
    retain_graph: bool,
    create_graph: bool,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` with `allow_unused`, less its check of shapes, which imports SymPy."""
    return torch.autograd.graph._engine_run_backward(
        outputs,
        grad_outputs,
        retain_graph,
        create_graph,
        tuple(inputs),
        True,
        accumulate_grad=False,
    )


def may_overwrite_saved(grad: Tensor) -> bool:
    """In a backward that received `grad`: whether this is the last use of the saved tensors."""
    return not (keeps_graph() or transformed() or _functorch.is_legacy_batchedtensor(grad))


@contextmanager
def hooks_suspended(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Take gradients in `leaves` without running what `register_hook` gave them."""
    tables: list[Any] = [leaf._backward_hooks for leaf in leaves if leaf._backward_hooks]
    contents = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


def saving_unseen() -> AbstractContextManager[object]:
    """Hide a short-lived graph from any saved-tensor hooks, such as a `checkpoint` around us."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def memory_key(tensor: Tensor) -> int:
    """Equal for live tensors that share memory, through views, `.data` and transforms."""
    plain = physical(tensor)
    try:
        return plain.untyped_storage()._cdata
    except (NotImplementedError, RuntimeError):  # Sparse tensors and the like have no storage.
        return id(plain)


def pin(tensor: Tensor) -> object:
    """While this lives, `memory_key(tensor)` is not reused. The memory itself may be freed."""
    return StorageWeakRef(physical(tensor).untyped_storage())


def owns_memory(tensor: Tensor) -> bool:
    """False if NumPy, or anything else outside torch, can write to its memory."""
    return tensor.untyped_storage().resizable()


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor, such as a view or a detached one, has the same memory."""
    storage = tensor.untyped_storage()  # This object counts too.
    return torch._C._storage_Use_Count(storage._cdata) == 2


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor has this memory."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def next_sequence_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def backward_id() -> int:
    """A number for the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def version(tensor: Tensor) -> int:
    """It goes up with each write in place."""
    return tensor._version


def replaying_views() -> AbstractContextManager[Any]:
    """Differentiate a write to a view by that view's own operators, and not by `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)
