import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import hyperloss as hl
from hyperloss.pruning import apply_mask, find_mask, make_permanent, summarize
from tests.helpers import close, mlp, mse, regression_batches, snapshot


def half(module):
    return find_mask(
        module, None, None, 0.5, "random", select=[p for p in module.parameters() if p.ndim > 1]
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p, 0.1),
        lambda p: torch.optim.Muon([w for w in p if w.ndim == 2], 0.1),
    ],
)
def test_pruned_weights_stay_zero_under_an_existing_optimiser(make):
    module = mlp()
    optimizer, mask, names = (
        make(list(module.parameters())),
        half(module),
        list(module.state_dict()),
    )
    for step, batch in enumerate(regression_batches(5)):
        if step == 2:
            start = apply_mask(module, mask)[0].weight.clone()
        optimizer.zero_grad()
        mse(module, *batch).backward()
        optimizer.step()
    expected = module(batch[0])
    assert torch.equal(module[0].weight != 0, mask["0.weight"])
    assert not torch.equal(module[0].weight, start)

    plain = mlp()
    plain.load_state_dict(make_permanent(module).state_dict())
    close(plain(batch[0]), expected)
    assert list(module.state_dict()) == names
    assert not any(layer._forward_pre_hooks for layer in module.modules())


def test_works_with_torch_prune_in_either_order():
    module = mlp()
    mask = half(module)
    earlier = prune.random_unstructured(module[0], "weight", 0.25).weight_mask.clone()
    apply_mask(module, mask)
    assert torch.equal(module[0].weight_mask, earlier * mask["0.weight"])
    prune.l1_unstructured(module[2], "weight", 1)
    assert prune.is_pruned(module)
    prune.remove(module[2], "weight")
    assert module[2].weight.count_nonzero() == mask["2.weight"].sum() - 1
    assert module(torch.ones(3)).shape == (2,)


def test_a_weight_that_its_parent_reads_directly_still_trains():
    module, x = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0), torch.randn(3, 4)
    mask, optimizer = half(module), torch.optim.SGD(module.parameters(), 0.1)
    apply_mask(module, mask)
    for _ in range(2):
        optimizer.zero_grad()
        module(x)[0, 0].backward()
        optimizer.step()
    expected = module(x)
    close(make_permanent(module)(x), expected)
    assert torch.equal(module.self_attn.out_proj.weight != 0, mask["self_attn.out_proj.weight"])


def test_tied_and_recurrent_weights():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.LSTM(3, 2))
    module[1].weight = module[0].weight
    twin, mask, x = copy.deepcopy(module), half(module), torch.randn(4, 3)
    for name, kept in mask.items():
        twin.get_parameter(name).data.mul_(kept)
    close(apply_mask(module, mask)(x), twin(x))
    close(hl.Target(module)(hl.stack([module] * 2), x)[0][1], twin(x)[0])
    close(make_permanent(module)(x), twin(x))
    assert module[1].weight is module[0].weight


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"2.weight": torch.ones(3, 4)}, "another model"),
        ({"2.weight": torch.ones(5, 2, 4)}, "has a K axis"),
        ({"2.weight": torch.full((2, 4), torch.nan)}, "NaN"),
        ({"fc.weight": torch.ones(2, 4)}, "no parameter or buffer"),
    ],
)
def test_a_refused_mask_changes_nothing(bad, message):
    module = mlp()
    before = snapshot(module)
    with pytest.raises(ValueError, match=message):
        apply_mask(module, {"0.weight": torch.zeros(4, 3)} | bad)
    assert snapshot(module) == before


def test_summary():
    summary = summarize({"a": torch.zeros(2, 1000), "b": torch.ones(2000, dtype=torch.bool)})
    assert summary.sparsity == 0.5
    assert str(summary).splitlines()[1].split() == ["a", "0", "2,000", "100.00%", "emptied"]
    assert [bar.get_width() for bar in summary.plot().patches] == [0, 100]
