"""Settings, Ragged data and the members' own lives, over ranks."""

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.distributed.test_loss import same_as_alone
from tests.helpers import mlp, mse, regression_batches
from tests.training.test_members import FLAGS, rate

pytestmark = pytest.mark.cpu_only


def make(p):
    return mlp(nn.Dropout(p), nn.BatchNorm1d(4))


def ragged(sizes):
    batches = [regression_batches(1, size)[0] for size in sizes]
    return [*map(hl.Ragged, zip(*batches, strict=True))]


def lives(seeds, has_shared):
    def run(distributed):
        module, select = make(0.0), ["0", "2"]
        target = hl.Target(module, select, distributed=distributed)
        optimizer = {"0.weight": hl.optim.Adam(rate), "*": hl.optim.SGD(rate, 0.9)}
        shared = torch.optim.Adam(module[-1].parameters(), 0.1) if has_shared else None
        sets = hl.stack(map(make, [0.0, 0.2, 0.4]), select)
        trainer, losses = hl.Trainer(target, sets, mse, optimizer, seeds=seeds, shared=shared), []
        with torch.no_grad():
            for i, flags in enumerate(FLAGS):
                losses.append(trainer.step(*ragged([4, 5, 4]), active=flags).nan_to_num(9))
                if i == 2:
                    has_shared or trainer.keep_best(losses[-1])
                    trainer.reset([2], hl.stack([make(0.3)], select))
                if i == 5:
                    trainer.select([2, 0, 1])
                    trainer.load_state_dict(trainer.state_dict())
        alone, adam, _ = trainer.to_torch(2)
        own = alone.state_dict(), adam.state_dict()["state"], trainer.member_steps
        return losses, dict(trainer.sets), has_shared or trainer.best, module.state_dict(), own

    same_as_alone(run)


@pytest.mark.parametrize(("seeds", "has_shared"), [(None, True), ([3, 1, 2], False)])
def test_a_population_does_as_on_one_rank(two, seeds, has_shared):
    two.run(lives, seeds, has_shared)


def differentiated():
    def run(distributed):
        target, lr = (
            hl.Target(make(0.0), distributed=distributed),
            torch.tensor(0.1).requires_grad_(),
        )
        sets, batch = hl.stack(map(make, [0.0, 0.2, 0.4])), ragged([4, 5, 4])
        trainer = hl.Trainer(target, sets, mse, hl.optim.SGD(lr))
        for flags in FLAGS[2:6]:
            trainer.step(*batch, active=flags)
        batch[0][2].requires_grad_()
        if distributed:
            with pytest.raises(ValueError, match="gives Ragged data no gradient"):
                trainer.step(*batch)
        losses = target.loss(trainer.sets, mse, *batch)
        return losses, torch.autograd.grad(losses.sum(), [lr, sets["0.weight"], batch[0][2]])

    same_as_alone(run)


def test_gradients_through_inactive_steps_and_ragged_losses(two):
    two.run(differentiated)


def ragged_extras():
    torch.manual_seed(0)
    target = hl.Target(mlp(), distributed=True)
    sets, batch = hl.stack(mlp() for _ in range(4)), ragged([4, 5, 4, 5])
    with pytest.raises(ValueError, match="ranks cannot gather them"):
        target.loss(sets, lambda model, x, y: (mse(model, x, y), model(x)), *batch)


def test_extra_results_of_unequal_shapes_are_refused(two):
    two.run(ragged_extras)
