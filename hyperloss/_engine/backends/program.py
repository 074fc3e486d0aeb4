"""A function of one set's tensors that a backend has built, and the programs derived from it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from hyperloss._core.in_place import Overwritable
from hyperloss._engine.trace.graph import Graph
from hyperloss._engine.trace.simplify import functional_graph

Function = Callable[..., Sequence[Tensor | None]]


class Kernel(Protocol):
    def __call__(
        self, inputs: Sequence[Tensor], count: int, overwritable: Overwritable | None, /
    ) -> list[Any]:
        """Every output with a leading axis of `count` sets.

        If an assertion fails it raises `KernelFailed`, and has overwritten nothing.
        """

    def describe(self, count: int, /) -> dict[str, str]:
        """Its lines of `Target.explain`, by heading."""


Build = Callable[[Graph, Sequence[Tensor], Sequence[bool], bool], Kernel]  # `KernelBuilder.build`.


class Program:
    """`fn`, for K sets at once.

    Args:
        fn: Ordinary differentiable torch code for one set.
        per_set: For each input, whether it has a leading K axis.
        examples: One set's inputs.
        build: The backend's builder, which raises `Unsupported` to decline.
        summed: The outputs that are added up over the sets. The others get a leading K axis.
        required: Whether it is too late to decline.
    """

    def __init__(
        self,
        fn: Function,
        per_set: Sequence[bool],
        examples: Sequence[Tensor],
        build: Build,
        summed: Sequence[int] = (),
        required: bool = False,
    ) -> None:
        self.fn, self.per_set, self.build = fn, per_set, build
        graph = functional_graph(fn, examples)
        self.outputs = graph.outputs
        self.summed = {i: value.nbytes for i in summed if (value := graph.outputs[i]) is not None}
        self.derivatives: dict[Hashable, Program] = {}
        self.kernel = build(graph, examples, per_set, required)

    def derivative(
        self,
        wanted: tuple[int, ...],
        given: tuple[int, ...],
        examples: Callable[[], list[Tensor]],
        required: bool,
    ) -> "Program":
        """From the inputs and the gradients in the `given` outputs, to those in `wanted` inputs."""
        if (wanted, given) not in self.derivatives:
            fn, per_set, inputs, summed = self.backward(wanted, given, examples())
            made = Program(fn, per_set, inputs, self.build, summed, required)
            self.derivatives[wanted, given] = made
        return self.derivatives[wanted, given]

    def backward(
        self, wanted: Sequence[int], given: Sequence[int], examples: list[Tensor]
    ) -> tuple[Function, list[bool], list[Tensor], list[int]]:
        """The `fn`, `per_set`, `examples` and `summed` of that derivative."""
        outputs = [self.outputs[i] for i in given]
        return (
            partial(_vector_jacobian_product, self.fn, wanted, given),
            [*self.per_set, *(i not in self.summed for i in given)],
            examples + [value.zeros() for value in outputs if value is not None],
            [place for place, i in enumerate(wanted) if not self.per_set[i]],
        )


def outputs_and_gradients(fn: Function, wanted: Sequence[int], *inputs: Tensor) -> list[Any]:
    """The outputs of `fn`, and then the gradient of the first in each of the `wanted` inputs."""
    create_graph = torch.is_grad_enabled()
    outputs, sources = _tracked(fn, wanted, inputs)
    gradients = _gradients(outputs[:1], sources, [torch.ones_like(outputs[0])], create_graph)
    return [*outputs, *gradients]


def _vector_jacobian_product(
    fn: Function, wanted: Sequence[int], given: Sequence[int], *tensors: Tensor
) -> Sequence[Tensor | None]:
    create_graph, count = torch.is_grad_enabled(), len(tensors) - len(given)
    outputs, sources = _tracked(fn, wanted, tensors[:count])
    return _gradients([outputs[i] for i in given], sources, tensors[count:], create_graph)


def _tracked(fn: Function, wanted: Sequence[int], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """The outputs of `fn` with a graph, and the tensors in it that stand for `wanted` inputs."""
    tensors = list(inputs)
    with torch.enable_grad():
        for i in wanted:
            tensor = tensors[i]
            tensors[i] = (
                tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            )
        return fn(*tensors), [tensors[i] for i in wanted]


def _gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    create_graph: bool,
) -> Sequence[Tensor | None]:
    pairs = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
    if not (pairs and inputs):
        return [None] * len(inputs)
    with torch.enable_grad():
        # A scalar, because autograd imports SymPy to check the shape of a given gradient.
        total = sum(_real_dot(output, weights) for output, weights in pairs)
    return torch.autograd.grad(total, inputs, create_graph=create_graph, allow_unused=True)  # type: ignore[arg-type]


def _real_dot(a: Tensor, b: Tensor) -> Tensor:
    """A real number whose gradient in `a` is `b`."""
    return (a * b.conj()).real.sum() if a.is_complex() else (a * b).sum()
