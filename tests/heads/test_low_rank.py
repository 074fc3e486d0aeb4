import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hyperloss as hl
from hyperloss._engine.vmap.meter import Meter
from tests.helpers import Lambda, close, mlp, mse, regression_batches


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return GPT2LMHeadModel(config).eval()


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True))


def images():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1, padding_mode="reflect"),
        *(nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 2, dilation=2, bias=False)),
        *(nn.Conv2d(4, 4, 1, groups=2), nn.Flatten(), nn.Linear(4, 2)),
    )


def cross_attention():
    return Lambda(lambda m, x: m.attention(x, -x, x)[0], attention=nn.MultiheadAttention(4, 2))


class Product(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, weight: F.linear(x, weight))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return g @ weight, g.T @ x


def through_functional_call(m, x):
    def total(weights):
        return torch.func.functional_call(m.fc, weights, x).square().sum()

    return torch.func.grad(total)(dict(m.fc.named_parameters()))["weight"]


def using(forward):
    return lambda: Lambda(forward, fc=nn.Linear(3, 2))


# name -> (the module, the shape of its input, whether every weight stays factored)
MODULES = {
    "mlp": (mlp, (5, 3), True),
    "vector": (mlp, (3,), True),
    "images": (images, (3, 2, 6, 6), True),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 2), nn.Conv1d(3, 2, 3, padding="same")),
        (2, 5),
        True,
    ),
    "conv3d": (lambda: nn.Sequential(nn.Conv3d(2, 3, 2)), (1, 2, 3, 3, 3), True),
    "encoder": (encoder, (2, 3, 4), True),
    "gpt2": (gpt2, None, True),
    "cross-attention": (cross_attention, (3, 2, 4), True),
    "transposed": (using(lambda m, x: x @ m.fc.weight.T), (5, 3), True),
    "returned": (using(lambda m, x: m.fc.weight), (3,), False),
    "custom function": (using(lambda m, x: Product.apply(x, m.fc.weight)), (5, 3), False),
    "inner gradient": (using(through_functional_call), (5, 3), False),
}


def run(model, x):
    output = model(x)
    return getattr(output, "logits", output)


def problem(name):
    make, shape, _ = MODULES[name]
    module = make()
    head = hl.heads.LowRank(hl.Target(module), 3, rank=3)
    nn.init.normal_(head.projection.weight, std=0.3)
    return module, head, torch.randint(11, (2, 5)) if shape is None else torch.randn(shape)


@pytest.mark.parametrize("name", MODULES)
def test_against_built_weights(name, target_of):
    module, head, x = problem(name)
    features, found = torch.randn(3, 3, requires_grad=True), []
    built = lambda: {  # noqa: E731
        n: f.base + (f.left @ f.right).view(3, *f.base.shape) if f.rank else f.base.expand(v.shape)
        for n, v in head(features).items()
        for f in [v.factors]
    }
    for target, sets in (target_of(module), head(features)), (hl.Target(module), built()):
        if name == "inner gradient" and getattr(target._planner, "recompute", False):
            pytest.skip("torch allows no recomputation around torch.func.grad")
        outputs = target.map(sets, run, x)
        inputs = [features, *module.parameters()]
        options = {"materialize_grads": True, "create_graph": True}
        first = torch.autograd.grad(outputs.sin().sum(), inputs, **options)
        found.append([outputs, *first, *torch.autograd.grad(first[0].square().sum(), features)])
    close(*found)


@pytest.mark.parametrize("name", MODULES)
def test_explain_says_what_is_built(name):
    module, head, x = problem(name)
    text = hl.Target(module).explain(head(torch.randn(3, 3)), run, x)
    assert ("built:" not in text) == MODULES[name][2]


def test_no_weight_is_built_and_the_base_is_multiplied_once(target_of):
    module = nn.Linear(200, 300).requires_grad_(False)
    target, x, y = target_of(module), torch.randn(2, 200), torch.randn(2, 300)
    sets = hl.heads.LowRank(target, 3, rank=2)(torch.randn(6, 3))
    with Meter():  # This makes the plan. Under a dispatch mode, a call takes the general path.
        target.loss(sets, mse, x, y)
    with Meter() as meter:
        target.loss(sets, mse, x, y).sum().backward()
    assert meter.largest < module.weight.nbytes / 4
    with torch.no_grad():
        whole = hl.Target(module, backend="vmap")
        whole(sets, x)
        with FlopCounterMode(display=False) as counter:
            whole(sets, x)
    assert counter.get_total_flops() < 1.2 * 2 * 2 * module.weight.numel()


def test_the_sets_act_as_tensors():
    _, head, x = problem("mlp")
    features = torch.randn(4, 3, requires_grad=True)
    value = head(features)["0.weight"]
    base, left, right = value.factors[:3]
    dense = base + left @ right
    assert (value.shape, value.dtype, value.requires_grad) == (dense.shape, dense.dtype, True)
    for use in (
        *(lambda t: t[1], lambda t: t[1:3] + 0, lambda t: t[[3, 0]] + 0, lambda t: t[:, 0]),
        *(lambda t: t.mT, lambda t: torch.cat([t, t]), lambda t: t.clone().mean(0)),
        lambda t: Product.apply(x, t[:1].flatten(0, 1)),
        lambda t: Flatten.apply(t),
    ):
        pairs = [
            (r, *torch.autograd.grad(r.sin().sum(), features, retain_graph=True))
            for r in (use(value), use(dense))
        ]
        close(*pairs)
    assert value[1:3].factors.rank == value.detach().factors.rank == 3
    assert (copy.deepcopy(value.detach()).numpy() == dense.detach().numpy()).all()
    with pytest.raises(TypeError, match="cannot change it in place"):
        value.detach().mul_(2)


class Flatten(torch.autograd.Function):
    forward = staticmethod(lambda tensor: tensor.flatten())
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape))
    backward = staticmethod(lambda ctx, g: g.view(ctx.shape))


def test_unrolling_and_transforms():
    module, head, x = problem("mlp")
    target, features, batches = hl.Target(module), torch.randn(2, 3), regression_batches(2)

    def total(features, flat=False):
        sets = target.layout.flatten(head(features)) if flat else head(features)
        return target(
            hl.unroll(target, sets, mse, batches, hl.optim.SGD(0.1), factors=False), x
        ).sum()

    slope = torch.func.grad(total)(features)
    features.requires_grad_()
    close(
        [
            *torch.autograd.grad(total(features), features),
            *torch.autograd.grad(total(features, True), features),
        ],
        [slope] * 2,
    )


def test_inside_torch_compile():
    module, head, x = problem("mlp")
    target, features = hl.Target(module), torch.randn(2, 3, requires_grad=True)

    def total(features):
        return target(head(features.tanh()), x).square().sum()

    compiled = torch.compile(total, backend="aot_eager")
    close(*(torch.autograd.grad(fn(features), features) for fn in (compiled, total)))


@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "select"),
    [
        *((name, None) for name in ("mlp", "images", "conv1d", "conv3d", "encoder", "gpt2")),
        ("encoder", "*.out_proj.*"),
        ("cross-attention", None),
    ],
)
def test_peft_loads_an_adapter_and_agrees(name, select, tmp_path, monkeypatch):
    from peft import PeftModel

    # The fused path of torch's Transformer layers reads the weights, past any adapter.
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    module, _, x = problem(name)
    target = hl.Target(module.eval(), select)
    head = hl.heads.LowRank(target, 3, rank=3)
    nn.init.normal_(head.projection.weight, std=0.3)
    sets = head(torch.randn(3, 3))
    hl.heads.save_adapter(target, sets, tmp_path / "new", 1)
    loaded = PeftModel.from_pretrained(copy.deepcopy(module), tmp_path / "new")
    expected = target.map(sets, run, x)[1]
    assert (expected - run(module, x)).abs().max() > 1e-3
    close(run(loaded, x), expected, rtol=1e-5, atol=1e-5)


def test_sets_that_an_adapter_cannot_hold(tmp_path):
    target, features = hl.Target(mlp()), torch.randn(1, 3)
    sets = hl.heads.LowRank(target, 3)(features)
    sets |= hl.heads.Dense(target, 3, select="2.bias")(features)
    with pytest.raises(ValueError, match=r"'2\.bias' is not a low-rank change"):
        hl.heads.save_adapter(target, sets, tmp_path / "new")
    assert not list(tmp_path.iterdir())
