"""Recording a module's forward as a graph of operators, with the submodule that ran each."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hyperloss import _torch
from hyperloss._core.inventory import Inventory
from hyperloss._core.layers import recurrence_spelled_out
from hyperloss._editing.resize.example import Example, tensors_in
from hyperloss._engine import Node, Tracer, Value, values_in

_SCATTER = torch.ops.aten.as_strided_scatter.default


class Call(NamedTuple):
    """One call of a submodule."""

    input: Value | None  # Its first tensor argument.
    output: Value | None  # Its result, or the first item of that.
    items: int  # The length of a result that is a tuple, and otherwise 0.
    results: list[Value]  # All the tensors in its result.
    nodes: range


@dataclass
class Recording:
    nodes: list[Node]
    scopes: list[str]  # For each node, the innermost submodule that was running.
    calls: dict[str, list[Call]]  # By the submodule's name.
    names: dict[Value, str]  # Of the parameters and buffers.
    inputs: list[Value]
    features: Value | None  # The input that `keep_inputs` resizes.
    outputs: list[Value]

    def needed(self) -> set[Value]:
        """The values that the outputs are computed from."""
        needed = set(self.outputs)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(values_in(node.result)):
                needed.update(node.operands())
        return needed


class _Recorder(Tracer):
    """The graph is read and never run, so the tracer's `problem` does not matter here."""

    def __init__(self) -> None:
        super().__init__()
        self.running = [""]
        self.scopes: list[str] = []
        self.calls: dict[str, list[Call]] = {}
        self._entered: list[tuple[Value | None, int]] = []

    def _new_value(self, tensor: Tensor) -> Value:
        """The tensor is not held, or recording would keep every activation."""
        key, values = id(tensor), self.values
        watch: Any = ref(tensor, lambda _: values.pop(key, None))
        values[key] = (value := Value(tensor)), watch
        return value

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().add(op, args, kwargs, result)
        written = _torch.written_arguments(op, args, kwargs)
        for view in written if torch.Tag.inplace_view not in op.tags else ():
            # As in `out[:, t] = h`. Later operators must see that `out` now holds `h`.
            base = _torch.view_base(view) if isinstance(view, Tensor) else None
            if base is not None and base.is_contiguous():
                place = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
                super().add(_SCATTER, (base, view, *place), {}, base)
        self.scopes += self.running[-1:] * (len(self.graph.nodes) - len(self.scopes))

    def enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.running.append(name)
        first = next(map(self.value_of, tensors_in((args, kwargs))), None)
        self._entered.append((first, len(self.graph.nodes)))

    def leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        items = len(result) if type(result) is tuple else 0
        first = result[0] if items else result
        output = self.value_of(first) if isinstance(first, Tensor) else None
        (input, start), results = self._entered.pop(), [*map(self.value_of, tensors_in(result))]
        call = Call(input, output, items, results, range(start, len(self.graph.nodes)))
        self.calls.setdefault(self.running.pop(), []).append(call)


def record(module: nn.Module, example: Example) -> Recording:
    """`module` must be a copy, as for `Example.run`."""
    recorder = _Recorder()
    names = {recorder.add_input(t): name for name, t in Inventory(module).tensors.items()}
    inputs = [recorder.add_input(leaf) for leaf in tensors_in(example.leaves)]
    features = None if example.features is None else recorder.value_of(example.features)
    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                enter = partial(recorder.enter, name)
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(recorder.leave))
        # The math backend spells attention out as products, which are the same on every device.
        as_products = sdpa_kernel(SDPBackend.MATH)
        with torch.no_grad(), as_products, recurrence_spelled_out(module), recorder:
            results = example.run(module)
    outputs = [recorder.value_of(result) for result in results]
    nodes = recorder.graph.nodes
    recorder.values.clear()
    return Recording(nodes, recorder.scopes, recorder.calls, names, inputs, features, outputs)
