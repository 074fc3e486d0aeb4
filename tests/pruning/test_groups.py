import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import hyperloss as hl
from benchmarks import models
from hyperloss.pruning._groups.gates import Gates
from tests.helpers import Lambda, close, snapshot
from tests.pruning.test_axes import mixtral
from tests.resizing.networks import NETWORKS, by_magnitude, masked_copy, output

pytestmark = pytest.mark.filterwarnings("error:Some masked units stay", "ignore:The mask keeps")
LOSS = hl.supervised(F.mse_loss)


def find(module, loader, sparsity, method="search", loss_fn=LOSS, **options):
    options = {"pattern": "groups", "seed": 0, "progress": False} | options
    return hl.pruning.find_mask(module, loss_fn, loader, sparsity, method, **options)


def flops(module, inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output(module, inputs)
    return counter.get_total_flops()


def parameters(module, inputs=None):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", NETWORKS)
def test_the_groups_and_their_costs(name):
    network = NETWORKS[name]
    module, inputs = network.build(), network.inputs()
    before, groups = snapshot(module), hl.pruning.list_groups(module, inputs)
    assert [(g.size, g.width, g.removable) for g in groups] == network.groups
    assert (groups.flops[1], groups.parameters[1]) == (flops(module, inputs), parameters(module))
    assert snapshot(module) == before


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
@pytest.mark.parametrize("cost", [flops, parameters])
def test_the_budget_is_met(name, cost):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    dense, mask = cost(module, inputs), by_magnitude(module, inputs, 0.4, cost=cost.__name__)
    promised = getattr(hl.pruning.list_groups(module, inputs, mask), cost.__name__)
    hl.resize(module, inputs, mask=mask)
    assert 0.99 * 0.6 * dense <= cost(module, inputs) <= 0.6 * dense
    assert promised == (cost(module, inputs), dense)


def test_widths_are_rounded_and_groups_excluded():
    module, inputs = NETWORKS["resnet"].build(), NETWORKS["resnet"].inputs()
    first, second, *_ = hl.pruning.list_groups(module, inputs)
    dense = flops(module, inputs)
    mask = by_magnitude(module, inputs, 0.5, multiple=4, exclude=[first.name, second.name])
    hl.resize(module, inputs, mask=mask)
    widths = [layer.out_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    assert widths[:3] == [16] * 3 and not any(width % 4 for width in widths)
    assert 0.47 * dense < flops(module, inputs) <= 0.5 * dense


def test_only_the_selected_layers_count():
    module, inputs = NETWORKS["gpt2"].build(), NETWORKS["gpt2"].inputs()
    head = 2 * 20 * module.lm_head.weight.numel()
    blocks = flops(module, inputs) - head
    hl.resize(module, inputs, mask=by_magnitude(module, inputs, 0.3, select="transformer.h"))
    assert 0.99 * 0.7 * blocks <= flops(module, inputs) - head <= 0.7 * blocks


def problem(batches=4):
    """A network that is to keep its own outputs."""
    module = models.mlp(6, 40, 40, 3)
    module = nn.Sequential(*module).eval()
    data = [torch.randn(32, 6) for _ in range(batches)]
    return module, [(x, module(x).detach() + 0.02 * torch.randn(32, 3)) for x in data]


def test_fisher_keeps_the_units_that_separate_gradients_rank_highest():
    module = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 2))
    x, y = torch.randn(16, 3), torch.randn(16, 2)
    scores = torch.zeros(12)
    for one, target in zip(x, y, strict=True):
        gates = torch.ones(12, requires_grad=True)
        F.mse_loss(module[2](module[:2](one) * gates), target).backward()
        scores += gates.grad.square()
    mask = find(module, [(x, y)], 0.5, "fisher", effort=0.02)
    assert mask["0.bias"].equal(scores >= scores.topk(6).values[-1])
    assert mask["0.weight"][:, 0].equal(mask["0.bias"]) and mask["2.weight"][0].equal(
        mask["0.bias"]
    )


def test_the_search_beats_the_scores_that_it_starts_from():
    module, loader = problem(16)
    before, (x, y) = snapshot(module), loader.pop()
    losses = {}
    for method, rounds in ("search", None), ("fisher", 32), ("magnitude", None):
        mask = find(module, loader, 0.7, method, rounds=rounds, cost="parameters")
        hl.resize(small := copy.deepcopy(module), x, mask=mask)
        close(small(x), masked_copy(module, mask)(x))
        losses[method] = F.mse_loss(small(x), y).item()
    assert losses["search"] < 0.85 * min(losses["fisher"], losses["magnitude"])
    assert snapshot(module) == before


@pytest.mark.parametrize("name", ["unet", "encoder", "distilbert", "llama"])
def test_the_search_runs_batched_and_its_gates_are_the_masks(name, monkeypatch):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    calls, losses = [], Gates.losses

    def spy(gates, values, batch):
        calls.append((gates, len(values)))
        return losses(gates, values, batch)

    def loss_fn(model, inputs):
        return output(model, inputs).square().mean()

    monkeypatch.setattr(Gates, "losses", spy)
    options = {"rounds": 2, "effort": 0.05, "population": 3, "backend": "vmap"}
    mask = find(module, [(inputs,)], 0.5, loss_fn=loss_fn, **options)
    assert {count for _, count in calls} >= {3, 4}  # The candidates, and the examples.
    gates = calls[0][0]
    assert parameters(gates._target.module) < parameters(module)
    values = torch.cat(
        [
            m.movedim(s.axis, 0).flatten(1).abs().amax(1)
            for s in gates._slots
            for m in [mask[s.name]]
        ]
    )
    mask = {name: (1 * kept).abs() for name, kept in mask.items()}
    hl.resize(module, inputs, mask=mask)
    close(losses(gates, values[None], (inputs,))[0], loss_fn(module, inputs), rtol=1e-5, atol=0)


def test_a_seed_repeats_a_list_of_masks():
    module, loader = problem()
    state = torch.get_rng_state()
    options = {"rounds": 4, "effort": 0.2, "cost": "parameters"}
    first, second = (find(module, loader, [0.3, 0.6], **options) for _ in range(2))
    close(first, second, rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)
    assert (
        first[0]["0.bias"].sum() + first[0]["2.bias"].sum()
        > first[1]["0.bias"].sum() + first[1]["2.bias"].sum()
    )


def test_a_loss_that_compares_examples_gets_whole_batches():
    def spread(model, x, y):
        return -model(x).sub(model(x).mean(0)).square().mean()

    module, loader = problem(1)
    gates = torch.ones(40, requires_grad=True)
    hook = module[1].register_forward_hook(lambda m, x, h: h * gates)
    spread(module, *loader[0]).backward()
    hook.remove()
    kept = find(module, loader, 0.5, "fisher", spread, effort=0.02, exclude="2")["0.bias"]
    assert gates.grad[kept].abs().min() > gates.grad[~kept].abs().max()


def test_a_summary_prints_and_plots():
    module, inputs = NETWORKS["distilbert"].build(), NETWORKS["distilbert"].inputs()
    layer = "distilbert.transformer.layer.1"
    mask = {f"{layer}.attention.out_lin.weight": torch.tensor([[1, 0, 0, 0]])}
    mask[f"{layer}.ffn.lin2.weight"] = torch.zeros(1, 24)
    groups = hl.pruning.list_groups(module, inputs, mask)
    lines = [line.split() for line in str(groups).splitlines()]
    assert lines[3][:4] == [f"{layer}.attention.q_lin", "heads", "1", "4"]
    assert (lines[4][1:4], lines[4][-1]) == (["units", "0", "24"], "removed")
    assert "layer_norm" in groups.left_out["distilbert.embeddings.word_embeddings"]
    assert [bar.get_width() for bar in groups.plot().patches] == [100, 100, 25, 0, 100]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 0.999}, "at most 99.5%"),
        ({"sparsity": 1}, "share of the cost"),
        ({"sparsity": {"0": 0.5}}, "share of the cost"),
        ({"method": "gmp"}, "one of 'search', 'fisher', 'magnitude'"),
        ({"cost": "time"}, "one of 'flops', 'parameters'"),
        ({"multiple": 0}, "at least 1"),
        ({"population": 10**9}, "population must be at most"),
        ({"effort": 1e9}, "effort must be at most"),
        ({"exclude": ["0", "2"]}, "No selected layer has units"),
        ({"checkpoint_path": "file"}, "takes no 'checkpoint_path'"),
        ({"optimizer": hl.optim.SGD({"*": 0.1})}, "'lr' must be a number"),
        ({"loss_fn": lambda m, x, y: m[0](x).sum()}, "never calls"),
        ({"loss_fn": lambda m, x, y: m(x).sum() * torch.nan}, "not finite"),
        ({"pattern": "layer", "cost": "flops"}, 'for pattern="groups" only'),
        ({"pattern": "layer", "method": "fisher"}, 'is for pattern="groups"'),
    ],
)
def test_bad_input(options, message):
    module, loader = problem(1)
    with pytest.raises(ValueError, match=message):
        find(module, loader, **{"sparsity": 0.5} | options)


def test_a_budget_that_whole_units_cannot_fill_is_warned_of():
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match=r"keeps 50.0% of the flops, where 60.0%"):
        find(module, [(torch.ones(1, 3),)], 0.4, "magnitude", None)


def test_a_layer_that_cannot_follow_is_left_out_with_the_reason():
    layers = {"a": nn.Linear(3, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, 2)}
    module = Lambda(lambda m, x: m.c(m.b(m.a(x).view(-1, 6)).tanh()), **layers)
    groups = hl.pruning.list_groups(module, torch.ones(2, 3))
    assert [group.name for group in groups] == ["b"]
    assert "size written into it" in groups.left_out["a"]


def two_heads():
    def forward(m, x, other=False):
        return (m.second if other else m.first)(m.body(x).relu())

    return Lambda(forward, body=nn.Linear(4, 16), first=nn.Linear(16, 2), second=nn.Linear(16, 2))


def test_a_layer_that_did_not_run_is_named():
    module, x = two_heads(), torch.randn(8, 4)
    assert "did not run" in hl.pruning.list_groups(module, x).left_out["second"]
    with pytest.raises(RuntimeError, match="'second' did not run"):
        find(module, [x], 0.5, loss_fn=lambda m, x: (m(x) * m(x, True)).mean(), effort=0.05)
    with pytest.warns(UserWarning, match="'second' did not run on example_input"):
        hl.resize(module, x, keep={"body": [0, 1]})


def test_an_lstm_has_flops():
    module = Lambda(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(3, 5), head=nn.Linear(5, 2))
    groups = hl.pruning.list_groups(module, torch.randn(7, 2, 3))
    assert groups.flops[1] == 2 * 14 * (4 * 5 * (3 + 5) + 5 * 2)
    assert "LSTM" in groups.left_out["lstm"]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_fused_experts_count_in_the_budget(implementation):
    module, tokens = mixtral(implementation), torch.randint(40, (2, 8))

    def true_flops():
        module.set_experts_implementation("eager")  # torch's counter knows this form.
        found = flops(module, (tokens,))
        module.set_experts_implementation(implementation)
        return found

    dense = true_flops()
    assert hl.pruning.list_groups(module, tokens).flops[1] == dense
    hl.resize(module, tokens, mask=find(module, [tokens], 0.1, "magnitude", None))
    assert true_flops() <= 0.9 * dense


def test_products_that_units_do_not_pass_through_count_too():
    def forward(m, x):
        hidden = m.body(x).relu()
        return m.head(hidden) + m.pair(x, x) + (x @ x[0])[:, None]

    layers = {"body": nn.Linear(4, 16), "head": nn.Linear(16, 2), "pair": nn.Bilinear(4, 4, 2)}
    module, x = Lambda(forward, **layers), torch.randn(8, 4)
    assert hl.pruning.list_groups(module, x).flops[1] == 2 * 8 * (64 + 32 + 32 + 4)
    with pytest.raises(ValueError, match="largest cost that stays is in 'pair'"):
        find(module, [x], 0.8, "magnitude", None)


def test_a_custom_operator_is_counted_by_its_formula_or_refused():
    @torch.library.custom_op("hyperloss_tests::mix", mutates_args=())
    def mix(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    x = torch.randn(8, 4)
    module = Lambda(lambda m, x: m.rest(mix(x, x[:4])), rest=models.mlp(4, 16, 2))
    with pytest.raises(ValueError, match=r"hyperloss_tests\.mix.* cannot be counted"):
        find(module, [x], 0.3, "magnitude", None)
    assert find(module, [x], 0.3, "magnitude", None, cost="parameters")
    register_flop_formula(torch.ops.hyperloss_tests.mix)(
        lambda a, b, out_shape: 2 * a[0] * a[1] * b[1]
    )
    assert hl.pruning.list_groups(module, x).flops[1] == 2 * 8 * (16 + 64 + 32)


@pytest.mark.parametrize("method", ["fisher", "search"])
def test_a_loss_at_its_minimum_ranks_nothing(method):
    module, loader = problem(1)
    with pytest.raises(ValueError, match="Every score of all groups is 0"):
        find(
            module,
            loader,
            0.5,
            method,
            lambda m, x, y: F.mse_loss(z := m(x), z.detach()),
            effort=0.02,
        )


def test_a_group_that_the_loss_does_not_reach_is_not_ranked():
    branches = {"used": models.mlp(4, 16, 2), "unused": models.mlp(4, 16, 2)}
    module, x = Lambda(lambda m, x: (m.used(x), m.unused(x)), **branches), torch.randn(8, 4)
    run = partial(
        find, module, [x], 0.3, "fisher", lambda m, x: m(x)[0].square().mean(), effort=0.02
    )
    with pytest.raises(ValueError, match=r"Every score of 'unused\.0' is 0"):
        run()
    assert all(name.startswith("used") for name in run(exclude="unused"))


def test_weights_that_are_not_finite_are_not_ranked():
    module, loader = problem(1)
    module[0].weight.data[3, 2] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        find(module, loader, 0.5, "magnitude")


def test_a_refusal_names_the_option_behind_it():
    module, inputs = NETWORKS["gpt2"].build(), NETWORKS["gpt2"].inputs()
    with pytest.raises(ValueError, match="Without `uniform=True`"):
        by_magnitude(module, inputs, 0.2, uniform=True, select="*.attn.*")
    with pytest.raises(ValueError, match="smaller `multiple`"):
        by_magnitude(two_heads(), (torch.randn(8, 4),), 0.2, multiple=64)


def test_a_loss_without_a_gradient_is_refused():
    module, x = two_heads(), torch.randn(8, 4)
    with pytest.raises(ValueError, match="no gradient"):
        find(module, [x], 0.5, loss_fn=lambda m, x: m(x).detach().sum())
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference_mode"):
        find(module, [x], 0.5, loss_fn=lambda m, x: m(x).sum())
