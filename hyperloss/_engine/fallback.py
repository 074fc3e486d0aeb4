"""Explaining why some code cannot be batched, where it is, and how to fix it."""

import os
import traceback
from dataclasses import dataclass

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
        text = str(error).strip()
        summary = text.partition("\n")[0].rstrip(".")
        unknown = (
            f"vmap raised {type(error).__name__}: {summary}",
            "Rewrite the line with operations that `torch.func.vmap` supports.",
        )
        cause, fix = next(
            (known for fragment, known in _KNOWN.items() if fragment in text), unknown
        )
        if isinstance(error, Unbatchable):
            cause, fix = error.cause, error.fix
        return cls(_location(error), cause, fix)

    def __str__(self) -> str:
        return f"{self.where} cannot be batched, because {self.cause}. {self.fix}"


def _is_library_file(filename: str) -> bool:
    standard = filename.startswith(os.path.dirname(os.__file__)) and "-packages" not in filename
    return standard or filename.startswith((PACKAGE_DIR, TORCH_DIR))


def _location(error: BaseException) -> str:
    """The innermost line outside torch and Python; failing that, the innermost of a torch layer."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [f for f in frames if not _is_library_file(f.filename)]
    layers = [f for f in frames if f.name == "forward" and f.filename.startswith(TORCH_DIR)]
    if not outside and not layers:
        return "The model"
    frame = (outside or layers)[-1]
    source = f" (`{frame.line}`)" if frame.line else ""
    return f"{frame.filename}:{frame.lineno}{source}"
