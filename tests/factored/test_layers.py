"""Factored weights in the engine, against a call of the module for each built weight."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import hyperloss as hl
from tests.factored.forms import FORMS, derivatives
from tests.heads.test_low_rank import gpt2
from tests.helpers import Lambda, close, general_target, make_target


def floats(*shape):
    return lambda: torch.randn(shape)


def attend(m, x):
    return m.a(x, x, x)[0] + m.a(x, -x, x)[0] + m.a(x, *[x.flip(0)] * 2)[0]


# name -> (the module, its input)
LAYERS = {
    "linear": (
        lambda: nn.Sequential(nn.Linear(4, 6), nn.ReLU(True), nn.Linear(6, 2)),
        floats(5, 4),
    ),
    "vector": (lambda: nn.Linear(4, 6, bias=False), floats(4)),
    "products": (
        lambda: Lambda(lambda m, x: (x @ m.a.weight.T).matmul(m.a.weight), a=nn.Linear(4, 6)),
        floats(2, 5, 4),
    ),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1, padding_mode="circular"),
            nn.Conv2d(4, 6, 2, padding="same", dilation=2, groups=2),
            nn.Conv2d(6, 6, 1, groups=6, bias=False),
        ),
        floats(2, 2, 6, 6),
    ),
    "one signal": (lambda: nn.Conv1d(4, 2, 2), floats(4, 5)),
    "transposed": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(2, 4, 3, 2, 1, 1), nn.ConvTranspose2d(4, 4, 2, groups=2, dilation=2)
        ),
        floats(2, 2, 3, 3),
    ),
    "embedding": (
        lambda: nn.Embedding(6, 4, padding_idx=1),
        lambda: torch.arange(12).view(3, 4) % 6,
    ),
    "attention": (lambda: Lambda(attend, a=nn.MultiheadAttention(4, 2)), floats(3, 2, 4)),
    "gpt2": (gpt2, lambda: torch.randint(11, (2, 5))),
}


def run(model, x):
    output = model(x)
    return getattr(output, "logits", output)


@pytest.mark.filterwarnings("ignore:.*belongs to a Conv1D")
@pytest.mark.parametrize(
    ("form", "way"),
    [*((form, "auto") for form in FORMS), ("everything", "loop"), ("everything", "recomputed")],
)
@pytest.mark.parametrize("layer", LAYERS)
def test_against_built_weights(layer, form, way):
    module, x = (make() for make in LAYERS[layer])
    weights = {name: p for name, p in module.named_parameters() if p.ndim > 1}
    made = {name: FORMS[form](weight) for name, weight in weights.items()}
    leaves = [*module.parameters(), *(leaf for *_, leaves in made.values() for leaf in leaves)]
    target, sets = make_target(way, module, list(weights)), {n: m[0] for n, m in made.items()}
    assert "built:" not in target.explain(sets, run, x)

    def one(k):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return run(
                lambda x: functional_call(module, {n: m[1][k] for n, m in made.items()}, x), x
            )

    expected = torch.stack([one(k) for k in range(3)])
    close(
        derivatives(target.map(sets, run, x), leaves),
        derivatives(expected, leaves),
        rtol=1e-6,
        atol=1e-7,
    )
    with torch.no_grad():
        close(target.map(sets, run, x), expected)


def test_gates_on_the_outputs_of_a_shared_input_cost_one_product():
    module, x = nn.Linear(200, 300).requires_grad_(False), torch.randn(8, 200)
    target, sets = (
        general_target(module, "weight"),
        {"weight": hl.scaled(module.weight, torch.rand(6, 3, 1))},
    )
    target(sets, x)
    with FlopCounterMode(display=False) as counter:
        target(sets, x)
    assert counter.get_total_flops() == 2 * 8 * module.weight.numel()


def test_an_input_of_the_wrong_width_is_not_broadcast():
    module = nn.Linear(4, 2)
    sets = {"weight": hl.scaled(module.weight, torch.ones(3, 1, 4))}
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        hl.Target(module, "weight")(sets, torch.ones(5, 1))


@pytest.mark.parametrize("form", FORMS)
def test_autocast_and_compile(form):
    module, x = nn.Linear(4, 6).float(), torch.randn(5, 4).float()
    target, (factored, dense, _) = hl.Target(module, "weight"), FORMS[form](module.weight)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (
            target({"weight": factored}, x),
            F.linear(x, dense[0].float(), module.bias),
        )
    close(found[0], expected, rtol=0.1, atol=0.2)

    def outputs(gates):
        return target({"weight": -hl.scaled(module.weight, gates.tanh())[1:]}, x)

    gates = torch.randn(3, 6, 1).float()
    close(torch.compile(outputs, backend="aot_eager")(gates), outputs(gates))


@pytest.mark.parametrize(
    "use",
    [
        lambda weight, x: F.linear(x, weight.chunk(chunks=2)[1]),
        lambda weight, x: weight.chunk(chunks=2, dim=1)[1] * x[0, 0],
        lambda weight, x: torch.matmul(input=x, other=weight.T),
        lambda weight, x: torch.addmm(input=x[:, :1], mat1=x, mat2=weight.T),
    ],
    ids=["chunk", "chunk of columns", "matmul", "addmm"],
)
def test_arguments_by_keyword(use):
    module, x, gates = nn.Linear(4, 6), torch.randn(5, 4), torch.rand(3, 6, 1)
    target, sets = general_target(module, "weight"), {"weight": hl.scaled(module.weight, gates)}
    found = target.map(sets, lambda model, x: use(model.weight, x), x)
    close(found, torch.stack([use(module.weight * own, x) for own in gates]))
