"""Freeing an attention's forward from the rule that its heads add up to the width of its input.

Code such as nanoGPT's takes that width from the input, as in `B, T, C = x.size()`. The layer then
gets a subclass in whose code `C // self.n_head` divides by the number of heads that the layer was
made with, and `y.view(B, T, C)` is `y.view(B, T, -1)`. It scripts and exports as before.

Users' `torch.save` files name `new_instance`.
"""

import ast
import inspect
import linecache
import re
import textwrap
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from hyperloss._editing.resize.layers import names_in

HEAD_COUNT = re.compile(r"heads|^(n|num)_?(\w+_)?head$")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.AST, heads: int) -> None:
        self.heads, self.has_changed = heads, False
        self.widths = {  # The names that are given the last of a tensor's sizes.
            ast.unparse(target.elts[-1] if isinstance(target, ast.Tuple) else target)
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign)
            if re.search(r"\.(shape(\[-1\])?|size\((-1)?\))$", ast.unparse(node.value))
            for target in node.targets
        }

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        left, right = ast.unparse(node.left), ast.unparse(node.right).removeprefix("self.")
        is_width = left in self.widths or left.endswith((".shape[-1]", ".size(-1)"))
        is_count = right.isidentifier() and HEAD_COUNT.search(right)
        if isinstance(node.op, ast.FloorDiv | ast.Div) and is_width and is_count:
            node.right, self.has_changed = ast.Constant(self.heads), True
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        sizes = [ast.unparse(size) for size in node.args]
        is_reshape = getattr(node.func, "attr", "") in ("view", "reshape") and len(sizes) > 1
        if is_reshape and sizes[-1] in self.widths and not any(s[0] in "-*" for s in sizes):
            node.args[-1], self.has_changed = ast.Constant(-1), True
        return node


def _rewritten_function(function: Any, heads: int, is_forward: bool = False) -> Any:
    """None if nothing in it changes. The functions that a forward calls are rewritten too."""
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):  # It has no source.
        return None
    if not isinstance(tree.body[0], ast.FunctionDef) or "super" in function.__code__.co_names:
        return None
    rewriter, scope = _Rewriter(tree, heads), inspect.getclosurevars(function)
    source = ast.unparse(rewriter.visit(tree)) + "\n"
    called = {**scope.globals, **scope.nonlocals}.items() if is_forward else ()
    helpers = {name: new for name, old in called if (new := _rewritten_function(old, heads))}
    if not (rewriter.has_changed or helpers):
        return None
    file = f"<{function.__module__}.{function.__qualname__}, made with {heads} heads>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = function.__globals__ | dict(scope.nonlocals) | helpers
    exec(compile(source, file, "exec"), names)
    return names[tree.body[0].name]


@cache
def rewritten(cls: type[nn.Module], heads: int) -> Any:
    """The subclass for a layer that was made with so many heads, or None if it needs none."""
    methods = {
        name: new
        for name in ("forward", *names_in(cls.forward))
        if (new := _rewritten_function(inspect.getattr_static(cls, name, None), heads, True))
    }

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (cls, heads), layer.__getstate__()

    members = {"__module__": cls.__module__, "__reduce_ex__": reduce, "made_with_heads": heads}
    return type(cls.__name__, (cls,), methods | members) if methods else None


def rewrite(layer: nn.Module, heads: int) -> None:
    if not hasattr(layer, "made_with_heads"):
        layer.__class__ = type(new_instance(type(layer), heads))


def new_instance(cls: Any, heads: int) -> Any:
    if (subclass := rewritten(cls, heads)) is None:
        raise ValueError(
            f"A resized {cls.__name__} needs the source of its forward as it was when resized."
        )
    return object.__new__(subclass)
