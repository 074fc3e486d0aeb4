"""Which lines of Python some code runs, and what those lines name."""

import dis
import gc
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hyperloss._core.errors import PACKAGE_DIR, TORCH_DIR
from hyperloss._engine.sandbox.reach import is_installed

Lines = dict[CodeType, set[int | None]]

# Machinery that acts only on its arguments and on torch's settings. What it calls is followed.
_MACHINERY = (
    *(
        os.path.join(TORCH_DIR, *path.split("/"))
        for path in """overrides.py functional.py _tensor.py _jit_internal.py _ops.py _compile.py
        _VF.py nn/functional.py nn/parameter.py nn/utils/stateless.py
        nn/utils/_named_member_accessor.py
        autograd/__init__.py autograd/grad_mode.py autograd/forward_ad.py autograd/functional.py
        autograd/function.py autograd/graph.py amp/autocast_mode.py _functorch/ _C/
        utils/_contextlib.py utils/checkpoint.py""".split()  # noqa: SIM905
    ),
    os.path.join(PACKAGE_DIR, "_torch", ""),
    # A `Number`, and what it calls.
    os.path.join(PACKAGE_DIR, "_engine", "sandbox", "numbers.py"),
    os.path.join(PACKAGE_DIR, "_engine", "structure.py"),
    *(os.path.join(PACKAGE_DIR, "_core", name) for name in ("numerics.py", "settings.py")),
    "<frozen abc>",
)


class Reads(NamedTuple):
    """What some lines of one function name."""

    globals: frozenset[tuple[str, ...]]  # Each variable, with the attributes that directly follow.
    cells: frozenset[str]
    attributes: frozenset[str]
    operations: frozenset[str]  # The names of the instructions.


def is_debugged() -> bool:
    """Whether a debugger or a coverage tool needs to see the user's code run."""
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)))


@lru_cache(maxsize=1024)
def is_machinery(filename: str) -> bool:
    return filename.startswith(_MACHINERY)


def _is_helper(frame: FrameType) -> bool:
    """Whether it is code of the standard library, or of torch's private modules."""
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    is_standard = module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    is_library = is_standard or module.startswith(
        ("torch._", "torch.compiler", "torch.utils._pytree", "namedtuple_")
    )
    return is_library and (is_installed(file) or file == "<string>")


def run_noting_lines(fn: Callable[[], Any], lines: Lines, unseen: CodeType) -> Any:
    """Call `fn`, and add the lines that run to `lines`, except those below a call of `unseen`."""
    hidden: list[FrameType] = []  # The frame of that call.
    skipped: set[FrameType] = set()

    def on_call(frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if hidden:
            return None
        if code is unseen:
            hidden.append(frame)
            frame.f_trace_lines = False
            return until_return
        if is_machinery(code.co_filename) or (frame.f_back in skipped and _is_helper(frame)):
            skipped.add(frame)
            return None
        lines.setdefault(code, {None})
        return on_line

    def on_line(frame: FrameType, *_: Any) -> Any:
        lines[frame.f_code].add(frame.f_lineno)
        return on_line

    def until_return(frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            hidden.clear()
        return until_return

    collects = gc.isenabled()
    try:
        gc.disable()  # The collector runs the finalizers of objects that have no part in this.
        sys.settrace(on_call)
        return fn()
    finally:
        try:
            sys.settrace(None)
        finally:
            skipped.clear()
            if collects:
                gc.enable()


def reads(code: CodeType, lines: Lines) -> Reads:
    """The names on the lines that ran, in `code` and in the functions that it defines."""
    parts = [_reads(each, frozenset(lines[each])) for each in nested(code) if each in lines]
    return Reads(*(frozenset().union(*column) for column in zip(*parts, strict=True)))


def nested(code: CodeType) -> list[CodeType]:
    """`code`, and that of each function that it defines."""
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return [code, *(found for each in inner for found in nested(each))]


@lru_cache(maxsize=4096)
def _reads(code: CodeType, lines: frozenset[int | None]) -> Reads:
    paths: list[list[str]] = []
    cells, attributes, operations, in_path = set(), set(), set(), False
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG" and not step.is_jump_target:
            continue
        goes_on, in_path = in_path and not step.is_jump_target, False
        if step.positions and step.positions.lineno not in lines:
            continue
        operations.add(step.opname)
        if step.opname.endswith(("_GLOBAL", "_NAME")):
            paths.append([step.argval])
            in_path = step.opname == "LOAD_GLOBAL"
        elif step.opcode in dis.hasname:
            attributes.add(step.argval)
            if in_path := goes_on and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                paths[-1].append(step.argval)
        elif step.opcode in dis.hasfree:
            cells.add(step.argval)
    return Reads(*map(frozenset, (map(tuple, paths), cells, attributes, operations)))
