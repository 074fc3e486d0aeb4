"""A Trainer whose ranks hold different optimiser states, and one that is edited or runs long."""

import pytest
import torch

import hyperloss as hl
from tests.distributed.test_loss import same_as_alone
from tests.helpers import mlp, mse, random_sets, regression_batches
from tests.training.test_uneven import routed, routed_batches, two_heads

pytestmark = pytest.mark.cpu_only


def different_heads(transform, grad):
    def run(distributed):
        module, lr = two_heads(), torch.tensor(0.05, requires_grad=True)
        optimizer = hl.optim.SGD(lr, torch.tensor([0.5, 0.9, 0]), 0.1, dampening=0.3)
        target = hl.Target(module, backend="loop", distributed=distributed)
        arguments = target, random_sets(module), routed
        trainer, total = hl.Trainer(*arguments, optimizer, transform=transform), 0
        for i, batch in enumerate(routed_batches()[1:5]):
            with torch.set_grad_enabled(grad):
                total = total + trainer.step(*batch).sum()
                if i == 0:
                    trainer.select([2, 0, 1])
            if i == 1 and not grad:
                trainer.load_state_dict(trainer.state_dict())
        return total, dict(trainer.sets), torch.autograd.grad(total, lr) if grad else ()

    same_as_alone(run)


@pytest.mark.parametrize(("transform", "grad"), [(None, False), (dict, False), (None, True)])
def test_members_that_use_different_parameters(two, transform, grad):
    two.run(different_heads, transform, grad)


def edited_and_long():
    def run(distributed):
        module, batch = mlp(), regression_batches(1)[0]
        target = hl.Target(module, distributed=distributed)
        trainer = hl.Trainer(target, random_sets(module), mse, hl.optim.SGD(0.1))
        for _ in range(34):
            losses = trainer.step(*batch)
        trainer.sets["0.bias"].data.clamp_(min=0)
        with pytest.raises(RuntimeError, match="keep_graph=True"):
            losses.sum().backward()
        return trainer.step(*batch)

    same_as_alone(run)


def test_writes_reach_the_run_and_a_long_graph_is_dropped(two):
    two.run(edited_and_long)
