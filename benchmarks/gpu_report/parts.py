"""The report's parts. A process runs one of them on some names, and writes a line for each."""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import jobs, measure
from benchmarks.gpu_report import conformance
from benchmarks.gpu_report.conformance import summary

BACKENDS = ("auto", "replay", "cudagraphs")
CONTENDERS = ("vmap", "compiled vmap", *BACKENDS)
# A sweep's results change from call to call, and one set has no hand-written vmap.
JOBS = [name for name in jobs.ALL if name != "sweep" and jobs.ALL[name].count > 1]


def check(name, device, scale):
    found = {}
    with torch.device(device):
        for way, run in conformance.ways(conformance.CASES[name]).items():
            found[way] = run()
            exit_if_broken(device, way)
    return found


def exit_if_broken(device, after):
    """After an error such as an illegal address, everything else in the process would fail too."""
    try:
        torch.ones((), device=device).item()
    except RuntimeError as error:
        sys.exit(f"The device stopped working after {after!r}. {summary(error)}")


def contenders(name, device, scale):
    """K, the hand-written versions, a maker of the compiled one, and ours by backend."""
    step = jobs.make(name, device, scale)
    ours = {backend: step.with_backend(backend) for backend in BACKENDS}
    return step.count, step.vmapped(), step.compiled, ours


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
            measure.check_equal(first | {label: run}, jobs.ALL[job].tolerance)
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
    """The warnings of `torch.ops` never reach Python, so those are read from stderr."""
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryFile() as printed:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        stderr = os.dup(2)
        try:
            os.dup2(printed.fileno(), 2)
            run()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            torch.cuda.set_sync_debug_mode("default")
        printed.seek(0)
        texts = [printed.read().decode(errors="replace"), *(str(w.message) for w in caught)]
    return sum(text.count("called a synchronizing") for text in texts)


def work_through(part, device, scale, file, names):
    work = {
        "check": check,
        "compile": compile_ahead,
        "time": time_job,
        "time compiled": time_compiled,
    }[part]
    for name in names:
        result = work(name, device, scale)
        exit_if_broken(device, part)
        print(json.dumps([name, result]), file=file, flush=True)


def main(part, device, scale, path, *names):
    torch.backends.cudnn.allow_tf32 = False  # It would fail the comparison of the results.
    if torch.device(device).index is not None:
        torch.accelerator.set_device_index(device)
    with Path(path).open("w") as file:
        work_through(part, device, int(scale), file, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
