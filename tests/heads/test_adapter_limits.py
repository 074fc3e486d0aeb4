"""An adapter gives the set's outputs under PEFT, or it is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import close


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Spelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.layers = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4)])


class Reads(Parent):
    def forward(self, x):
        return self.decode(self.layer(x))

    def decode(self, h):
        return F.linear(h, self.layer.weight.T)


class Loops(Parent):
    def forward(self, x):
        return sum(x @ layer.weight for layer in self.layers)


def project(layer, x):
    return x @ layer.weight


class Delegates(Parent):
    def forward(self, x):
        return project(self.layer, self.layers[0](x))


class Renames(Parent):
    def forward(self, x):
        layer = self.layer
        return x @ layer.weight


class Casts(Parent):
    def reset_parameters(self):
        nn.init.eye_(self.layer.weight)

    def forward(self, x):
        if isinstance(self.layer.weight, torch.Tensor):
            x = x.to(self.layer.weight.dtype)
        return self.layers[0](self.layer(x))


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda layer, args, output: 2 * output)
    return nn.Sequential(layer)


def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    return module


def export(module, folder):
    target = hl.Target(module)
    head = hl.heads.LowRank(target, 3, rank=2)
    nn.init.normal_(head.projection.weight, std=0.3)
    sets = head(torch.randn(1, 3))
    hl.heads.save_adapter(target, sets, folder)
    return target, sets


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2), "'0' is also '1'"),
        (lambda: nn.Sequential(Squashed(4, 4)), "do more than a plain layer"),
        (hooked, "do more than a plain layer"),
        (Reads, "Reads reads the weight of 'layer'"),
        (Delegates, "Delegates reads the weight of 'layer'"),
        (Renames, "Renames reads the weight of 'layer'"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), "set_fastpath_enabled"),
        (Loops, r"Loops reads the weight of 'layers\.0'"),
    ],
)
def test_refused(make, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        export(make(), tmp_path / "adapter")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "make", [lambda: nn.Sequential(Spelt(4, 4)), Casts, tied, lambda: nn.Sequential(*[Casts()] * 2)]
)
def test_exported(make, tmp_path):
    from peft import PeftModel

    module, x = make(), torch.randn(2, 4)
    target, sets = export(module, tmp_path)
    loaded = PeftModel.from_pretrained(copy.deepcopy(module), tmp_path)
    close(loaded(x), target(sets, x)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("task", ["CausalLM", "SequenceClassification"])
def test_the_auto_classes_of_peft_load_it(task, tmp_path):
    import peft

    from tests.conformance.hugging_face import SIZES, TEXT, hf

    ids, config = torch.tensor([[1, 2, 3]]), hf.LlamaConfig(**TEXT, **SIZES)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")  # It has no classifier.
    module = getattr(hf, f"LlamaFor{task}").from_pretrained(tmp_path / "base")
    target = hl.Target(module, ["*.q_proj.weight", "score" if task != "CausalLM" else "lm_head"])
    sets = {}
    for name, (rows, columns) in target.layout.shapes.items():
        factors = torch.randn(1, rows, 2), torch.randn(1, 2, columns)
        sets[name] = hl.low_rank(module.get_parameter(name), *factors)
    hl.heads.save_adapter(target, sets, tmp_path / "adapter")
    expected = hl.to_module(target, sets)(ids).logits
    assert (expected - module(ids).logits).abs().max() > 1e-4
    for auto in peft.AutoPeftModel, getattr(peft, f"AutoPeftModelFor{task}"):
        loaded = auto.from_pretrained(tmp_path / "adapter")
        close(loaded(ids).logits, expected, rtol=1e-5, atol=1e-5)
