"""Which attributes and outer variables can affect what some functions compute, read from source.

A value that is only logged, or stored where nothing else reads it, cannot. The analysis goes by
name alone, and whatever it does not understand counts as having an effect.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType

from hyperloss._engine.sandbox.named import names_in

_LOGGING = frozenset(
    "print debug info warning warn error log log_dict write flush add_scalar add_scalars "  # noqa: SIM905
    "set_postfix set_description".split()
)
_ADDERS = ("append", "extend", "clear")
_INERT = ast.Pass | ast.Global | ast.Nonlocal | ast.Raise | ast.Assert


def influential(code: Iterable[CodeType]) -> set[str]:
    """The names of the attributes, string keys and outer variables that may affect a result."""
    flows = [*map(_flow, code)]
    found = {name for flow in flows for name in flow.used}
    stores = [store for flow in flows for store in flow.stores]
    while more := {n for targets, sources in stores if targets & found for n in sources} - found:
        found |= more
    return found


def stored(code: Iterable[CodeType]) -> set[str]:
    """The names that the code assigns, or adds items to."""
    return {name for flow in map(_flow, code) for targets, _ in flow.stores for name in targets}


def counted(code: Iterable[CodeType]) -> set[str]:
    """The names whose new values the code computes from their old ones, as in `n += 1`."""
    return {name for flow in map(_flow, code) for a, b in flow.stores for name in a & b}


class _Flow:
    """The statements of one function, sorted into stores and all the rest."""

    def __init__(self, code: CodeType) -> None:
        self._locals = {name: f"{id(code)}:{name}" for name in code.co_varnames + code.co_cellvars}
        self.used: set[str] = set()
        self.stores: list[tuple[set[str], set[str]]] = []  # Targets, and what they depend on.

    def names(self, *nodes: ast.AST | None) -> set[str]:
        found = set()
        for node in (inner for root in nodes if root for inner in ast.walk(root)):
            if isinstance(node, ast.Name):
                found.add(self._locals.get(node.id, node.id))
            elif isinstance(node, ast.Attribute):
                found.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.add(node.value)  # For `getattr`, or a key.
        return found

    def add(self, statement: ast.AST, conditions: set[str]) -> None:
        """`conditions` has the names that decide whether the statement runs."""
        children = [*ast.iter_child_nodes(statement)]
        blocks = [
            c for c in children if isinstance(c, ast.stmt | ast.ExceptHandler | ast.match_case)
        ]
        own = [child for child in children if child not in blocks]
        is_plain_if = isinstance(statement, ast.If) and not any(
            isinstance(node, ast.NamedExpr) for node in ast.walk(statement.test)
        )
        if is_plain_if:
            conditions = conditions | self.names(*own)
        elif (store := self._as_store(statement)) is not None:
            self.stores.append((store[0], store[1] | conditions))
        elif not isinstance(statement, _INERT):
            self.used |= conditions | self.names(*own)
        for block in blocks:
            self.add(block, conditions)

    def _as_store(self, statement: ast.AST) -> tuple[set[str], set[str]] | None:
        """Its targets and its sources, if storing or logging a value is all that it does."""
        match statement:
            case ast.Expr(ast.Constant()):
                return set(), set()
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))) if name in _LOGGING:
                return set(), set()
            case ast.Expr(ast.Call(ast.Attribute(holder, name), args)) if name in _ADDERS:
                places, sources = [holder], self.names(*args)
            case ast.Assign(places, value):
                sources = self.names(value)
            case ast.AnnAssign(place, value=value):
                places, sources = [place], self.names(value)
            case ast.AugAssign(place, value=value) if getattr(place, "id", "") not in self._locals:
                places, sources = [place], self.names(place, value)
            case _:
                return None
        keys = [
            n.slice for place in places for n in ast.walk(place) if isinstance(n, ast.Subscript)
        ]
        sources |= self.names(*(key for key in keys if not isinstance(key, ast.Constant)))
        return (targets, sources) if (targets := self._targets(ast.Tuple(places))) else None

    def _targets(self, place: ast.expr) -> set[str]:
        """The names through which a value that is stored there can be read. Empty if unknown."""
        match place:
            case ast.Name():
                return self.names(place)
            case ast.Tuple(items):
                parts = [*map(self._targets, items)]
                return {name for part in parts for name in part} if all(parts) else set()
            case ast.Attribute(ast.Name(), name) if name not in ("data", "grad", "requires_grad"):
                return {name}
            case ast.Attribute(ast.Attribute() as holder, name) if name not in ("data", "grad"):
                return {name, holder.attr}
            # A local variable may be a view of another tensor.
            case ast.Subscript(holder, key) if getattr(holder, "id", "") not in self._locals:
                names = self._targets(holder)
                return names and names | self.names(key if isinstance(key, ast.Constant) else None)
        return set()


@lru_cache(maxsize=4096)
def _flow(code: CodeType) -> _Flow:
    flow, names = _Flow(code), names_in(code)[1]
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, IndexError):
        tree = None
    # The file may have been edited since it was imported.
    if (
        isinstance(tree, ast.FunctionDef)
        and tree.name == code.co_name
        and names <= flow.names(tree)
    ):
        for statement in tree.body:
            flow.add(statement, set())
    else:
        flow.used = {*names, *code.co_freevars, *(c for c in code.co_consts if type(c) is str)}
    return flow
