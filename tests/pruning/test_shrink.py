import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models
from hyperloss.pruning._groups import candidates, probing, surgeon
from tests.helpers import Lambda, close, snapshot
from tests.pruning import architectures
from tests.pruning.architectures import IN_THIS_PROCESS, VISION, built, output
from tests.pruning.test_groups import flops, parameters
from tests.resizing.networks import NETWORKS

pytestmark = pytest.mark.filterwarnings("ignore:The mask keeps")


@pytest.fixture
def float32():
    """torch's grouped product, which experts use, has no float64."""
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(torch.float64)


def problem(*widths):
    module = nn.Sequential(*models.mlp(6, *widths or (40, 40), 3)).eval()
    return module, [*torch.randn(17, 64, 6)]


def shrunk(module, loader, sparsity=0.5, **options):
    small = copy.deepcopy(module)
    return small, hl.pruning.shrink(small, loader, sparsity, **{"seed": 0} | options)


def test_units_that_others_repeat_go_at_no_cost():
    module = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
    with torch.no_grad():
        for parameter in module[0].parameters():
            parameter[6:] = -parameter[:6]
    x, *loader = torch.randn(17, 64, 6)
    small, groups = shrunk(module, loader)
    assert small[0].out_features == 6 and groups.divergence < 1e-6
    close(small(x), module(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("width", [1, 3])
def test_the_scores_add_up_to_the_error_of_least_squares(width):
    x, weight = torch.randn(500, 12).cumsum(1), torch.randn(4, 12)
    x, members = F.pad(x, (0, 1), value=1), torch.arange(12) // width
    gram = x.T @ x
    costs = surgeon.costs_of(weight, gram, members, 12 // width, True, 0.01)[:-1]
    gram += torch.diag(0.01 * surgeon.penalties(gram))

    def lost(gone):
        stays, whole = F.pad(~torch.isin(members, gone), (0, 1), value=True), F.pad(weight, (0, 1))
        residual = gram - gram[:, stays] @ torch.linalg.solve(gram[stays][:, stays], gram[stays])
        return (whole @ residual * whole).sum()

    gone = torch.zeros(0, dtype=torch.long)
    for _ in range(3):  # The best member to drop next, by trying each.
        options = [torch.cat([gone, m[None]]) for m in members.unique() if m not in gone]
        gone = min(options, key=lost)
        close(costs[gone].sum(), lost(gone))


def test_it_beats_the_search_and_reports_what_it_did():
    module, (x, *loader) = problem()
    small, groups = shrunk(module, loader, 0.7)
    pairs = [(each, module(each).detach() + 0.01 * torch.randn(64, 3)) for each in loader]
    options = {"pattern": "groups", "seed": 0}
    mask = hl.pruning.find_mask(module, hl.supervised(F.mse_loss), pairs, 0.7, **options)
    hl.resize(searched := copy.deepcopy(module), x, mask=mask)
    errors = [F.mse_loss(each(x), module(x)) / module(x).var() for each in (small, searched)]
    assert errors[0] < 0.7 * errors[1]
    assert 0.5 < groups.divergence / errors[0] < 2
    assert groups.flops == (flops(small, (x,)), flops(module, (x,)))
    assert 0.29 < groups.flops[0] / groups.flops[1] <= 0.3
    assert [group.kept for group in groups] == [small[0].out_features, small[2].out_features]
    assert "relative squared error" in str(groups) and min(groups.seconds) > 0


def test_the_candidate_that_is_nearest_on_held_out_data_wins(monkeypatch):
    module, loader = problem()

    def keeping(first, second):
        return torch.cat([torch.arange(40) < first, torch.arange(40) < second])

    for order in (1, -1):
        choices = [keeping(1, 30), keeping(20, 20), keeping(30, 1)][::order]
        monkeypatch.setattr(candidates, "_choices", lambda *_, choices=choices: choices)
        assert [group.kept for group in shrunk(module, loader)[1]] == [20, 20]


def test_probes_run_together_and_measure_what_separate_copies_lose(monkeypatch):
    (module, loader), added, counts = problem(20, 20, 20), {}, []
    add, loss = probing.Probes.add, hl.Target.loss

    def spy(probes, name, tensors):
        added[name] = probes, tensors
        add(probes, name, tensors)

    def count(target, sets, *arguments):
        counts.append(len(next(iter(sets.values()))))
        return loss(target, sets, *arguments)

    monkeypatch.setattr(probing.Probes, "add", spy)
    monkeypatch.setattr(hl.Target, "loss", count)
    shrunk(module, loader)
    assert len(added) == 3 and set(counts) == {3}
    for name, (probes, tensors) in added.items():
        (cut := copy.deepcopy(module)).load_state_dict(tensors, strict=False)
        inputs = [piece.leaves[0] for piece in probes._pieces]
        errors = [F.mse_loss(cut(x), module(x)) / module(x).var(correction=0) for x in inputs]
        close(torch.tensor(probes.divergences[name]), torch.stack(errors).mean())


def test_gates_are_trained_on_a_loss():
    module, (x, *inputs) = problem()
    loader = [(each, 1.5 * module(each).detach() + 0.1) for each in inputs]
    plain, trained = (
        shrunk(module, loader, loss_fn=f)[0] for f in (None, hl.supervised(F.mse_loss))
    )
    errors = [F.mse_loss(each(x), 1.5 * module(x) + 0.1) for each in (trained, plain)]
    assert errors[0] < 0.3 * errors[1]


def test_the_gates_of_a_conv1d_are_on_its_channels_and_not_on_its_kernel():
    module = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 3, 3, bias=False))
    (x, *inputs), gains = torch.randn(9, 8, 2, 16), torch.tensor([[0.8], [1.0], [1.2]])
    loader = [(each, gains * module(each).detach()) for each in inputs]
    small = shrunk(module, loader, 0, loss_fn=hl.supervised(F.mse_loss))[0]
    gates = small[2].weight / module[2].weight
    close(gates, gates[..., :1].expand_as(gates))
    errors = [F.mse_loss(each(x), gains * module(x)) for each in (small, module)]
    assert errors[0] < 0.05 * errors[1]


def test_the_module_keeps_its_mode_flags_and_parameters_and_a_seed_repeats():
    module, loader = NETWORKS["resnet"].build().train(), [*torch.randn(4, 4, 3, 8, 8)]
    first = next(module.parameters()).requires_grad_(False)
    other, state = copy.deepcopy(module), torch.get_rng_state()
    hl.pruning.shrink(module, loader, 0.3, seed=1)
    with torch.inference_mode():
        hl.pruning.shrink(other, iter(loader), 0.3, seed=1)
    close(module.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert torch.get_rng_state().equal(state) and all(each.training for each in module.modules())
    assert next(module.parameters()) is first and not first.requires_grad
    assert not any(parameter.is_inference() for parameter in other.parameters())


@pytest.mark.parametrize("rows", [8, 16, 32])
def test_one_small_batch_is_refitted_too(rows):
    module, (x, few, *_) = problem()
    mask = hl.pruning.find_mask(module, None, [x], 0.7, "magnitude", pattern="groups")
    hl.resize(by_magnitude := copy.deepcopy(module), x, mask=mask)
    errors = [
        F.mse_loss(m(x), module(x)) for m in (shrunk(module, [few[:rows]], 0.7)[0], by_magnitude)
    ]
    assert errors[0] < 0.6 * errors[1]


def test_the_reported_divergence_is_not_flattered():
    module, (x, *loader) = problem()
    expected, buffer = shrunk(module, loader)[1].divergence, torch.empty_like(x)
    assert shrunk(module, (buffer.copy_(each) for each in loader))[1].divergence == expected
    masked = Lambda(lambda m, x: F.pad(m.net(x), (0, 1), value=-1e9), net=module)
    assert 0.3 < shrunk(masked, loader)[1].divergence / expected < 3
    groups = shrunk(module, [x[:1]])[1]
    assert groups.divergence is None and "too little data" in str(groups)


def test_a_module_that_was_made_in_inference_mode():
    with torch.inference_mode():
        module, loader = problem()
        expected = module(loader[0])
        assert hl.pruning.find_mask(module, None, loader, 0.5, "reconstruction", pattern="groups")
        hl.pruning.shrink(module, loader, 0.3)
        assert F.mse_loss(module(loader[0]), expected) < 0.1 * expected.var()


@pytest.mark.parametrize(("width", "measure"), [(20, "KL"), (24, "relative")])
def test_logits_are_told_from_hidden_states(width, measure):
    layers = {"tokens": nn.Embedding(20, 24), "places": nn.Embedding(24, 24)}
    layers["net"] = models.mlp(24, 16, width)
    module = Lambda(lambda m, x: m.net(m.tokens(x) + m.places.weight[:5]), **layers)
    assert shrunk(module, [*torch.randint(20, (8, 4, 5))], 0.3)[1].measure.startswith(measure)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("uniform", [False, True])
def test_a_model_with_adapters_keeps_their_rank_and_loads_once_merged(uniform, tmp_path):
    import peft

    base, loader = built(IN_THIS_PROCESS["llama"]), [architectures.text() for _ in range(8)]
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    module = peft.get_peft_model(base, config).eval()
    hl.pruning.shrink(module, loader, 0.4, select="*.layers.*", uniform=uniform)
    assert {len(p) for name, p in module.named_parameters() if "lora_A" in name} == {4}
    expected = output(module, loader[0])
    module.merge_and_unload().save_pretrained(tmp_path)
    load = type(base).from_pretrained if uniform else partial(hl.load_pretrained, type(base))
    close(output(load(tmp_path), loader[0]), expected, rtol=1e-3, atol=1e-3)


def test_computed_weights_are_left_out_with_the_reason():
    module, loader = problem()
    nn.utils.parametrizations.weight_norm(module[0])
    assert "weights are computed" in shrunk(module, loader)[1].left_out["0"]


def test_a_forward_that_draws_has_the_same_draws_in_both_modules():
    def forward(m, x):
        return m.decoder((mean := m.encoder(x)) + torch.randn_like(mean))

    module = Lambda(forward, encoder=models.mlp(6, 40, 4), decoder=models.mlp(4, 40, 3))
    small, groups = shrunk(module, problem()[1], 0.3)
    noise = torch.randn(256, 4)
    assert groups.divergence < 0.05
    assert (
        F.mse_loss(small.decoder(noise), module.decoder(noise)) < 0.1 * module.decoder(noise).var()
    )


def test_a_forward_with_two_arguments_gets_both():
    class Pair(nn.Sequential):
        def forward(self, a, b, scale=1):
            return super().forward(a - b) * scale

    module, loader = problem()
    batches = [(x, x.flip(0), "a label") for x in loader]
    assert shrunk(Pair(*module), batches)[1].divergence < 0.1


def test_a_forward_that_writes_to_its_weights_writes_only_to_copies():
    def forward(m, x):
        m.net[0].weight.data.clamp_(-0.2, 0.2)
        return m.net(x)

    net, loader = problem()
    before = snapshot(module := Lambda(forward, net=net))
    hl.pruning.list_groups(module, loader[0])
    assert snapshot(module) == before
    assert shrunk(module, loader)[1].divergence < 0.1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparsity": 0.9999}, ValueError, "allow at most"),
        ({"sparsity": 50}, ValueError, "share of the cost"),
        ({"cost": "time"}, ValueError, "one of 'flops'"),
        ({"effort": -1}, ValueError, "effort"),
        ({"loader": torch.ones(4, 6)}, TypeError, "iterable of batches"),
        ({"loader": iter([])}, ValueError, "gave no batches"),
        (
            {"loader": [torch.full((4, 6), v).double() for v in (1, torch.nan)]},
            ValueError,
            "not finite",
        ),
        ({"loss_fn": F.mse_loss}, TypeError, "is a criterion"),
        ({"loss_fn": lambda m, x: m(x).sum() * torch.nan}, ValueError, "not finite"),
        ({"loss_fn": lambda m, x: m(x).detach().sum()}, ValueError, "no gradient"),
    ],
)
def test_a_failure_changes_nothing(options, error, message):
    module, loader = problem(8, 8)
    before = snapshot(module)
    with pytest.raises(error, match=message):
        hl.pruning.shrink(module, **{"loader": loader, "sparsity": 0.5} | options)
    assert snapshot(module) == before


def test_a_large_layer_that_cannot_shrink_is_pointed_out():
    layers = {"body": models.mlp(6, 40, 6), "head": nn.Linear(6, 70)}
    module = Lambda(lambda m, x: m.head(x + m.body(x)), **layers)
    with pytest.warns(UserWarning, match="can hardly shrink, such as 'head'"):
        shrunk(module, problem()[1])


def test_find_mask_takes_a_criterion_of_ones_own():
    module, loader = problem(8, 8)

    def criterion(pruned, loss_fn, batches):
        assert batches is loader and pruned is not module
        return {
            f"{n}.weight": torch.arange(1.0, 9)[:, None].expand_as(pruned[n].weight) for n in (0, 2)
        }

    mask = hl.pruning.find_mask(module, None, loader, 0.5, criterion, pattern="groups", rounds=2)
    for kept in (mask["0.bias"], mask["2.bias"]):
        assert kept.equal(kept.sort().values) and not kept.all()
    with pytest.raises(ValueError, match="no scores for the units of '2'"):
        scores = {"0.weight": torch.rand(8, 6)}
        hl.pruning.find_mask(module, None, loader, 0.5, lambda *_: scores, pattern="groups")


def test_find_mask_refit_and_resize_do_what_shrink_does():
    module, (x, *loader) = problem(40)
    small = shrunk(module, loader)[0]
    mask = hl.pruning.find_mask(
        module, None, loader, 0.5, "reconstruction", pattern="groups", seed=0
    )
    hl.resize(hl.pruning.refit(module, mask, loader, seed=0), x, mask=mask)
    close(module[0].weight, small[0].weight)
    close(module(x), small(x), rtol=0, atol=0.02)


def test_units_that_pass_through_a_norm_go_where_that_is_better():
    first, loader = nn.Linear(24, 32, bias=False), [*torch.randn(16, 64, 24)]
    first.weight.data[::2] = 0  # Without these, the norm's outputs are only smaller by a factor.
    module = nn.Sequential(first, nn.RMSNorm(32), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 2))
    assert [group.name for group in hl.pruning.list_groups(module, loader[0])] == ["2"]
    small, groups = shrunk(module, loader, 0.48)
    assert (small[0].out_features, small[2].out_features) == (16, 8) and groups.divergence < 1e-5


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_each_expert_loses_the_units_that_it_does_not_use(implementation):
    module = built(IN_THIS_PROCESS["mixtral"])
    module.set_experts_implementation(implementation)
    for layer in module.model.layers:
        for weight in layer.mlp.experts.down_proj.data:
            weight[:, torch.randperm(48)[:24]] = 0
    batch, *loader = (architectures.text() for _ in range(33))
    small, groups = shrunk(module, loader, 0.5, select="*.experts.*")
    assert [group.kept for group in groups] == [24, 24]
    close(output(small, batch), output(module, batch), rtol=0, atol=1e-2)


@pytest.mark.usefixtures("float32")
def test_whole_experts_go_and_the_balancing_loss_follows(tmp_path):
    module = built(IN_THIS_PROCESS["mixtral"])
    batch, *loader = (architectures.text() for _ in range(9))
    groups = hl.pruning.shrink(
        module, loader, 0.25, select="*.mlp.*", cost="parameters", multiple=48
    )
    assert [(group.kind, group.kept) for group in groups if group.kept < group.size] == [
        ("experts", 3)
    ] * 2
    assert module(**batch, labels=batch["input_ids"], output_router_logits=True).aux_loss > 0
    module.save_pretrained(tmp_path)
    close(output(type(module).from_pretrained(tmp_path), batch), output(module, batch))


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_single_query_heads_go(name, tmp_path):
    module, loader = built(IN_THIS_PROCESS[name]), [architectures.text() for _ in range(8)]
    for layer in module.model.layers:  # Another head of each group is unused.
        layer.self_attn.o_proj.weight.data.view(32, 4, 8)[:, [0, 3]] = 0
    small, groups = shrunk(module, loader, 0.33, select="*.self_attn.*", query_heads=True)
    assert [(group.size, group.kept) for group in groups] == [(4, 2)] * 2
    small.save_pretrained(tmp_path)
    loaded = hl.load_pretrained(type(small), tmp_path)
    options = {"max_new_tokens": 4, "do_sample": False, "input_ids": loader[0]["input_ids"]}
    assert loaded.generate(**options).equal(module.generate(**options))
    close(output(loaded, loader[0]), output(module, loader[0]), rtol=0, atol=1e-4)


def test_bfloat16_is_as_good_as_float32():
    module, loader = built(IN_THIS_PROCESS["llama"]), [architectures.text() for _ in range(32)]
    found = [shrunk(module.to(t), loader, 0.3) for t in (torch.float32, torch.bfloat16)]
    assert {p.dtype for p in found[1][0].parameters()} == {torch.bfloat16}
    assert found[1][1].divergence < 1.5 * found[0][1].divergence


@pytest.mark.usefixtures("float32")
def test_a_language_model_generates_and_takes_adapters(tmp_path):
    import peft

    module, loader = built(IN_THIS_PROCESS["llama"]), [architectures.text() for _ in range(8)]
    hl.pruning.shrink(module, loader, 0.6, select="model.layers", seed=0)
    module.save_pretrained(tmp_path)
    loaded, tokens = hl.load_pretrained(type(module), tmp_path), loader[0]["input_ids"][:1]
    static = {"cache_implementation": "static", "prefill_chunk_size": 4}
    expected = module.generate(tokens, max_new_tokens=4, use_cache=False)
    assert loaded.generate(tokens, max_new_tokens=4, **static).equal(expected)
    tuned = peft.get_peft_model(loaded, peft.LoraConfig(target_modules="all-linear"))
    tuned(tokens, labels=tokens).loss.backward()
    assert all(p.grad is not None for p in tuned.parameters() if p.requires_grad)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", ["small gpt", "vit"])
def test_it_exports_to_onnx(name):
    module, _ = architectures.check(IN_THIS_PROCESS[name], 0.6)
    x = IN_THIS_PROCESS[name].batch()
    (found,) = torch.onnx.export(module, (x,), dynamo=True, verbose=False)(x)
    close(found, output(module, x), rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("float32")
@pytest.mark.filterwarnings("ignore:.*can hardly shrink")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name in ("small gpt", "phi3", "convnext v2") else pytest.mark.slow
        )
        for name in IN_THIS_PROCESS
    ],
)
def test_architectures(name):
    module, groups = architectures.check(IN_THIS_PROCESS[name])
    assert groups.flops[0] <= 0.65 * groups.flops[1] and parameters(module) < groups.parameters[1]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_architectures_of_timm_and_torchvision(part):
    assert architectures.VISION_DIR.is_dir(), "`make test-all` installs these libraries."
    command = [sys.executable, "-m", architectures.__name__, *[*VISION][part::3]]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr[-3000:]
