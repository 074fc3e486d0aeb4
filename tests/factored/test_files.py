import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import hyperloss as hl
from tests.factored.forms import FORMS
from tests.factored.test_layers import LAYERS, run
from tests.helpers import close, mse


@pytest.mark.parametrize("factor", [1, -2])
@pytest.mark.parametrize("form", FORMS)
def test_sets_come_back_factored(form, factor, tmp_path):
    target, path = hl.Target(nn.Linear(200, 300), "weight"), tmp_path / "sets"
    factored, dense, _ = FORMS[form](target.module.weight)
    hl.save_sets(target, {"weight": factor * factored}, path)
    loaded = hl.load_sets(path, target)["weight"]
    close(loaded.to_dense(), factor * dense)
    assert loaded.factors.parts().keys() == factored.factors.parts().keys()
    assert path.stat().st_size < (0.1 + (factor != 1)) * target.module.weight.nbytes
    close(hl.to_module(target, {"weight": loaded}, 1).weight, factor * dense[1])
    with pytest.raises(ValueError, match=r"do not multiply|but expected"):
        hl.load_sets(path, hl.Target(nn.Linear(7, 7), "weight"))


def test_a_file_of_version_2():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    sets = hl.load_sets(
        Path(__file__).parent / "sets-v2.safetensors", hl.Target(module, "*.weight")
    )
    change = torch.tensor([[3.0, 4.0], [6.0, 8.0]])
    close(sets["0.weight"][0], module[0].weight * torch.tensor([[2.0], [0.0]]) + change)
    assert sets["1.weight"][0].tolist() == [[5.0, 18.0]]


def test_a_file_of_version_3():
    module, path = nn.Linear(2, 2), Path(__file__).parent / "sets-v3.safetensors"
    target = hl.Target(module, "weight")
    with pytest.raises(ValueError, match="a change to other weights"):
        hl.load_sets(path, target)
    module.weight.data = torch.tensor([[0.1, 0.2], [0.3, 0.4]])
    expected = torch.tensor([[0.2, 0.4], [0.9, 1.2]])
    close(hl.load_sets(path, target)["weight"][0], expected, rtol=1e-6, atol=0)


DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize("saved", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 2), (60, 70)], ids=str)
def test_the_base_may_be_converted_but_not_changed(shape, saved, tmp_path):
    module, path = nn.Linear(*shape).requires_grad_(False), tmp_path / "sets"
    target = hl.Target(copy.deepcopy(module).to(saved))
    hl.save_sets(target, hl.heads.LowRank(target, 3, rank=1)(torch.randn(2, 3)), path)
    for dtype in DTYPES:
        other = copy.deepcopy(module).to(dtype)
        assert hl.load_sets(path, hl.Target(other))["weight"].factors.base is other.weight
        for name, parameter in other.named_parameters():
            before = parameter.clone()
            if dtype == saved:  # The least change that there can be in half precision.
                parameter.view(-1)[-1] *= 1.01
            else:
                parameter *= 1.1
            with pytest.raises(ValueError, match=f"'{name}' was saved as a change to other"):
                hl.load_sets(path, hl.Target(other))
            parameter.copy_(before)


@torch.no_grad()
def test_a_trainer_refuses_factors_for_another_base():
    def trainer(module):
        sets = {"weight": hl.scaled(module.weight, torch.rand(2, 2, 1))}
        return hl.Trainer(hl.Target(module, "weight"), sets, mse, hl.optim.SGD(0.1))

    module = nn.Linear(3, 2)
    run, same, other = trainer(module), trainer(copy.deepcopy(module)), trainer(nn.Linear(3, 2))
    same.load_state_dict(run.state_dict())
    close(same.sets["weight"].to_dense(), run.sets["weight"].to_dense())
    with pytest.raises(ValueError, match="a change to other weights"):
        other.load_state_dict(run.state_dict())


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings|tied)")
@pytest.mark.parametrize("layer", ["linear", "gpt2"])
def test_peft_loads_a_mean_of_adapters(layer, tmp_path):
    from peft import PeftModel

    module, x = (make() for make in LAYERS[layer])
    weights = {n: p for n, p in module.eval().named_parameters() if p.ndim > 1}
    target, make = hl.Target(module, list(weights)), FORMS["low rank"]
    sets = {name: 0.3 * make(w)[0] + 0.7 * make(w)[0] for name, w in weights.items()}
    hl.heads.save_adapter(target, sets, tmp_path, 1)
    assert (
        max(
            map(
                torch.numel,
                safetensors.torch.load_file(tmp_path / "adapter_model.safetensors").values(),
            )
        )
        <= 4 * 32
    )
    loaded = PeftModel.from_pretrained(copy.deepcopy(module), tmp_path)
    close(run(loaded, x), target.map(sets, run, x)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "form", "message"),
    [
        ("linear", "rows", "not a low-rank change"),
        ("convolutions", "low rank", "grouped convolution"),
        ("transposed", "low rank", "cannot adapt a ConvTranspose2d"),
    ],
)
def test_what_an_adapter_cannot_hold(layer, form, message, tmp_path):
    module = LAYERS[layer][0]()
    sets = {n: FORMS[form](p)[0] for n, p in module.named_parameters() if p.ndim > 1}
    with pytest.raises(ValueError, match=message):
        hl.heads.save_adapter(hl.Target(module, list(sets)), sets, tmp_path / "new", 0)
    assert not list(tmp_path.iterdir())
