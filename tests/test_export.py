from pathlib import Path

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, mlp, random_sets, snapshot

FIXTURE = Path(__file__).with_name("sets-v1.safetensors")


def tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    return module


def pruned():
    return hl.pruning.apply_mask(mlp(), {"0.weight": torch.rand(4, 3) < 0.5})


def wrapped():
    return torch.compile(mlp(), backend="eager")


@pytest.mark.parametrize("make", [mlp, tied, pruned, wrapped])
def test_a_module_gives_the_outputs_of_its_set(make):
    module, x = make(), torch.randn(5, 3)
    target, sets, before = hl.Target(module), random_sets(module), snapshot(module)
    for form, index in (sets, 1), (target.layout.flatten(sets), -2), (sets, torch.tensor(1)):
        twin = hl.to_module(target, form, index)
        close(twin(x), target(sets, x)[1])
        assert type(twin) is nn.Sequential
    nn.init.zeros_(twin[2].bias)
    assert sets["2.bias"].all() and snapshot(module) == before


def test_a_state_dict_has_the_sets_buffers():
    module, x = mlp(nn.BatchNorm1d(4)), torch.randn(5, 3)
    target, sets = hl.Target(module), hl.stack([mlp(nn.BatchNorm1d(4)) for _ in range(2)])
    target(sets, x)
    fresh = mlp(nn.BatchNorm1d(4)).eval()
    fresh.load_state_dict(hl.to_module(target, sets, 1).state_dict())
    module.eval()
    close(fresh(x), target(sets, x)[1])


@pytest.mark.parametrize(
    ("index", "message"), [(None, "say which one"), (3, "only 3 sets"), (0.0, "must be an int")]
)
def test_a_bad_index(index, message):
    module = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        hl.to_module(hl.Target(module), random_sets(module), index)


def test_every_form_comes_back_as_a_dict(tmp_path):
    module, path = mlp(nn.BatchNorm1d(4)), tmp_path / "sets.safetensors"
    target, sets = hl.Target(module), random_sets(module)
    whole, rows = hl.stack([module] * 2), [module.state_dict()] * 2
    for form, expected in (sets, sets), (target.layout.flatten(sets), sets), (rows, whole):
        hl.save_sets(target, form, path)
        close(hl.load_sets(path, target), expected, rtol=0, atol=0)
    module.float()
    assert {v.dtype for v in hl.load_sets(path, target).values()} == {torch.float32, torch.int64}


def test_low_rank_sets_are_stored_as_factors(tmp_path):
    target, path = hl.Target(nn.Linear(200, 300)), tmp_path / "sets.safetensors"
    sets = hl.heads.LowRank(target, 3, rank=2)(torch.randn(4, 3))
    hl.save_sets(target, sets, path)
    loaded, x = hl.load_sets(path, target), torch.randn(200)
    assert path.stat().st_size < target.module.weight.nbytes / 10
    assert "factored: 'weight'" in target.explain(loaded, x)
    close(target(loaded, x), target(sets, x))
    with pytest.raises(ValueError, match="do not multiply"):
        hl.load_sets(path, hl.Target(nn.Linear(200, 301)))


def test_a_file_of_version_1():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), nn.Linear(2, 1))
    sets = hl.load_sets(FIXTURE, hl.Target(module, ["0", "2.bias"]))
    close(sets["0.weight"][0], module[0].weight + torch.tensor([[3.0, 4.0], [6.0, 8.0]]))
    close(sets["0.bias"][0], module[0].bias)
    assert (sets["2.bias"].tolist(), sets["1.num_batches_tracked"].tolist()) == ([[0.5]], [7])


def test_files_that_do_not_fit(tmp_path):
    module, path = mlp(), tmp_path / "file"
    target = hl.Target(module)
    hl.save_sets(target, random_sets(module), path)
    whole = path.read_bytes()
    with pytest.raises(ValueError, match="missing"):
        hl.save_sets(target, {"0.bias": torch.ones(1, 4)}, path)
    assert path.read_bytes() == whole
    with pytest.raises(ValueError, match=r"does not fit.*no parameter"):
        hl.load_sets(path, hl.Target(nn.Linear(3, 4)))
    with pytest.raises(ValueError, match="not a hyperloss mask"):
        hl.pruning.load_mask(path)
    for write, message in [
        (lambda: path.write_bytes(whole[:-9]), "truncated"),
        (lambda: path.write_bytes(whole.replace(b'"version":"3"', b'"version":"9"')), "Upgrade"),
        (lambda: torch.save(random_sets(module), path), "pickles"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            hl.load_sets(path, target)
