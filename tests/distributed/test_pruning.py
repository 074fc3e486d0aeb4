"""Scoring and finding masks over several ranks. Functions without `test_` run on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyperloss as hl
from tests.distributed.test_loss import same_as_alone
from tests.distributed.world import slow
from tests.helpers import mlp, mse, regression_batches
from tests.pruning.architectures import small_gpt
from tests.pruning.test_example_scores import Job
from tests.pruning.test_resuming import SEARCH, Interrupted, problem, stopping

pytestmark = pytest.mark.cpu_only


def scoring(count, options):
    def run(distributed):
        module = mlp(nn.BatchNorm1d(4), nn.Dropout(0.3))
        masks = {"0.weight": torch.rand(count, 4, 3) < 0.6, "4.weight": torch.rand(count, 2, 1)}
        rates = torch.linspace(0.01, 0.1, count)
        optimizer = hl.optim.SGD(lambda step: rates / (1 + step), momentum=9 * rates)
        scores = hl.pruning.score_masks(
            module, masks, mse, regression_batches(4), optimizer, distributed=distributed, **options
        )
        return scores.losses, scores.gradients, scores.best

    same_as_alone(run)


@pytest.mark.parametrize(
    ("count", "options"),
    [(7, {}), slow(1, {}), slow(2, {"first_order": True}), (5, {"gradients": False})],
)
def test_scores_are_those_of_one_process(world, count, options):
    world.run(scoring, count, options)


def scoring_examples(masks, queries):
    def run(distributed):
        job = Job(mlp(nn.BatchNorm1d(4), nn.Dropout(0.3)), queries=queries)
        scores, check = job.scores(masks=masks, check=4, snapshots=4, distributed=distributed)
        return scores, check.measured, check.smoothness

    same_as_alone(run)


@pytest.mark.parametrize(("masks", "queries"), [(5, 2), slow(1, 4), slow(1, 1)])
def test_scores_of_examples_are_those_of_one_process(world, masks, queries):
    world.run(scoring_examples, masks, queries)


def finding(sparsity, options):
    def run(distributed):
        module, loader = problem()
        return hl.pruning.find_mask(
            module, mse, loader, sparsity, distributed=distributed, **(SEARCH | options)
        )

    same_as_alone(run)


@pytest.mark.parametrize(
    ("sparsity", "options"),
    [
        slow([0.5, 0.8], {}),
        (0.7, {"population": 3, "seed": 3}),
        slow([0.3, 0.5, 0.8], {"method": "prospr", "effort": 1, "cycles": None}),
        (0.5, {"method": "random", "effort": 1, "cycles": None}),
        ([0.3, 0.5, 0.8], {"method": "gmp", "effort": 0.1, "cycles": None}),
    ],
)
def test_masks_are_those_of_one_process(world, sparsity, options):
    world.run(finding, sparsity, options)


def bytes_sent():
    module, sizes = nn.Linear(300, 300), []
    masks, batches = (
        {"weight": torch.rand(6, 300, 300) < 0.5},
        [torch.randn(2, 4, 300).unbind()] * 2,
    )
    for gradients in (False, True):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as sent:
            hl.pruning.score_masks(
                module,
                masks,
                mse,
                batches,
                hl.optim.SGD(0.1),
                gradients=gradients,
                distributed=True,
            )
        sizes.append(sum(call.args[1].nbytes for call in sent.call_args_list))
    return sizes


def test_gradients_travel_only_when_asked_for(two):
    for without, with_them in two.run(bytes_sent):
        assert without < 10_000 and with_them - without > 3 * 300 * 300 * 8


def exchanges(effort):
    module, loader = problem()
    options = SEARCH | {"effort": effort}
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as sent:
        hl.pruning.find_mask(module, mse, loader, 0.5, distributed=True, **options)
    return sent.call_count


@pytest.mark.slow
def test_the_ranks_of_a_search_do_not_meet_at_every_step(two):
    assert two.run(exchanges, 0.3) == two.run(exchanges, 0.6)


def go_wrong(fault):
    odd = fault if dist.get_rank() == 1 else None
    module, loader = problem()
    if fault == "masks":
        masks = {"0.weight": torch.ones(3 + bool(odd), 8, 3)}
        hl.pruning.score_masks(module, masks, mse, loader, hl.optim.SGD(0.1), distributed=True)
    if odd == "loader":
        loader = regression_batches(5, 8)
    if odd == "midway":
        loader = stopping(loader, 30)
    sparsity = 0.6 if odd == "sparsity" else 0.5
    hl.pruning.find_mask(module, mse, loader, sparsity, distributed=True, **SEARCH)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("masks", "the mask for '0.weight' is [3, 8, 3]"),
        ("loader", "disagree in the loader"),
        ("sparsity", "sparsity is [0.5] on rank 0, but [0.6] on rank 1"),
        ("midway", "stopped on purpose"),
    ],
)
def test_a_fault_on_one_rank_is_an_error_on_all(three, fault, message):
    assert all(message in str(error) for error in three.errors(go_wrong, fault))


def search(path, stop=None, distributed=True):
    module, loader = problem()
    loader = stopping(loader, stop) if stop else loader
    options = SEARCH | {"checkpoint_path": path, "distributed": distributed}
    mask = hl.pruning.find_mask(module, mse, loader, 0.7, **options)
    return {name: kept.tolist() for name, kept in mask.items()}


@pytest.mark.slow
def test_a_search_resumes_on_another_number_of_ranks(two, three, tmp_path):
    path = tmp_path / "search.safetensors"
    assert all(isinstance(error, Interrupted) for error in two.errors(search, path, 230))
    assert three.run(search, path) == [two.run(search, None, None, False)[0]] * 3


def fine_tuning_without_a_branch():
    torch.manual_seed(0)
    module, tokens = small_gpt(), torch.randint(40, (2, 2, 8))[dist.get_rank()]
    hl.resize(module, tokens, mask={"2.branch.2.weight": torch.zeros(1, 16)})
    assert not any(module[2].branch.parameters())
    ddp = nn.parallel.DistributedDataParallel(module)
    for _ in range(2):  # The second pass raises if a parameter had no gradient in the first.
        ddp(tokens).square().mean().backward()
    assert not module[2].norm.weight.grad.any() and module[1].norm.weight.grad.any()


def test_a_model_that_has_lost_a_branch_trains_under_ddp(two):
    two.run(fine_tuning_without_a_branch)
