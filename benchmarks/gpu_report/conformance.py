"""The ways in which the report checks a conformance case on the default device.

Only float64 shows a small error. But cuDNN's fast kernels, flash attention and all of MPS run in
lower precision only.
"""

import os
import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn

import hyperloss as hl
from hyperloss._core import numerics
from tests.conformance import catalogue, checks
from tests.conformance.case import Case, Trial, agree, gradient

OUTCOMES = ("passed", "declined", "skipped", "failed")
# As a share of the largest value, for a precision.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_TIMES_A_COPYS_ERROR = 8

# The catalogue's sequences are so short that their attention is written out.
_LONG_ATTENTION = Case(
    "Attention and Transformers",
    "fused attention",
    lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu", batch_first=True),
    lambda: (torch.randn(2, 48, 16),),
)
CASES = {str(case): case for case in (*catalogue.CASES, _LONG_ATTENTION)}


def ways(case):
    """By name, functions that check the case, and return one of the `OUTCOMES` with its reason."""
    found = {}
    for backend in ("auto", "vmap", "cudagraphs"):
        found[f"{backend}, float64"] = torch.float64, partial(_contract, backend)
        found[f"{backend}, float32"] = torch.float32, partial(_rounded, backend, torch.float32)
    for dtype in (torch.float16, torch.bfloat16):
        name = f"autocast to {str(dtype).removeprefix('torch.')}"
        found[name] = torch.float32, partial(_rounded, "auto", dtype)
    if case.family == "Recurrent layers":
        with_cudnn = mock.patch.dict(os.environ, HYPERLOSS_CUDNN_RNN="1")
        for name in ("vmap, float64", "vmap, float32"):
            dtype, check = found[name]
            found[name.replace("vmap", "cuDNN's recurrent layers")] = dtype, with_cudnn(check)
    return {name: partial(_outcome, case, *way) for name, way in found.items()}


def summary(error):
    return f"{type(error).__name__}: {str(error)[:300]}"


def _outcome(case, dtype, check):
    if dtype == torch.float64 and not numerics.has_float64(torch.get_default_device()):
        return "skipped"
    torch.set_default_dtype(dtype)
    try:
        trial = Trial(case)
        module, args = next(trial.copies(trial.sets))
        trial.outputs(module, *args)
    except Exception:
        return "skipped"
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = check(trial)
    except BaseException as error:  # pytest's own failures are no `Exception`.
        return f"failed: {summary(error)}"
    declined = any(warning.category is hl.BatchingWarning for warning in caught)
    return result or ("declined" if declined else "passed")


def _contract(backend, trial):
    checks.check_contract(trial, hl.Target(trial.module, backend=backend))


def _rounded(backend, dtype, trial):
    """Outputs, their dtypes and gradients, against copies that compute in `dtype` too.

    Some models amplify rounding, so the tolerance grows with those copies' distance from float32.
    """
    if trial.case.random:
        return "skipped"
    device, lowers = torch.get_default_device().type, dtype != torch.float32
    precision = partial(torch.autocast, device, dtype if lowers else None, lowers, False)
    try:
        expected = _of_copies(trial, precision)
        finer = _of_copies(trial, partial(torch.autocast, device, enabled=False))
    except Exception:  # The plain module does not run in this precision.
        return "skipped"
    target, leaves = hl.Target(trial.module, backend=backend), trial.leaves()
    with precision():
        outputs = target.map(leaves, trial.outputs, *trial.args)
    found = outputs, list(gradient(_total(outputs, axes=1), leaves).values())
    for ours, theirs, exact in zip(found, expected, finer, strict=True):
        scale = max(1.0, *map(_largest, exact))
        error = max(_largest(a - b) for a, b in zip(theirs, exact, strict=True)) / scale
        agree(ours, theirs, max(_TOLERANCES[dtype], _TIMES_A_COPYS_ERROR * error))


def _of_copies(trial, precision):
    rows = []
    for module, args in trial.copies(trial.sets):
        with precision():
            outputs = trial.outputs(module, *args)
        gradients = gradient(_total(outputs, axes=0), dict(module.named_parameters()))
        rows.append((outputs, [value.to_dense() for value in gradients.values()]))
    return [
        [torch.stack(column).detach() for column in zip(*part, strict=True)]
        for part in zip(*rows, strict=True)
    ]


def _total(outputs, axes):
    """A sum with unequal weights, which are the same along the first `axes` axes."""
    rows = [output.float().reshape(*output.shape[:axes], -1) for output in outputs]
    return sum((row * torch.arange(row.shape[-1]).cos()).sum() for row in rows)


def _largest(tensor):
    return float(tensor.abs().max()) if tensor.numel() else 0.0
