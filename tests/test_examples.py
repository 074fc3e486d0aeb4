import gzip
import hashlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hyperloss as hl
from benchmarks import jobs, losses, measure, models, scoring, training
from examples import fashion_mnist
from tests.distributed.world import LOOPBACK

ROOT = Path(__file__).parents[1]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
needs_data = pytest.mark.skipif(
    not fashion_mnist.DEBIAN_DIR.is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


@pytest.mark.parametrize(
    ("command", "plot"),
    [
        ("examples/flow_posterior.py", "flow_posterior.png"),
        ("examples/score_masks.py", "score_masks.png"),
        ("examples/maml.py", "maml.png"),
        ("examples/grow_and_freeze.py", "grow_and_freeze.png"),
        ("examples/adapters.py", "adapters.png"),
        (f"{TORCHRUN} examples/distributed.py", "distributed.png"),
        *(
            pytest.param(f"examples/{name}.py", f"{name}.png", marks=needs_data)
            for name in (
                "find_mask",
                "neural_fields",
                "continual",
                "ensemble",
                "population",
                "evolution",
                "clean_labels",
                "staleness",
                "shrink",
                "halve_flops",
            )
        ),
        pytest.param(
            "-m benchmarks.accuracy --workers 1 --tasks 'LeNet-300-100, 99.8%'",
            "accuracy.png",
            marks=needs_data,
        ),
        pytest.param(
            "-m benchmarks.structured --tasks ResNet-8 --shares 0.5",
            "quick/structured.png",
            marks=needs_data,
        ),
    ],
)
def test_quick_run(command, plot, tmp_path, monkeypatch, pytestconfig):
    for name, value in {"OMP_NUM_THREADS": "1", **LOOPBACK}.items():
        monkeypatch.setenv(name, value)
    command += f" --device {pytestconfig.getoption('device') or 'cpu'}"
    arguments = [sys.executable, *shlex.split(command), "--quick", "--output-dir", tmp_path]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    if "adapters" in command and "couldn't connect to" in done.stderr:
        pytest.skip("needs distilgpt2 from the Hugging Face hub")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / plot).stat().st_size > 5000
    if "evolution" in command:  # Outside a terminal, its progress bar counts nothing.
        assert len(re.findall(r": [1-9][\d,]* generations", done.stdout)) == 2


def test_benchmark_contenders_agree():
    workload = losses.Workload(lambda: models.mlp(4, 5, 10), 3, (6, 4))
    first, second = losses.Problem(workload, "cpu"), scoring.Problem(workload, 2, "cpu")
    measure.check_equal({"loop": first.loop, "vmap": first.vmap, "engine": first.engine()}, 1e-9)
    measure.check_equal({"loop": second.loop, **second.vmapped(), "engine": second.engine}, 1e-5)
    trainers = {"loop": second.train_in_loop, "vmap": second.train_in_vmap}
    measure.check_equal(trainers | {"engine": lambda: second.engine(gradients=False)}, 1e-5)
    with pytest.raises(AssertionError, match="b differs from a"):
        measure.check_equal({"a": lambda: [torch.ones(2)], "b": lambda: [torch.zeros(2)]})


def test_the_training_contenders_agree():
    trainers = training.trainers(losses.Workload(lambda: models.mlp(4, 5, 10), 3, (6, 4)), "cpu")
    for _ in range(3):
        measure.check_equal(trainers, 1e-9)
    measure.check_equal(training.anil(lambda: models.mlp(4, 5, 6), 3, (4,), "cpu"), 1e-9)


@pytest.mark.parametrize("name", jobs.JOBS)
def test_every_version_of_a_benchmark_job_agrees(name):
    step = jobs.make(name, "cpu")
    ours = {"hyperloss": lambda: step.hyperloss(hl.Target(step.module))}
    measure.check_equal(step.vmapped() | step.looped() | ours, jobs.TOLERANCES[name])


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
