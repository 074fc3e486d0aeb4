"""The examples reach the results that they are there to show, mostly in their `--quick` runs."""

import gzip
import hashlib
import re
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from examples import fashion_mnist
from tests.distributed.world import LOOPBACK
from tests.helpers import needs_compiler

ROOT = Path(__file__).parents[1]
slow = pytest.mark.slow
needs_data = pytest.mark.skipif(
    not fashion_mnist.DEBIAN_DIR.is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
quick_and_whole = pytest.mark.parametrize("quick", [True, pytest.param(False, marks=slow)])


class Run:
    """What a script has printed, and its global variables."""

    def __init__(self, text, variables=None):
        self.text, self.variables = text, variables

    def figures(self, start):
        """The numbers after `start`, in the one line that begins with it."""
        (line,) = re.findall(rf"^{re.escape(start)}(.*)", self.text, re.MULTILINE)
        return [float(n.replace(",", "")) for n in re.findall(r"-?\d[\d,]*(?:\.\d+)?", line)]


@pytest.fixture
def options(tmp_path, request):
    cpu_only = request.node.get_closest_marker("cpu_only")
    device = None if cpu_only else request.config.getoption("device")
    return ["--device", device or "cpu", "--output-dir", str(tmp_path)]


@pytest.fixture
def example(options, tmp_path, monkeypatch, capsys):
    """Runs a script in this process, which saves importing torch again."""
    import matplotlib.pyplot as plt

    def run(name, quick=True):
        monkeypatch.setattr(sys, "argv", [name, *options, *["--quick"] * quick])
        variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 5000
        print(text := capsys.readouterr().out)  # For the report of a failure.
        return Run(text, variables)

    torch.set_default_dtype(torch.float32)
    monkeypatch.syspath_prepend(ROOT / "examples")
    # A script takes its device as an option, and expects torch's default to be the CPU.
    with nullcontext() if "cpu" in options else torch.device("cpu"):
        yield run
    plt.close("all")


@pytest.fixture
def command(options, tmp_path, monkeypatch):
    def run(*arguments, plot=None):
        arguments = [sys.executable, *arguments, *options, "--quick"]
        done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert plot is None or (tmp_path / plot).stat().st_size > 5000
        print(done.stdout)
        return Run(done.stdout)

    for name, value in {"OMP_NUM_THREADS": "1", **LOOPBACK}.items():
        monkeypatch.setenv(name, value)
    return run


def products_in_torch(function):
    """How many matrix products torch runs in a warm call. The native executor leaves it none."""
    function()  # The first call of a kind is recorded, in torch.
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name in ("aten::mm", "aten::bmm", "aten::addmm") for event in profile.events())


def test_make_demo_runs_the_two_scripts_that_are_tested_here():
    scripts = re.findall(r"examples/(\w+)\.py", (ROOT / "Makefile").read_text())
    assert scripts == ["flow_posterior", "score_masks"]


@pytest.mark.cpu_only
@needs_compiler
@quick_and_whole
def test_the_demo_trains_a_hypernetwork_natively(example, quick):
    run = example("flow_posterior", quick)
    accuracy, log_likelihood = run.figures("flow")
    assert accuracy > 95 and log_likelihood > -0.12  # The larger class is 65% of the data.
    if not quick:
        assert log_likelihood > run.figures("point estimate")[1]
    assert re.search(r"runs: +native", run.text)
    found = run.variables
    assert products_in_torch(lambda: found["energy"](found["sets"]).sum().backward()) == 0
    assert products_in_torch(lambda: found["plain_loss"](found["sets"][0])) > 0


@pytest.mark.cpu_only
@needs_compiler
@quick_and_whole
def test_the_demo_scores_masks_natively(example, quick):
    run = example("score_masks", quick)
    _, best_loss, best_accuracy = run.figures("best")
    _, worst_loss, worst_accuracy = run.figures("worst")
    assert best_loss < worst_loss
    assert best_accuracy > max(75, worst_accuracy + 2)
    assert re.search(r"runs: +native", run.text)
    assert products_in_torch(run.variables["our_scores"]) == 0


@slow
def test_maml(example):
    run = example("maml")
    assert run.figures("MAML:")[0] < 0.6 * run.figures("pretrained:")[0]


@slow
def test_sweep(example):
    run = example("sweep")
    for method in ("hyperloss:", "a loop:", "TabM:", "gradient boosting:"):
        loss, accuracy, _ = run.figures(method)
        assert loss < 0.25 and accuracy > 94


@slow
def test_federated(example):
    run = example("federated")
    assert run.figures("hyperloss:")[0] == pytest.approx(run.figures("a loop:")[0], abs=0.5)
    assert run.figures("hyperloss:")[0] > 88


@slow
def test_grow_and_freeze(example):
    run = example("grow_and_freeze")
    (before,) = run.figures("before:")
    old, new = run.figures("grown and frozen:")
    assert old == before > 95 and new > 93
    assert run.figures("grown:")[0] < before - 5


@slow
def test_adapters(example, tmp_path):
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except errors.LocalEntryNotFoundError:
        pytest.skip("needs a connection to the Hugging Face hub, for distilgpt2")
    run = example("adapters")
    assert run.figures("with adapters:")[0] < run.figures("frozen model:")[0] - 0.1
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()


@slow
def test_distributed(command):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    run = command(*torchrun.split(), "examples/distributed.py", plot="distributed.png")
    assert run.figures("posterior:")[0] > 90
    assert run.figures("95% sparse:")[0] > 85


@slow
@needs_data
class TestOnFashionMnist:
    """It has ten classes, so chance is 10%."""

    def test_find_mask(self, example, tmp_path):
        run = example("find_mask")
        assert run.figures("search:")[0] > max(70, run.figures("snip:")[0])
        assert (tmp_path / "mask.safetensors").is_file()

    def test_neural_fields(self, example):
        run = example("neural_fields")
        errors = (run.variables["test"] - run.variables["mean"]).square().mean(1)
        mean_image = -10 * errors.log10().mean()
        assert run.figures("SIRENs from 32 numbers:")[0] > mean_image + 3

    def test_continual(self, example):
        run = example("continual")
        accuracy, forgotten = run.figures("hypernetwork:")
        assert accuracy > 95 and forgotten < 1
        assert run.figures("fine-tuning:")[1] > 10

    def test_evolution(self, example):
        run = example("evolution")
        for noise in ("rank-1 noise:", "full noise:"):
            generations, accuracy = run.figures(noise)
            assert generations == 50 and accuracy > 25

    def test_score_examples(self, example):
        run = example("score_examples")
        _, correlation, _ = run.figures("Rank correlation with retraining on")
        assert correlation > 0.8
        for way in ("nothing:", "at random:", "by loss:", "by score:"):
            assert run.figures(f"dropping {way}")[0] > 75

    def test_shrink(self, example):
        run = example("shrink")
        (dense,), (shrunk,) = map(run.figures, ("dense:", "half the FLOPs, by shrink:"))
        assert dense > 80 and shrunk > 70

    def test_the_benchmark_of_accuracy_runs_through_to_its_chart(self, command):
        task = "--tasks", "LeNet-300-100, 99.8%"
        command("-m", "benchmarks.accuracy", "--workers", "1", *task, plot="accuracy.png")

    def test_the_benchmark_of_structured_pruning_runs_through(self, command):
        methods = "--methods", "shrink", "shrink, no refit", "shrink, one candidate", "search"
        run = command("-m", "benchmarks.structured", "--tasks", "ResNet-8", *methods)
        assert all(run.figures(f"| {method} |") for method in methods[1:])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Two made-up images, served from a folder in place of the real download."""
    folder, sums = tmp_path / "mirror", {}
    folder.mkdir()
    for name in fashion_mnist.SHA256:
        data = bytes(16) + bytes(range(196)) * 8 if "images" in name else bytes(8) + b"\3\7"
        (folder / f"{name}.gz").write_bytes(gzip.compress(data))
        sums[name] = hashlib.sha256(data).hexdigest()
    monkeypatch.setattr(fashion_mnist, "SHA256", sums)
    monkeypatch.setattr(fashion_mnist, "URL", folder.as_uri() + "/")
    monkeypatch.setattr(fashion_mnist, "DEBIAN_DIR", tmp_path / "absent")
    monkeypatch.setattr(fashion_mnist, "CACHE_DIR", tmp_path / "cache")
    return folder


def test_download_and_data_dir(mirror):
    for (images, labels), _ in (fashion_mnist.load(), fashion_mnist.load(mirror)):
        assert images.shape == (2, 1, 28, 28)
        assert labels.tolist() == [3, 7]


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"something else"))
    with pytest.raises(SystemExit, match="wrong checksum"):
        fashion_mnist.load()
    assert not list(fashion_mnist.CACHE_DIR.iterdir())
