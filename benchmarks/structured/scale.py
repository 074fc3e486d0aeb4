"""The memory that `resize` and `shrink` need, and the time that finding groups takes.

python -m benchmarks.structured.scale --data-dir DIR [--jobs ...]

Each figure comes from a new process. Memory is the peak of its resident set, beyond what it held
after the loaded model had run once.
"""

import argparse
import threading
import time
from pathlib import Path

import psutil
import torch

import hyperloss as hl
from benchmarks import measure, pretrained, processes, wanda
from hyperloss._engine import memory

MODELS = {
    "distilgpt2": (pretrained.DISTILGPT2, "transformer.h"),
    "SmolLM2": (pretrained.SMOLLM2, "model.layers"),
}


def peak_beyond_now(run):
    memory.trim_heap()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    run()
    done.set()
    watcher.join()
    return max(sizes) - sizes[0]


def memory_of(job, name, dtype, options):
    path, select = MODELS[name]
    model = pretrained.load("cpu", path, getattr(torch, dtype))
    text = options.data_dir / "wikitext-2" / "valid.txt"
    loader = wanda.pieces(text, 512, "cpu", 128, path)[:, :-1].split(2)
    with torch.no_grad():
        model(example := loader[0][:1, :16])
    weights, start = sum(p.nbytes for p in model.parameters()), time.perf_counter()

    def resize():
        arguments = {"pattern": "groups", "select": select}
        mask = hl.pruning.find_mask(model, None, [example], 0.25, "magnitude", **arguments)
        hl.resize(model, example, mask=mask)

    def shrink():
        hl.pruning.shrink(model, loader, 0.25, select=select, effort=options.effort, progress=False)

    peak = peak_beyond_now({"resize": resize, "shrink": shrink}[job])
    assert sum(p.nbytes for p in model.parameters()) < 0.9 * weights
    return f"{weights / 1e6:.0f}", f"{peak / weights:.2f}", f"{time.perf_counter() - start:.0f}"


def finding_groups(name):
    import transformers

    if name == "T5-small":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
        example = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.randint(100, (2, 16)))
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        example = torch.randn(1, 3, 224, 224)
    start = time.perf_counter()
    groups = hl.pruning.list_groups(model, example)
    return len(groups), f"{time.perf_counter() - start:.0f}"


def apart(job, *arguments):
    with processes.start() as process:
        return process.submit(job, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--jobs", nargs="+", default=["groups", "resize", "shrink"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    if "groups" in options.jobs:
        rows = ([name, *apart(finding_groups, name)] for name in ("T5-small", "ResNet-50"))
        measure.print_table("Finding groups", ["model", "groups", "seconds"], rows)
    jobs = [job for job in options.jobs if job != "groups"]
    cases = [(j, name, dtype) for j in jobs for name in options.models for dtype in options.dtypes]
    rows = ([*case, *apart(memory_of, *case, options)] for case in cases)
    header = ["job", "model", "dtype", "weights (MB)", "peak / weights", "seconds"]
    measure.print_table("Memory", header, rows)


if __name__ == "__main__":
    main()
