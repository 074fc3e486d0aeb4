import copy
import itertools
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hyperloss as hl
from hyperloss.pruning import apply_mask, find_mask, summarize
from hyperloss.pruning._patterns import keep_top
from tests.conformance import hugging_face
from tests.helpers import close, finite_difference, mse, snapshot
from tests.pruning.test_scoring import reference

METHODS = [
    "search",
    "gmp",
    "imp",
    "movement",
    "wanda",
    "prospr",
    "snip",
    "grasp",
    "synflow",
    "force",
    "iterative_snip",
    "magnitude",
    "random",
]
QUICK = {"rounds": 3, "population": 2, "trial_steps": 2}
EFFORTS = {"search": 0.2, "gmp": 0.1, "imp": 0.01}
WEIGHTS = ["0.weight", "2.weight"]


def find_all(module, *args, **options):
    """`find_mask`, with the output layer pruned too."""
    return find_mask(module, *args, **{"select": list(module.parameters())} | options)


def quick(method):
    return QUICK | {"effort": EFFORTS.get(method, 1), "cycles": 1 if method == "search" else None}


def network(*middle):
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4), *middle)


def data(count=3):
    return [(torch.randn(16, 8), torch.randn(16, 4)) for _ in range(count)]


def top(scores, count):
    flat = torch.cat([score.flatten() for score in scores.values()])
    threshold = flat.sort(descending=True).values[count - 1]
    return {name: score >= threshold for name, score in scores.items()}


def weight_times_gradient(module, mask, loss):
    """The unmasked weight, times the gradient of the masked network."""
    twin = copy.deepcopy(module)
    for name, kept in mask.items():
        twin.get_parameter(name).data.mul_(kept)
    loss(twin).backward()
    return {n: module.get_parameter(n).detach() * twin.get_parameter(n).grad for n in WEIGHTS}


def test_magnitude():
    module = network()
    expected = top({name: module.get_parameter(name).abs() for name in WEIGHTS}, 72)
    close(find_all(module, None, None, 0.5, "magnitude"), expected)


@pytest.mark.parametrize(("method", "rounds"), [("snip", 1), ("iterative_snip", 4), ("force", 4)])
def test_gradient_criteria(method, rounds):
    module, batches, mask = network(), data(4), {}
    for done, batch in enumerate(batches[:rounds], start=1):
        scores = weight_times_gradient(module, mask, lambda twin, b=batch: mse(twin, *b))
        scores = {
            n: s.abs() * (1 if method == "force" else mask.get(n, 1)) for n, s in scores.items()
        }
        mask = top(scores, round(144 * 0.25 ** (done / rounds)))
    close(find_all(module, mse, batches, 0.75, method, rounds=rounds), mask)


def test_prospr():
    module, batches = network(), data(4)
    ones = {name: torch.ones_like(module.get_parameter(name))[None] for name in WEIGHTS}
    scores = {name: torch.zeros_like(value[0]) for name, value in ones.items()}
    for name, score in scores.items():
        for i in range(score.numel()):
            direction = {n: torch.zeros_like(value) for n, value in ones.items()}
            direction[name].view(-1)[i] = 1
            slope = finite_difference(
                lambda c: reference(module, c, {}, batches)[0], ones, direction
            )
            score.view(-1)[i] = slope.abs()
    optimizer = hl.optim.SGD(0.1, momentum=0.9)
    close(find_all(module, mse, batches, 0.5, "prospr", optimizer=optimizer), top(scores, 72))


def test_grasp():
    module, (batch,) = network(), data(1)
    weights = [module.get_parameter(name) for name in WEIGHTS]
    first = torch.autograd.grad(
        F.mse_loss(module(batch[0]) / 200, batch[1]), weights, create_graph=True
    )
    hessian_gradient = torch.autograd.grad(first, weights, [g.detach() for g in first])
    scores = {n: w * hg for n, w, hg in zip(WEIGHTS, weights, hessian_gradient, strict=True)}
    close(find_all(module, mse, [batch], 0.5, "grasp"), top(scores, 72))


def test_grasp_on_log_probabilities_is_grasp_on_logits():
    module, batches = network(), [(torch.randn(32, 8), torch.randint(4, (32,)))]
    expected = find_all(module, hl.supervised(F.cross_entropy), batches, 0.5, "grasp")
    module.append(nn.LogSoftmax(1))
    close(find_all(module, hl.supervised(F.nll_loss), batches, 0.5, "grasp"), expected)


def test_synflow_makes_buffers_positive_too():
    module = network(nn.BatchNorm1d(4))
    module(5 * torch.randn(64, 8) + 5)
    positive = copy.deepcopy(module).eval()
    for tensor in positive.state_dict().values():
        tensor.abs_()
    scores = weight_times_gradient(positive, {}, lambda twin: twin(torch.ones(1, 8)).sum())
    close(find_all(module, None, data(), 0.5, "synflow", rounds=1), top(scores, 72))


def test_synflow():
    module = nn.Sequential(nn.Linear(8, 12), nn.Dropout(), nn.Linear(12, 4))
    positive, mask = copy.deepcopy(module).eval(), {}
    for parameter in positive.parameters():
        parameter.data.abs_()
    for done in range(1, 6):
        scores = weight_times_gradient(positive, mask, lambda twin: twin(torch.ones(1, 8)).sum())
        mask = top(
            {n: s * mask.get(n, 1) for n, s in scores.items()}, round(144 * 0.25 ** (done / 5))
        )
    close(find_all(module, None, data(), 0.75, "synflow", rounds=5), mask)


def test_search_finds_the_inputs_that_matter():
    module, x = nn.Sequential(nn.Linear(30, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(40, 64, 30)
    batches = list(zip(x, x[..., 3:4] - x[..., 17:18].tanh(), strict=True))
    mask = find_all(module, mse, batches, 0.97, rounds=10, trial_steps=20, seed=0)
    assert {3, 17} <= set(mask["0.weight"].any(0).nonzero()[:, 0].tolist())
    assert mask["0.weight"][:, [3, 17]].sum() >= mask["0.weight"].sum() - 1


@pytest.mark.parametrize("method", METHODS)
def test_several_sparsities_exact_counts_and_an_untouched_module(method):
    module = network(nn.BatchNorm1d(4), nn.Dropout(0.1))
    before, sparsities = snapshot(module), [0.9, 0.0, 0.5, 0.986]
    masks = find_all(module, mse, data(), sparsities, method, pattern="global", **quick(method))
    for mask, kept in zip(masks, [14, 144, 72, 2], strict=True):
        assert list(mask) == WEIGHTS
        assert sum(summarize(mask).kept.values()) == kept
        assert all(value.dtype == torch.bool and value.any() for value in mask.values())
    assert snapshot(module) == before


@pytest.mark.parametrize("method", METHODS)
def test_patterns(method):
    def find(sparsity, pattern):
        return find_all(network(), mse, data(), sparsity, method, pattern=pattern, **quick(method))

    assert summarize(find(0.75, "layer")).kept == {"0.weight": 24, "2.weight": 12}
    assert [kept.sum(1).unique().item() for kept in find(0.75, "row").values()] == [2, 3]
    assert summarize(find({"2": 0.25, "*": 0.875}, None)).kept == {"0.weight": 12, "2.weight": 36}
    for mask in (find(None, "2:4"), find(0.5, "2:4")):
        assert all((kept.view(-1, 4).sum(1) == 2).all() for kept in mask.values())
    mask = find_mask(network(), mse, data(), 0.75, method, pattern="units", **quick(method))
    assert list(mask) == ["0.weight", "0.bias"]
    assert mask["0.bias"].sum() == 3
    assert torch.equal(mask["0.weight"], mask["0.bias"][:, None].expand(12, 8))


def test_patterns_on_convolutions():
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 4, 2), nn.Conv2d(4, 1, 1))
    groups = find_all(module, None, None, None, "random", pattern="1:4")
    assert (groups["0.weight"].sum(1) == 1).all()
    assert (groups["1.weight"].view(2, 4, 4, 2, 2).sum(1) == 1).all()
    apply_mask(module, find_mask(module, None, None, 0.5, "random", pattern="units"))
    assert module[:2](torch.randn(1, 4, 5, 5))[0].flatten(1).any(1).sum() == 2


@pytest.mark.parametrize("groups", [2, 4])
def test_patterns_on_grouped_transposed_convolutions(groups):
    def inputs_of_each_channel(pattern, sparsity):
        module = nn.ConvTranspose1d(16, 8, 3, groups=groups)
        mask = find_all(module, None, None, sparsity, "random", pattern=pattern, select="*")
        output = F.conv_transpose1d(torch.ones(16, 1), mask["weight"].double(), groups=groups)
        return output.sum(1), mask

    assert inputs_of_each_channel("row", 0.75)[0].tolist() == [12 // groups] * 8
    assert inputs_of_each_channel("1:4", None)[0].tolist() == [12 // groups] * 8
    inputs, mask = inputs_of_each_channel("units", 0.625)
    assert mask["bias"].sum() == 3 and torch.equal(inputs, mask["bias"] * (48.0 / groups))


@given(st.lists(st.sampled_from([-torch.inf, 0.0, 1.0, 2.0]), min_size=1, max_size=12), st.data())
def test_ties_go_to_the_first(values, draws):
    count = draws.draw(st.integers(1, len(values)))
    expected = sorted(sorted(range(len(values)), key=lambda i: -values[i])[:count])
    assert keep_top(torch.tensor(values), count).nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("method", ["search", "movement", "wanda", "synflow", "random"])
def test_a_pruned_module_is_pruned_further(method):
    module = network()
    first = find_all(module, None, None, 0.5, "random")
    second = find_all(apply_mask(module, first), mse, data(), 0.75, method, **quick(method))
    assert summarize(second).sparsity == 0.75
    assert all((first[name] >= second[name]).all() for name in WEIGHTS)


def test_units_of_a_module_with_some_weights_pruned():
    module = network()
    apply_mask(module, find_all(module, None, None, 0.5, "random", pattern="row"))
    largest = module[0].weight.abs().sum(1).topk(3).indices.sort().values
    mask = find_all(module, None, None, 0.75, "magnitude", pattern="units")
    close(mask["0.bias"].nonzero()[:, 0], largest)


def test_a_function_as_the_method():
    def snip(model, loss_fn, loader):
        loss_fn(model, *loader[0]).backward()
        return {name: (p * p.grad).abs() for name, p in model.named_parameters()}

    module, batches = network(nn.BatchNorm1d(4)), data(1)
    apply_mask(module, find_all(module, None, None, 0.1, "random"))
    before = snapshot(module)
    expected = find_all(module, mse, batches, [0.5, 0.8], "iterative_snip", rounds=3)
    close(find_all(module, mse, iter(batches), [0.5, 0.8], snip, rounds=3), expected)
    assert snapshot(module) == before and module[0].weight_orig.grad is None


def test_any_iterable_of_batches():
    module, (x, y) = network(nn.BatchNorm1d(4)), (torch.randn(33, 8), torch.randn(33, 4))
    pairs = [(x[:16], y[:16]), (x[16:32], y[16:32])]

    def find(loader, loss_fn=mse):
        return find_all(module, loss_fn, loader, 0.7, seed=0, rounds=3, population=1)

    expected = find(pairs)
    close(find(DataLoader(TensorDataset(x, y), 16)), expected)  # Its last batch is of one.
    close(find(list(pair) for pair in pairs), expected)
    close(find(itertools.cycle(pairs)), expected)
    close(find([{"x": a, "y": b} for a, b in pairs], lambda m, b: mse(m, b["x"], b["y"])), expected)
    close(find([torch.cat(p, 1) for p in pairs], lambda m, b: mse(m, b[:, :8], b[:, 8:])), expected)


@pytest.mark.parametrize("method", ["search", "random", "snip"])
def test_a_seed_makes_it_repeatable(method):
    module = network(nn.Dropout())
    loader = DataLoader(TensorDataset(torch.randn(64, 8), torch.randn(64, 4)), 8, shuffle=True)
    state = torch.get_rng_state()
    a, b, c = (
        find_all(module, mse, loader, 0.7, method, seed=s, **quick(method)) for s in (1, 1, 2)
    )
    close(a, b)
    assert not torch.equal(a["0.weight"], c["0.weight"])
    assert torch.equal(state, torch.get_rng_state())


def test_a_transformer_with_dict_batches():
    module, (ids, attention) = hugging_face.gpt2(dropout=0.1), hugging_face.text()
    batch = {"input_ids": ids, "attention_mask": attention, "labels": ids}
    options = {"pattern": "2:4", "rounds": 3, "effort": 0.05}
    mask = find_mask(module, lambda m, b: m(**b).loss, [batch], None, **options)
    assert len(mask) == 8  # The embeddings, and the head that is tied to one, stay dense.
    assert apply_mask(module, mask)(**batch).loss.isfinite()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsity": 98}, "pass 0.98"),
        ({"sparsity": [0.5, 1]}, "below 1"),
        ({"sparsity": float("nan")}, "below 1"),
        ({"sparsity": "98%"}, "a number such as 0.98"),
        ({"sparsity": 0.995}, "would empty"),
        ({"method": "SNIP "}, "There is no method"),
        ({"method": "prosper"}, "Did you mean 'prospr'"),
        ({"pattern": "rows"}, "pattern must be"),
        ({"pattern": "2:4", "sparsity": 0.9}, "sparsity of 0.5"),
        ({"pattern": "2:5", "sparsity": None}, "fits no weight.*'2.weight' has 12 inputs"),
        ({"exclude": "*"}, "nothing to prune"),
        ({"exclude": "1.weight"}, "exclude='1.weight' matches no parameter"),
        ({"loader": []}, "no batches"),
        ({"loader": None}, "iterable of batches"),
        ({"loader": TensorDataset(torch.ones(2, 8))}, "DataLoader"),
        ({"loss_fn": None}, "loss_fn must be a function"),
        ({"cycles": 1, "method": "gmp"}, 'Only "search" takes cycles'),
        ({"effort": 0}, "effort must be finite and above 0"),
        ({"effort": 2, "method": "snip"}, "Only 'search', .* take an effort"),
        ({"sparsity": {}}, "empty dict"),
        ({"sparsity": {"3": 0.5}}, "sparsity has '3', which matches no weight"),
        ({"sparsity": {"0.bias": 0.5}}, "matches no weight"),
        ({"sparsity": {"0": 90}}, r"sparsity\['0'\] is the share.*pass 0.9"),
        ({"sparsity": [{"0": 0.5}, 0.5]}, "must cover the same layers"),
        ({"method": lambda *_: {"0.weight": torch.ones(12, 8)}}, "no scores for '2.weight'"),
        ({"method": lambda *_: dict.fromkeys(WEIGHTS, torch.ones(12, 8))}, "'2.weight' has shape"),
        ({"method": lambda *_: None}, "the result of `method` must be a dict"),
        ({"rounds": 0}, "at least 1"),
        *(
            ({name: 10**9}, f"{name} must be at most 100,000")
            for name in ("population", "rounds", "steps", "cycles", "trial_steps", "effort")
        ),
        ({"sparsity": range(10**10)}, "number of sparsities must be at most"),
        ({"sparsity": [0.5] * 1000, "population": 1000}, "times the number of sparsities"),
        ({"optimizer": hl.optim.SGD(1e200)}, "not finite.*learning rate"),
    ],
)
def test_bad_input(change, message):
    arguments = {"loss_fn": mse, "loader": data(), "sparsity": 0.5}
    with pytest.raises((TypeError, ValueError), match=message):
        find_all(network(), **(arguments | change))


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked how much memory it has")
def test_candidates_that_no_memory_holds_are_refused():
    module = nn.Linear(1, 1)
    module.weight = nn.Parameter(torch.ones(()).expand(10**4, 10**4))
    with pytest.raises(ValueError, match="100,000 candidates would take at least"):
        find_mask(module, mse, data(), 0.5, population=10**5)


@pytest.mark.parametrize("method", ["search", "gmp", "imp", "scoring"])
def test_a_loss_that_calls_the_users_own_module_is_reported(method):
    module, batches = nn.Linear(4, 3), [(torch.randn(5, 4),)]

    def loss_fn(model, x):
        return module(x).square().mean()

    if method == "scoring":
        masks = {"weight": torch.rand(2, 3, 4) < 0.5}
        call = partial(hl.pruning.score_masks, module, masks, loss_fn, batches, hl.optim.SGD(0.1))
    else:
        call = partial(find_mask, module, loss_fn, batches, 0.5, method, rounds=1, effort=0.01)
    with pytest.warns(RuntimeWarning, match="call your own module"):
        call(progress=False)


@pytest.mark.parametrize("options", [{}, {"cycles": 1, "trial_steps": 5}, {"method": "gmp"}])
@pytest.mark.filterwarnings("error:Casting complex")
def test_complex_weights(options):
    module, x = nn.Linear(6, 1, dtype=torch.cdouble), torch.randn(64, 6, dtype=torch.cdouble)
    batches = [(x, 3j * x[:, :1] - 3 * x[:, 4:5])]

    def loss_fn(model, x, y):
        return (model(x) - y).abs().square().mean()

    mask = find_all(module, loss_fn, batches, 4 / 6, rounds=2, progress=False, **options)
    assert mask["weight"].nonzero()[:, 1].tolist() == [0, 4]
    with pytest.raises(TypeError, match="'weight' is complex"):
        find_all(module, loss_fn, batches, 0.5, "movement")


@pytest.mark.parametrize("method", ["search", "snip", "synflow", "magnitude"])
def test_empty_and_integer_parameters(method):
    module, batches = nn.Linear(4, 2), [(torch.randn(8, 4), torch.randn(8, 2))]
    find = partial(find_all, module, mse, batches, 0.5, method, rounds=1, seed=0, progress=False)
    expected = find()
    module.prompt = nn.Parameter(torch.zeros(0, 4))
    close(find(), expected)
    module.codes = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    close(find(exclude="codes"), expected)
    if method in ("snip", "synflow"):
        with pytest.raises(TypeError, match="'codes' holds integers"):
            find()


def test_a_gain_that_is_broadcast_stays_dense():
    gain = nn.ParameterDict({"weight": torch.zeros(1, 1, 1, 4)})
    module = nn.ModuleList([nn.Conv2d(4, 1, 1), gain, nn.Linear(4, 4), nn.Linear(4, 2)])
    mask = hl.pruning.find_mask(module, None, None, 0.5, "magnitude")
    assert list(mask) == ["0.weight", "2.weight"]
