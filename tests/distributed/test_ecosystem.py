"""Under DDP, Lightning and Accelerate. Functions without `test_` run on every rank."""

import copy
import os
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.engine.test_as_a_module import HEADS, Hypernetwork, tasks, train
from tests.helpers import close

pytestmark = pytest.mark.cpu_only


def own_part(batches):
    return [[part.chunk(dist.get_world_size())[dist.get_rank()] for part in b] for b in batches]


def data_parallel(head, options):
    batches = [tasks() for _ in range(3)]
    torch.manual_seed(0)
    alone = train(Hypernetwork(head, nn.LayerNorm(4)), batches)
    torch.manual_seed(dist.get_rank())  # DDP has to copy all that matters from rank 0.
    model = DistributedDataParallel(Hypernetwork(head, nn.LayerNorm(4)), **options)
    batch = batches[0]
    close(train(model, own_part(batches)).module(*batch), alone(*batch))


@pytest.mark.parametrize("head", HEADS)
def test_ddp_matches_one_process(world, head):
    world.run(data_parallel, head, {})


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_options(two, option):
    two.run(data_parallel, "Dense", {option: True})


def both_ways():
    batches, models = [tasks() for _ in range(2)], []
    for distributed in (True, False):
        torch.manual_seed(1)
        model = Hypernetwork(distributed=distributed)
        train(DistributedDataParallel(model) if distributed else model, batches)
        models.append(model.state_dict())
    close(*models)


def test_a_distributed_target_under_ddp(two):
    two.run(both_ways)


def as_if_launched(fn):
    """With the variables that torchrun sets. The group is already there, so none is dialled."""

    @wraps(fn)
    def launched(*args):
        names = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 2}
        names |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
        with mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()}):
            fn(*args)

    return launched


@as_if_launched
def with_accelerate(folder, precision):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    torch.set_default_dtype(torch.float32 if precision == "bf16" else torch.float64)
    batches, model = [tasks() for _ in range(4)], Hypernetwork()
    alone = copy.deepcopy(model)
    train(alone, batches, torch.optim.SGD(alone.parameters(), 0.01, 0.9))
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01, 0.9))
    assert isinstance(model, DistributedDataParallel)

    def fit(batches):
        for batch in own_part(batches):
            optimizer.zero_grad()
            accelerator.backward(model(*batch))
            optimizer.step()
        return copy.deepcopy(accelerator.unwrap_model(model).state_dict())

    fit(batches[:2])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    found = fit(batches[2:])
    accelerator.load_state(folder)
    close(fit(batches[2:]), found, rtol=0, atol=0)
    close(found, alone.state_dict(), **({"rtol": 0, "atol": 2e-3} if precision == "bf16" else {}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(two, precision, tmp_path):
    two.run(with_accelerate, tmp_path, precision)


@as_if_launched
def with_lightning(folder, precision):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Hypernetwork()

        def training_step(self, batch):
            return self.model(*batch)

        def validation_step(self, batch):  # Under inference mode.
            assert not self.model.target.module.training
            self.log("loss", self.model(*batch), sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

    def fit(module, epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            plugins=[TorchElasticEnvironment()],
            precision=precision,
            max_epochs=epochs,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        loader = torch.utils.data.DataLoader(own_part(batches), batch_size=None)
        trainer.fit(module, loader, loader, **options)
        assert all(layer.training for layer in module.model.target.module.modules())
        return trainer

    mixed = precision == "bf16-mixed"
    torch.set_default_dtype(torch.float32 if mixed else torch.float64)
    batches, whole = [tasks() for _ in range(2)], Module()
    half, resumed, alone = copy.deepcopy(whole), Module(), copy.deepcopy(whole.model)
    train(alone, batches * 2, torch.optim.SGD(alone.parameters(), 0.01, 0.9))
    fit(whole, 2)
    fit(half, 1).save_checkpoint(folder / "half.ckpt")
    fit(resumed, 2, ckpt_path=folder / "half.ckpt", weights_only=True)
    close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    close(
        whole.model.state_dict(), alone.state_dict(), **({"rtol": 0, "atol": 2e-3} if mixed else {})
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_lightning(two, precision, tmp_path):
    two.run(with_lightning, tmp_path, precision)
