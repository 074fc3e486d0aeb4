"""Convolutions in one and two dimensions, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from hyperloss._engine.ir import expressions as ex
from hyperloss._engine.ir.expressions import Expression
from hyperloss._engine.ir.geometry import Slide, Slides
from hyperloss._engine.ir.operators.table import operator


class _Options(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def slides(self, input: Expression, weight: Expression) -> Slides:
        """A sequence is an image of one row."""
        rank = len(input.shape) - 2
        if rank > 2:
            raise NotImplementedError
        slides = [Slide(1, 1, 1, 1, 0, 1, self.transposed)] * (2 - rank)
        by_axis = self.stride, self.padding, self.dilation, self.output_padding
        for axis, (size, kernel) in enumerate(zip(input.shape[2:], weight.shape[2:], strict=True)):
            stride, padding, dilation, extra = (values[axis % len(values)] for values in by_axis)
            overhang = dilation * (kernel - 1) - 2 * padding
            if self.transposed:
                result = (size - 1) * stride + overhang + extra + 1
            else:
                result = (size - overhang - 1) // stride + 1
            slides.append(Slide(size, result, kernel, stride, padding, dilation, self.transposed))
        return slides[0], slides[1]


@operator("convolution")
def _convolution(
    input: Expression, weight: Expression, bias: Expression | None, *args: int
) -> Expression:
    options = _Options._make(args)
    return _convolve(input, weight, bias, options.groups, options.slides(input, weight))


@operator("convolution_backward")
def _convolution_backward(
    grad: Expression, input: Expression, weight: Expression, _: object, *args: int
) -> list[Expression]:
    """The graph has no value for a gradient that is not wanted, so it is never computed."""
    options = _Options._make(args[:-1])
    slides = options.slides(input, weight)
    height, width = (
        slide._replace(source=slide.result, result=slide.source, transposed=not slide.transposed)
        for slide in slides
    )
    result, source, plain = (
        (input, grad, (height, width)) if options.transposed else (grad, input, slides)
    )
    source = _packed(_as_images(source), plain[1])
    grad_weight = ex.weight_gradient(_as_images(result), source, options.groups, plain)
    grad_bias = ex.reduce("sum", grad, [0, *range(2, len(grad.shape))])
    return [
        _convolve(grad, weight, None, options.groups, (height, width)),
        ex.reshape(grad_weight, weight.shape),
        ex.reshape(grad_bias, [grad_bias.size]),
    ]


def _convolve(
    input: Expression, weight: Expression, bias: Expression | None, groups: int, slides: Slides
) -> Expression:
    height, width = slides
    shape = groups, weight.shape[0] // groups, weight.shape[1], height.kernel, width.kernel
    weight = ex.axes(ex.reshape(weight, shape), [0, 2, 1, 3, 4] if width.transposed else range(5))
    result = ex.convolution(weight, _packed(_as_images(input), width), slides)
    if bias is not None:
        result = result + ex.axes(bias, [0, None, None])
    if width.transposed and width.stride > 1:
        length = result.shape[3] // width.stride
        phases = ex.reshape(result, [*result.shape[:3], width.stride, length])
        result = ex.reshape(ex.axes(phases, [0, 1, 2, 4, 3]), result.shape)
        result = ex.narrow(result, 3, 0, width.result)
    return result if len(input.shape) == 4 else ex.axes(result, [0, 1, 3])


def _as_images(x: Expression) -> Expression:
    return x if len(x.shape) == 4 else ex.axes(x, [0, 1, None, 2])


def _packed(images: Expression, width: Slide) -> Expression:
    parts: list[Expression] = []
    for phase in width.packing()[0]:
        before, after = (ex.full([*images.shape[:3], n], 0) for n in (phase.before, phase.after))
        parts += before, ex.narrow(images, 3, phase.first, phase.length, phase.step), after
    return ex.cat([part for part in parts if part.size] or [images], 3)
