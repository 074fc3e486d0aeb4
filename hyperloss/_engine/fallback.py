"""Explaining why some code cannot be batched, where it is, and how to fix it."""

import linecache
import os
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from types import CodeType, FrameType

from hyperloss._core.errors import PACKAGE_DIR, TORCH_DIR


class Unbatchable(RuntimeError):
    """Raised under vmap, by a rule that knows that batching would change the result."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause = cause
        self.fix = fix


_READS_VALUE = (
    "it turns a tensor that differs between sets into a Python or NumPy value",
    "Keep it a tensor, and choose between values with `torch.where`.",
)
_DYNAMIC_SHAPE = (
    "the shape of its result depends on values that differ between sets",
    "Keep shapes fixed: use `torch.where(mask, x, 0)` in place of `x[mask]` or `nonzero`.",
)
_SHARED_WRITE = (
    "it writes values that differ between sets into a tensor that they share",
    "Work out of place (`a = a + b`, `torch.stack`, `index_add`), or make the tensor "
    "from one that depends on the parameters, as in `h.new_zeros(...)`.",
)
_INNER_AUTOGRAD = (
    "it uses autograd inside the forward or the loss",
    "Take derivatives with `torch.func.grad`, `vjp`, `jvp` or `jacrev`, which batch.",
)

# A fragment of an error message from torch -> (cause, fix) to show to the user.
_KNOWN = {
    "data-dependent control flow": _READS_VALUE,
    ".item()": _READS_VALUE,
    "doesn't have storage": _READS_VALUE,
    "dynamic shape": _DYNAMIC_SHAPE,
    "inplace arithmetic": _SHARED_WRITE,
    "extra_args": _SHARED_WRITE,
    "doesn't match the broadcast shape": _SHARED_WRITE,
    "out= ": ("it passes `out=`", "Use the value that the operation returns."),
    "requires_grad_()": _INNER_AUTOGRAD,
    "does not require grad": _INNER_AUTOGRAD,
    "inside a functorch transform": _INNER_AUTOGRAD,
    ".data": ("it uses `.data`", "Use `.detach()`, or `copy_` under `torch.no_grad()`."),
    "setup_context": (
        "it calls an old-style `autograd.Function`",
        "If the Function is yours, give it `setup_context` and `generate_vmap_rule = True`.",
    ),
    "vmap support": (
        "it calls an `autograd.Function` that has no vmap rule",
        "Set `generate_vmap_rule = True` on the Function.",
    ),
    "randomness error mode": (
        "it draws random numbers inside TorchScript or an operator that has no rule",
        "Draw them with `torch.rand`, `torch.randn` or `F.dropout` in plain Python.",
    ),
    "memory_format": ("it asks for a memory format", "Drop the `memory_format` argument."),
}


@dataclass(frozen=True)
class Obstacle:
    """Where and why vmap failed on code that runs correctly without vmap."""

    where: str
    cause: str
    fix: str

    @classmethod
    def from_error(cls, error: BaseException) -> "Obstacle":
        where, text = location(error) or "The model", str(error).strip()
        if isinstance(error, Unbatchable):
            return cls(where, error.cause, error.fix)
        for fragment, (cause, fix) in _KNOWN.items():
            if fragment in text:
                return cls(where, cause, fix)
        summary = text.partition("\n")[0].rstrip(".")
        fix = "Rewrite the line with operations that `torch.func.vmap` supports."
        return cls(where, f"vmap raised {type(error).__name__}: {summary}", fix)

    def __str__(self) -> str:
        return f"{self.where} cannot be batched, because {self.cause}. {self.fix}"


@cache
def _is_library_file(filename: str) -> bool:
    standard = filename.startswith(os.path.dirname(os.__file__)) and "-packages" not in filename
    return standard or filename.startswith((PACKAGE_DIR, TORCH_DIR))


def location(error: BaseException) -> str | None:
    return _innermost([*traceback.walk_tb(error.__traceback__)][::-1])


def current_location(outermost: CodeType) -> str | None:
    """As `location`, for the code that is running now, within a call of `outermost`."""
    frames = traceback.walk_stack(sys._getframe())
    return _innermost([*takewhile(lambda pair: pair[0].f_code is not outermost, frames)])


def _innermost(frames: list[tuple[FrameType, int]]) -> str | None:
    """The first line outside torch and Python; failing that, the first of a torch layer."""
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    outside = [place for place in places if not _is_library_file(place[0])]
    layers = [place for place in places if place[2] == "forward" and place[0].startswith(TORCH_DIR)]
    for file, line, _ in outside or layers:
        source = linecache.getline(file, line).strip()
        return f"{file}:{line}" + (f" (`{source}`)" if source else "")
    return None
