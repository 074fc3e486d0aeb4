"""The report's parts. A process runs one of them on some names, and writes a line for each."""

import json
import os
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

import hyperloss as hl
from benchmarks import jobs, losses, measure
from hyperloss._engine.devices import policy
from tests.conformance import checks
from tests.conformance.case import Trial
from tests.conformance.catalogue import CASES

BACKENDS = ("auto", "replay", "cudagraphs")
CONTENDERS = ("vmap", "compiled vmap", *BACKENDS)
OUTCOMES = ("passed", "declined", "skipped", "failed")
JOBS = [*jobs.JOBS, "cnn", "resnet", "transformer", "lstm"]


@cache
def cases():
    return {str(case): case for case in CASES}


def outcome(case, dtype, check):
    if dtype == torch.float64 and not policy.has_float64(torch.get_default_device()):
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


def contract(backend, trial):
    checks.check_contract(trial, hl.Target(trial.module, backend=backend))


def autocast_dtypes(trial):
    with torch.autocast(torch.get_default_device().type, cache_enabled=False):
        try:
            expected = trial.expected_values[0]
        except Exception:  # The plain module does not run under autocast.
            return "skipped"
        found = hl.Target(trial.module).map(trial.sets, trial.outputs, *trial.args)
    assert [t.dtype for t in found] == [t.dtype for t in expected], "The dtypes differ."


def check(name, device, scale):
    case = cases()[name]
    with torch.device(device):
        found = {
            b: outcome(case, torch.float64, partial(contract, b)) for b in ("auto", "cudagraphs")
        }
        found["autocast's dtypes"] = outcome(case, torch.float32, autocast_dtypes)
        if case.family == "Recurrent layers":
            with mock.patch.dict(os.environ, HYPERLOSS_CUDNN_RNN="1"):
                found["cuDNN's recurrent layers"] = outcome(
                    case, torch.float64, partial(contract, "auto")
                )
    return found


def contenders(name, device, scale):
    """K, the hand-written versions, a maker of the compiled one, and ours by backend."""
    if name in jobs.JOBS:
        step = jobs.make(name, device, scale)
        ours = {b: partial(step.hyperloss, hl.Target(step.module, backend=b)) for b in BACKENDS}
        return step.count, step.vmapped(), step.compiled, ours
    problem = losses.Problem(losses.WORKLOADS[name], device, scale)
    plain = {"vmap": problem.vmap if problem.vmap_runs else problem.loop}
    ours = {backend: problem.engine(backend=backend) for backend in BACKENDS}
    return len(problem.sets), plain, problem.compiled_vmap, ours


def compile_ahead(name, device, scale):
    return bool(measure.working({name: contenders(name, device, scale)[2]()}))


def time_job(name, device, scale):
    count, plain, _, ours = contenders(name, device, scale)
    return {"K": count} | timed(name, device, plain, ours)


def time_compiled(name, device, scale):
    _, plain, compiled, _ = contenders(name, device, scale)
    return timed(name, device, dict([*plain.items()][:1]), {"compiled vmap": compiled()})


def timed(job, device, plain, others):
    runs, errors = measure.working(plain), {}
    for label, run in others.items():
        try:
            run()
            first = dict([*runs.items()][:1])
            measure.check_equal(first | {label: run}, jobs.TOLERANCES.get(job, 1e-2))
        except Exception as error:
            errors[label] = summary(error)
        else:
            runs[label] = run
    ms = measure.times(runs, device, seconds=0)
    ms["vmap"] = min([ms.pop(label) for label in plain if label in ms], default=float("nan"))
    is_cuda = torch.device(device).type == "cuda"
    syncs = {
        backend: count_syncs(runs[backend]) for backend in BACKENDS if is_cuda and backend in runs
    }
    return {"ms": ms, "errors": errors, "syncs": syncs}


def count_syncs(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def summary(error):
    return f"{type(error).__name__}: {str(error)[:300]}"


def main(part, device, scale, path, *names):
    torch.backends.cudnn.allow_tf32 = False  # It would fail the comparison of the results.
    if torch.device(device).index is not None:
        torch.accelerator.set_device_index(device)
    work = {
        "check": check,
        "compile": compile_ahead,
        "time": time_job,
        "time compiled": time_compiled,
    }[part]
    with Path(path).open("w") as file:
        for name in names:
            print(json.dumps([name, work(name, device, int(scale))]), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
