import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import hyperloss as hl
from tests.factored.forms import FORMS
from tests.factored.test_layers import LAYERS, run
from tests.helpers import close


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
