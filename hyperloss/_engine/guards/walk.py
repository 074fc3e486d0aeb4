"""Following the names that the code used from object to object, and writing a check of each."""

import abc
import builtins
import os
import weakref
from collections import defaultdict, deque
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import PACKAGE_DIR, TORCH_DIR
from hyperloss._engine.arguments import PerSet
from hyperloss._engine.guards import kinds
from hyperloss._engine.guards.lines import Lines, is_machinery, nested, reads
from hyperloss._engine.guards.source import Source
from hyperloss._engine.outcomes import Unsupported
from hyperloss._engine.sandbox.closures import cell_values
from hyperloss._engine.sandbox.reach import is_installed

_MOST_LINES = 20_000
_LONGEST = 256  # Of a container. Checking more items would take longer than the tape check.
# The engine itself reads these of each module. "value" is that of a `PerSet`.
_ALWAYS = {"_parameters", "_buffers", "_modules", "_forward_pre_hooks", "training", "value"}
_PER_SET = "a PerSet argument"  # The label of its tensor.
_TEXTS = frozenset({"__name__", "__qualname__"})
# nn.Module looks up names for its callers, and a rule adapts the engine's own copy of a module.
_MODULE_FILE = os.path.join(TORCH_DIR, "nn", "modules", "module.py")
_MODULE_GLOBALS = vars(nn.modules.module)
_RULES_DIR = os.path.join(PACKAGE_DIR, "_engine", "vmap", "rules")
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Walk:
    """Guards on all that some `lines` of code can have read. It raises `Unsupported` to decline.

    An attribute of any object counts if any of the lines names it. Classes, Python modules and
    named functions must stay the same objects. Anything else may be replaced by its like.
    """

    def __init__(self, lines: Lines, roots: dict[str, Any]) -> None:
        self.source = Source()
        self.seen: list[tuple[str, Any]] = []  # Each value, with the name that led to it.
        self.tensors: dict[str, Tensor] = {}  # By variable.
        self.instances: set[type] = set()  # The classes of objects that are only partly checked.
        self._lines, self._met = lines, set[CodeType]()
        self._distinct: list[str] = []
        self._versions: dict[int, dict[str, Any]] = {}
        self._whole: set[int] = set()  # The tensors of which the code may see more than a row.
        self._paths: set[tuple[int, str]] = set()
        self._names, self._any_name = _names(lines)

        self._pending = deque((name, value, name) for name, value in roots.items())
        while self._pending:
            self._visit(*self._pending.popleft())
            if len(self.source.lines) > _MOST_LINES:
                raise Unsupported("it reads too many objects")
        for code in lines.keys() - self._met:
            if not code.co_filename.startswith(_RULES_DIR):
                raise Unsupported(f"it runs `{code.co_qualname}` by a way that cannot be followed")
        self._finish()

    def _finish(self) -> None:
        source, namespaces = self.source, [*self._versions.values()]
        versions = [*map(_torch.dict_version, namespaces)]
        self.seen += [("a class or a Python module", version) for version in versions]
        now = f"[*map({source.constant(_torch.dict_version)}, {source.constant(namespaces)})]"
        source.fail_if(f"{now} != {source.constant(versions)}")
        # The code may tell two objects apart with `is`, or write to one and read the other.
        ids = ", ".join(f"id({name})" for name in self._distinct)
        source.fail_if(f"len({{{ids}}}) != {len(self._distinct)}")
        # K may change, as when members stop early. The caller checks the length of a `PerSet`.
        any_length = set(map(id, self.tensors.values())) - self._whole
        check = source.constant(_torch.tensor_guard([*self.tensors.values()], any_length))
        source.fail_if(f"not {check}({', '.join(self.tensors)})")

    def _follow(self, expression: str | None, value: Any, label: str) -> None:
        """`expression` gives `value` in the guards. None means that it is known to be the same."""
        self._pending.append((expression, value, label))  # type: ignore[arg-type]

    def _visit(self, expression: str | None, value: Any, label: str) -> None:
        source, cls = self.source, type(value)
        self.seen.append((label, value))
        if label is not _PER_SET and issubclass(cls, Tensor):
            self._whole.add(id(value))
        if kinds.is_constant(value):
            if expression:
                source.expect(expression, value)
            return
        if id(value) in source.known:
            name = source.known[id(value)][0]
            if expression or not source.is_constant(name):
                source.fail_if(f"{expression or source.constant(value)} is not {name}")
            return
        if cls in kinds.C_FUNCTIONS and value.__name__ in kinds.BY_ANY_NAME and not self._any_name:
            raise Unsupported(f"`{label}` reads attributes by computed names")
        is_function = cls is FunctionType and "<" not in value.__qualname__
        is_fixed = is_function or issubclass(cls, type | ModuleType) or kinds.is_pure(value)
        if is_fixed or expression is None:
            name = source.constant(value)
            if expression:
                source.fail_if(f"{expression} is not {name}")
        else:
            name = expression if expression.isidentifier() else source.variable(expression)
            source.fail_if(f"type({name}) is not {source.constant(cls)}")
        if cls is not tuple:
            source.known[id(value)] = name, value
            if not (is_fixed or issubclass(cls, Tensor)):
                self._distinct.append(name)
        if not kinds.is_pure(value):
            self._visit_inside(name, value, label)

    def _visit_inside(self, name: str, value: Any, label: str) -> None:
        cls = type(value)
        if cls is FunctionType or issubclass(cls, type):
            for attribute in sorted(_TEXTS & self._names):
                self._follow(f"{name}.{attribute}", getattr(value, attribute), label)
            (self._function if cls is FunctionType else self._class)(name, value, label)
        elif cls in _WRAPPERS:
            for attribute in _WRAPPERS[cls]:
                self._follow(f"{name}.{attribute}", getattr(value, attribute), label)
        elif cls is weakref.ref:
            self._follow(f"{name}()", value(), label)
        elif cls is BuiltinFunctionType:
            if value.__self__ is None or type(value.__self__) is ModuleType:
                raise Unsupported(f"it uses `{value.__name__}`, which guards cannot stand in for")
            self._follow(f"{name}.__name__", value.__name__, label)
            self._follow(f"{name}.__self__", value.__self__, label)
        elif issubclass(cls, Tensor):
            if not _torch.is_ordinary(value) or value.is_nested:
                raise Unsupported(f"`{label}` is a sparse tensor or a subclass")
            if not self.tensors:  # For another batch length, the guards fail here and not last.
                skip = int(label is _PER_SET)
                shape = f"{name}.shape[1:]" if skip else f"{name}.shape"
                self.source.fail_if(f"{shape} != {self.source.constant(value.shape[skip:])}")
            self.tensors[name] = value
            self._follow(None, cls, label)
            self._attributes(name, value, False)
        else:
            self._instance(name, value, label)

    def _function(self, name: str, fn: FunctionType, label: str) -> None:
        source, code = self.source, fn.__code__
        has_run, is_library = code in self._lines, is_installed(code.co_filename)
        if has_run or not (is_library and source.is_constant(name)):
            source.fail_if(f"{name}.__code__ is not {source.constant(code)}")
        if not is_library:
            self._attributes(name, fn, False)
        if not (has_run or is_machinery(code.co_filename)):
            return
        for attribute in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(fn, attribute)) and (has_run or not source.is_constant(name)):
                self._follow(f"{name}.{attribute}", defaults, f"a default of {fn.__name__}")
        used = reads(code, self._lines) if has_run else None
        for i, (cell, value) in enumerate(zip(code.co_freevars, cell_values(fn), strict=True)):
            if used is None or cell in used.cells:
                self._follow(f"{name}.__closure__[{i}].cell_contents", value, cell)
        if used is not None:
            self._met.update(nested(code))
            if not source.is_constant(name):
                source.fail_if(f"{name}.__globals__ is not {source.constant(fn.__globals__)}")
            exempt = _exempt(code)
            for path in sorted(used.globals):
                self._global(fn.__globals__, path, exempt)

    def _global(self, namespace: dict[str, Any], path: tuple[str, ...], exempt: set[str]) -> None:
        """Guard a global such as `torch.nn.functional.relu`, but no more of the modules on it."""
        source, (key, *rest) = self.source, path
        if key not in namespace:
            if (id(namespace), key) not in self._paths:
                self._paths.add((id(namespace), key))
                source.fail_if(f"{key!r} in {source.constant(namespace)}")
            if key in exempt or key not in vars(builtins):
                return
            namespace = vars(builtins)
        value, expression = namespace[key], f"{source.constant(namespace)}[{key!r}]"
        goes_on = type(value) is ModuleType and rest and rest[0] in vars(value)
        if (place := (id(namespace), key + "." * bool(goes_on))) not in self._paths:
            self._paths.add(place)
            if goes_on:
                source.fail_if(f"{expression} is not {source.constant(value)}")
            elif namespace is _MODULE_GLOBALS and isinstance(value, dict) and not value:
                self.seen.append((key, 0))  # A table of global hooks.
                source.fail_if(expression)
            else:
                self._follow(expression, value, key)
        if goes_on:
            self._global(vars(value), tuple(rest), set())

    def _class(self, name: str, cls: type, label: str) -> None:
        if not kinds.is_python_class(cls):
            raise Unsupported(f"it uses the class `{cls.__name__}`, which is written in C")
        self._follow(None, type(cls), label)
        if isinstance(cls, abc.ABCMeta):  # Its `register` changes what `isinstance` says.
            token = self.source.constant(abc.get_cache_token)
            self.source.fail_if(f"{token}() != {abc.get_cache_token()}")
        if not cls.__module__.startswith("torch."):
            self.source.fail_if(f"{name}.__mro__ is not {self.source.constant(cls.__mro__)}")
        for base in cls.__bases__:
            self._follow(None, base, label)
        self._namespace(_torch.class_dict(cls), self._any_name or _is_machinery_class(cls))

    def _namespace(self, members: dict[str, Any], any_name: bool) -> None:
        """A class or a Python module, in which nothing may be added, removed or replaced."""
        self._versions[id(members)] = members
        for key, member in members.items():
            function = member.fget if type(member) is property else member
            if type(member) in (staticmethod, classmethod):
                function = member.__func__
            if type(function) is FunctionType:  # Python may call it without its name.
                setter = member.fset if type(member) is property else None
                codes = function.__code__, getattr(setter, "__code__", None)
                has_run = any(code in self._lines for code in codes)
                is_read = has_run or (key in self._names and _may_matter(function))
            elif key.startswith("__"):
                is_method = callable(member) and key != "__new__"
                is_read = is_method or key in self._names - {"__dict__"}
            else:
                is_plumbing = type(member).__module__ in ("typing", "_abc")
                is_read = key in self._names or (any_name and not is_plumbing)
            if is_read:
                self._follow(None, member, key)

    def _instance(self, name: str, value: Any, label: str) -> None:
        source, cls = self.source, type(value)
        base = next(base for base in kinds.BASES if issubclass(cls, base))
        if not all(kinds.is_python_class(c) or issubclass(base, c) for c in cls.__mro__):
            raise Unsupported(
                f"it can reach `{label}`, a {cls.__name__} that guards cannot see into"
            )
        if cls is not base:
            self._follow(None, cls, label)
        if base is ModuleType:
            if self._any_name and not value.__name__.startswith("torch"):
                raise Unsupported(
                    f"it may read any variable of the Python module `{value.__name__}`"
                )
            self._namespace(vars(value), False)
            return
        if cls is object:  # A sentinel.
            source.fail_if(f"{name} is not {source.constant(value)}")
        elif base in (str, int, float):
            self._follow(f"{source.constant(base.__repr__)}({name})", base.__repr__(value), label)
        elif base is property:
            self._follow(f"{name}.fget", value.fget, label)
        elif base not in (object, SimpleNamespace):
            self._items(name, value, base, label)
        if cls.__dictoffset__ and (cls is not base or base is SimpleNamespace):
            self._attributes(name, value, base is SimpleNamespace or _is_machinery_class(cls))
        for parent in cls.__mro__[:-1] if cls is not base else ():
            for key, slot in vars(parent).items() if "__slots__" in vars(parent) else ():
                if type(slot) is MemberDescriptorType and (key in self._names or self._any_name):
                    self.instances.add(cls)
                    held = slot.__get__(value)
                    label = _PER_SET if cls is PerSet and isinstance(held, Tensor) else key
                    self._follow(f"{source.constant(slot.__get__)}({name})", held, label)

    def _items(self, name: str, value: Any, base: Any, label: str) -> None:
        source, owner = self.source, self.source.constant(base)
        if base.__len__(value) > _LONGEST:
            raise Unsupported(f"`{label}` has more than {_LONGEST} items")
        if base in (defaultdict, deque):
            extra = "maxlen" if base is deque else "default_factory"
            self._follow(f"{name}.{extra}", getattr(value, extra), label)
        # The methods of a subclass would be the user's Python.
        is_exact, items = type(value) is base, [*base.__iter__(value)]
        each = name if is_exact else f"{owner}.__iter__({name})"
        self.seen.append((label, len(items)))
        if issubclass(base, dict) and all(type(key) is str for key in items):
            self.seen.append((label, tuple(items)))
            is_empty = is_exact and not items
            source.fail_if(name if is_empty else f"[*{each}] != {source.constant(items)}")
        else:
            for variable, item in zip(source.unpack(each, len(items)), items, strict=True):
                self._follow(variable, item, label)
        if issubclass(base, dict) and items:
            values = f"{name}.values()" if is_exact else f"{owner}.values({name})"
            variables = source.unpack(values, len(items))
            for variable, (key, item) in zip(variables, base.items(value), strict=True):
                self._follow(variable, item, key if type(key) is str else label)

    def _attributes(self, name: str, value: Any, any_name: bool) -> None:
        source, state = self.source, object.__getattribute__(value, "__dict__")
        if type(type(value).__getattribute__) is FunctionType:
            table = f"object.__getattribute__({name}, '__dict__')"
        else:
            table = f"{name}.__dict__"
        self.seen.append((f"the attributes of a {type(value).__name__}", tuple(state)))
        if not state:
            return source.fail_if(table)
        table = source.variable(table)
        source.fail_if(f"[*{table}] != {source.constant([*state])}")
        for key, attribute in state.items():
            is_table = isinstance(value, nn.Module) and key in _torch.BOOKKEEPING - {"training"}
            if not (key in self._names or (not is_table and (any_name or self._any_name))):
                self.instances.add(type(value))
            elif is_table and not attribute:
                self.seen.append((key, 0))
                source.fail_if(f"{table}[{key!r}]")
            else:
                self._follow(f"{table}[{key!r}]", attribute, key)


def _names(lines: Lines) -> tuple[set[str], bool]:
    """The attributes that the lines name, and whether they may read others too."""
    names, any_name = set(_ALWAYS), False
    for code in lines:
        used = reads(code, lines)
        names |= used.attributes
        words = used.attributes | used.operations | {path[0] for path in used.globals}
        if found := words & kinds.INTROSPECTION:
            what = min(found).replace("IMPORT_NAME", "import")
            raise Unsupported(f"`{code.co_qualname}` uses `{what}`, which guards cannot follow")
        if not code.co_filename.startswith((_MODULE_FILE, _RULES_DIR)):
            any_name |= not words.isdisjoint(kinds.BY_ANY_NAME)
    return names, any_name


def _exempt(code: CodeType) -> set[str]:
    """The built-ins that `_names` has allowed for. torch takes ids only to find repeats."""
    return {*kinds.BY_ANY_NAME, *(("id", "hash") if code.co_filename.startswith(TORCH_DIR) else ())}


def _may_matter(fn: FunctionType) -> bool:
    """Whether a function that was not seen to run may still have read something of the user's."""
    file = fn.__code__.co_filename
    return not is_installed(file) or (is_machinery(file) and bool(fn.__closure__))


def _is_machinery_class(cls: type) -> bool:
    """Whether untraced code reads its instances, as for `torch.no_grad()` as a decorator."""
    return not issubclass(cls, Tensor | type) and cls.__module__.startswith(
        ("torch.autograd.", "torch.amp.", "torch._functorch.")
    )
