"""Every tensor that the package makes must follow the module's device, and not torch's default.

Here the module is on the CPU, and the default is the meta device, whose tensors have no values.
"""

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss.pruning._methods import METHODS
from tests.conformance.case import Trial
from tests.devices.cases import batched_cases
from tests.helpers import close, make_target, mlp, mse, regression_batches

pytestmark, slow = pytest.mark.cpu_only, pytest.mark.slow


def check(make, run):
    """`run(*make())` gives the same, whatever the default device is while it runs."""
    found = []
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        made = make()
        with torch.device(default):
            found.append(run(*made))
    close(*found)


def problem():
    return mlp(nn.BatchNorm1d(4), nn.Dropout(0.2)), regression_batches(3)


USE_THE_DEFAULT_DEVICE = r"""
    .*-packed | accumulators | assignment | index_add_ | MultivariateNormal | randn | randint
    | log_prob | sdpa-(causal|grouped|empty-row|learned-bias)
"""
if torch.__version__ < "2.13":  # Its own `jacrev` fails under a default device.
    USE_THE_DEFAULT_DEVICE += "| laplacian"


@pytest.mark.parametrize("case", list(batched_cases(USE_THE_DEFAULT_DEVICE, quick_every=16)))
def test_every_rule(case):
    def run(trial):
        return make_target("tiled", trial.module).map(trial.sets, trial.outputs, *trial.args)

    check(lambda: [Trial(case)], run)


@pytest.mark.parametrize("head", ["Dense", "Chunked", "LowRank"])
def test_heads_and_files(head, tmp_path):
    def run(module, batches):
        target = hl.Target(module)
        sets = getattr(hl.heads, head)(target, 3)(batches[0][0])
        hl.save_sets(target, sets, tmp_path / "sets")
        loaded = hl.load_sets(tmp_path / "sets", target)
        trained = hl.unroll(target, loaded, mse, batches, hl.optim.Adam())
        return hl.to_module(target, trained, 0).state_dict(), hl.heads.output_penalty(sets, loaded)

    check(problem, run)


@pytest.mark.parametrize(
    ("method", "pattern"),
    [
        *(pytest.param(m, "global", marks=[] if m == "gmp" else slow) for m in METHODS),
        ("snip", "units"),
        pytest.param("snip", "1:2", marks=slow),
    ],
)
def test_pruning(method, pattern, tmp_path):
    def run(module, batches):
        options = {"pattern": pattern, "rounds": 4, "trial_steps": 1}
        options |= {"effort": 0.1} if METHODS[method].takes_effort else {}
        options |= {"cycles": 1, "population": 2} if method == "search" else {}
        options["select"] = "4" if pattern == "1:2" else None
        path = tmp_path / str(torch.get_default_device())
        masks = [
            hl.pruning.find_mask(module, mse, batches, 0.5, method, checkpoint_path=path, **options)
            for _ in ("found", "resumed")
        ]
        scores = hl.pruning.score_masks(module, masks, mse, batches, hl.optim.RMSprop())
        return hl.pruning.apply_mask(module, masks[1]).state_dict(), scores.gradients

    check(problem, run)


def test_history_freeze_and_resize():
    def run(module, batches):
        x, history = batches[0][0], hl.History(module, 2)
        history.push()
        history.backward(mse, *batches[0])
        drawn = history.sample(2)
        hl.freeze(module, {"0.weight": [0, 2]})(x)
        hl.resize(hl.unfreeze(module), x, keep={"0": [0, 1, 3]}, keep_inputs=[0, 2])
        hl.resize(module, x[:, :2], grow={"0": 2})
        mask = hl.pruning.find_mask(module, None, None, 0.4, "magnitude", pattern="units")
        hl.resize(module, x[:, :2], mask=mask)
        hl.resize(module, x[:, :2], grow={"0": 40})
        loader = [(x[:, :2], y) for x, y in batches]
        mask = hl.pruning.find_mask(
            module, mse, loader, 0.5, pattern="groups", rounds=3, effort=0.1
        )
        assert len(hl.pruning.list_groups(module, x[:, :2], mask)) == 1
        hl.resize(module, x[:, :2], mask=mask)
        return drawn, module.state_dict()

    check(problem, run)
