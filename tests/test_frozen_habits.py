"""What the ecosystem does to modules, done to frozen and masked ones."""

import copy
import io
from operator import attrgetter

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import hyperloss as hl
from tests.helpers import call, check_against_copies, close, snapshot
from tests.writes import WRITES

PARTS = {
    "rows": lambda shape: slice(0, 3),
    "scattered rows": lambda shape: [1, 4],
    "columns": lambda shape: (slice(None), [0, 2]),
    "entries": lambda shape: torch.rand(shape) < 0.5,
    "all": lambda shape: ...,
}
parts = pytest.mark.parametrize("part", PARTS)


def frozen(module, part, name="weight"):
    return hl.freeze(module, {name: PARTS[part](module.get_parameter(name).shape)})


def masked(module, name="weight"):
    return hl.pruning.apply_mask(module, {name: torch.rand(attrgetter(name)(module).shape) < 0.5})


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("change", [masked, lambda m, name: frozen(m, "scattered rows", name)])
@pytest.mark.parametrize(("cls", "name"), [(nn.Linear, "weight"), (nn.LSTM, "weight_ih_l0")])
def test_copying_during_training(duplicate, change, cls, name):
    module, x = change(cls(3, 6), name), torch.randn(2, 3)
    module(x)[0].sum().backward()
    twin, expected = duplicate(module), module(x)[0].detach()
    for _ in range(2):
        close(twin(x)[0], expected)
        torch.optim.SGD(module.parameters(), 1.0).step()
    twin(x)[0].sum().backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9999)])
@pytest.mark.parametrize("duplicate", [lambda m: m, pickled, lambda m: m.float().double()])
def test_averaging_buffers_leaves_the_weight_in_order(average, duplicate):
    module = duplicate(frozen(nn.Linear(6, 300), "entries"))
    averaged = swa_utils.AveragedModel(module, multi_avg_fn=average, use_buffers=True)
    for _ in range(5):
        averaged.update_parameters(module)
    close(averaged.module.weight, module.weight)


UPDATES = {
    "copy": lambda mine, theirs: mine.copy_(theirs),
    "average": lambda mine, theirs: mine.mul_(0.5).add_(theirs, alpha=0.5),
    "data": lambda mine, theirs: mine.data.lerp_(theirs.data, 0.25),
    "view": lambda mine, theirs: mine.detach()[1:].copy_(theirs[1:]),
    "index": lambda mine, theirs: mine.__setitem__(-1, theirs[0]),
    "foreach": lambda mine, theirs: torch._foreach_lerp_([mine], [theirs], 0.25),
    "out": lambda mine, theirs: torch.add(mine, theirs, out=mine),
    "init": lambda mine, theirs: nn.init.constant_(mine, theirs.sum().item()),
    "inplace": lambda mine, theirs: F.relu(mine, inplace=True),
}


@parts
@pytest.mark.parametrize("update", UPDATES)
def test_updating_in_place_through_state_dicts(part, update):
    plain = [nn.Linear(3, 6), nn.Linear(3, 6)]
    modules = [frozen(copy.deepcopy(module), part) for module in plain]
    for averaged, live in (plain, modules):
        # As moving averages do, it reads the state dicts once, before the training.
        pairs = list(zip(averaged.state_dict().values(), live.state_dict().values(), strict=True))
        for step in range(2):
            live.load_state_dict({key: value + step for key, value in live.state_dict().items()})
            for mine, theirs in pairs:
                UPDATES[update](mine, theirs)
    close(modules[0].weight, plain[0].weight)


def after_a_step(module):
    module(torch.randn(3)).sum().backward()
    return module


COMPUTED = {
    "frozen rows": lambda m: frozen(m, "rows"),
    "frozen entries": lambda m: frozen(m, "entries"),
    "all frozen": lambda m: frozen(m, "all"),
    "masked": masked,
    "masked and used": lambda m: after_a_step(masked(m)),
    "masked and copied": lambda m: copy.deepcopy(masked(m)),
    "masked and pickled": lambda m: pickled(masked(m)),
    "masked by torch first": lambda m: after_a_step(masked(prune.l1_unstructured(m, "weight", 1))),
}


@pytest.mark.parametrize("change", COMPUTED)
def test_a_write_to_a_computed_weight_is_refused(change):
    module = COMPUTED[change](nn.Linear(3, 6))
    before = module.weight.clone()
    for write in (*WRITES.values(), lambda _: module.reset_parameters()):
        refusal = pytest.raises(
            (RuntimeError, AttributeError, ValueError), match=r"would be lost|read-only"
        )
        with torch.no_grad(), refusal:
            write(module.weight)
    close(module.weight, before)


@pytest.mark.parametrize("change", ["frozen rows", "frozen entries", "masked", "masked and used"])
def test_turning_off_the_gradient_of_a_computed_weight_is_refused(change):
    module = COMPUTED[change](nn.Linear(3, 6))
    with torch.no_grad():
        module(torch.ones(3))
        with pytest.raises(RuntimeError, match="would be lost"):
            module.weight.requires_grad_(False)
        with pytest.raises(RuntimeError, match="would be lost"):
            module.weight.requires_grad = False
        assert module.weight.detach().requires_grad_().requires_grad
        assert not nn.Parameter(module.weight, requires_grad=False).requires_grad
    module(torch.ones(3))
    assert module.weight.requires_grad_().requires_grad


@pytest.mark.parametrize("change", ["frozen entries", "masked"])
def test_copies_of_a_computed_weight_are_the_callers_own(change):
    module = COMPUTED[change](nn.Linear(3, 6))
    weight, before = module.weight, module.weight.clone()
    copies = weight.clone(), 1 * weight, weight[[0, 1]], copy.deepcopy(weight), pickled(weight)
    assert {type(tensor) for tensor in copies} == {torch.Tensor}
    nn.init.ones_(parameter := nn.Parameter(weight.detach()[:2]))
    assert type(parameter) is nn.Parameter and parameter.requires_grad
    module(torch.ones(3))
    close(module.weight, before)
    assert f"{module.weight[0, 0]:.3f}" == f"{before[0, 0].item():.3f}"


@pytest.mark.parametrize("value", [torch.Tensor.clone, nn.Parameter])
@pytest.mark.parametrize("use", [lambda m: m(torch.ones(3)), hl.pruning.make_permanent])
def test_an_assignment_to_a_masked_weight_is_refused_at_its_next_use(value, use):
    module, x = masked(nn.Linear(3, 6)), torch.randn(3)
    expected = module(x)
    module.weight = module.weight.detach().clone()  # The usual way to let torch copy a layer.
    close(module(x), expected)
    module.weight = value(torch.ones(6, 3))
    with pytest.raises(RuntimeError, match="assignment has been undone"):
        use(module)
    close(module(x), expected)


class Clipping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.reach(self.weight).clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.parametrize("reach", [lambda weight: weight, attrgetter("data")])
@pytest.mark.parametrize("change", ["frozen rows", "masked"])
def test_a_write_in_the_forward_is_refused_in_a_target_too(change, reach):
    module, x = COMPUTED[change](Clipping(3, 6)), torch.ones(3)
    module.reach = reach
    for run in module, lambda x: hl.Target(module)(hl.stack([module] * 2), x):
        with pytest.raises(RuntimeError, match="would be lost"):
            run(x)


def test_a_masked_weight_shows_what_was_loaded():
    module, other = masked(nn.Linear(3, 6)), masked(nn.Linear(3, 6))
    module.load_state_dict(other.state_dict())
    close(module.weight, other.weight)
    assert not hl.pruning.make_permanent(module)._load_state_dict_post_hooks


def test_the_trainable_part_loads_by_its_own_name():
    module = frozen(nn.Linear(3, 6), "rows")
    module.load_state_dict({"weight_trainable": torch.ones(3, 3)}, strict=False)
    close(module.weight[3:], torch.ones(3, 3))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("change", [masked, lambda m, name: frozen(m, "rows", name)])
def test_an_encoder_keeps_its_nested_tensors(change):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    change(encoder, "layers.1.self_attn.in_proj_weight")
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, False, True]])
    found = encoder(x, src_key_padding_mask=padding)
    plain = hl.unfreeze(hl.pruning.make_permanent(encoder))
    close(found, plain(x, src_key_padding_mask=padding))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("change", ["frozen entries", "masked"])
def test_a_computed_weight_meets_other_subclasses_and_the_compiler(change):
    module, x = COMPUTED[change](nn.Linear(3, 6)), torch.randn(2, 3)
    found = F.linear(x.as_subclass(Tagged), module.weight, module.bias)
    assert type(found) is type(module.weight @ x.T.as_subclass(Tagged)) is Tagged
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    close([compiled(x), module(x)], [found.as_subclass(torch.Tensor)] * 2)
    whole = torch.__version__ >= "2.13"  # torch 2.11 breaks the graph at such an argument.
    linear = torch.compile(F.linear, backend="eager", fullgraph=whole)
    close(linear(x, module.weight), x @ module.weight.T)


def test_a_write_to_a_state_dict_through_numpy_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        frozen(nn.Linear(3, 6), "rows").cpu().state_dict()["weight"].numpy()[0] = 1


def test_a_state_dict_is_saved_as_plain_tensors_with_the_latest_values():
    module = frozen(nn.Linear(3, 6), "rows")
    state = module.state_dict()
    nn.init.zeros_(module.weight_trainable)
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for found in (
        loaded,
        copy.deepcopy(state),
        safetensors.torch.load(safetensors.torch.save(state)),
    ):
        assert type(found["weight"]) is torch.Tensor
        close(found["weight"].cpu(), module.weight.cpu())


def test_a_tie_from_outside_follows():
    network, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)), torch.arange(3)
    network[1].weight = network[0].weight
    expected = network(ids).detach()
    hl.freeze(network[0], {"weight": slice(0, 6)})
    close(network(ids), expected)
    assert network[1].weight_trainable is network[0].weight_trainable
    hl.unfreeze(network[0])
    close(network(ids), expected)
    assert type(network[1]) is nn.Linear and network[1].weight is network[0].weight


OPTIONS = [{"sparse": True}, {"padding_idx": 5}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}]


@parts
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_every_option_of_an_embedding(cls, options, part):
    plain, ids = cls(8, 4, **options), torch.tensor([[0, 5, 6], [6, 1, 7]])
    before, index = plain.weight.detach().clone(), PARTS[part]((8, 4))
    module, gain = (
        hl.freeze(copy.deepcopy(plain), {"weight": index}),
        torch.ones(()).requires_grad_(),
    )
    outputs = [gain * m(ids) for m in (plain, module)]
    close(*outputs)
    for m, output in zip((plain, module), outputs, strict=True):
        output.sin().sum().backward()
        optimizer = torch.optim.SparseAdam if "sparse" in options else torch.optim.Adam
        optimizer(list(m.parameters())).step()
    expected = plain.weight.detach().clone()
    expected[index] = before[index]
    close(module.weight, expected)


def test_a_sparse_frozen_table_in_a_target(target_of):
    def make():
        torch.manual_seed(1)
        return frozen(nn.Embedding(8, 4, sparse=True), "scattered rows")

    check_against_copies(target_of(make()), call, torch.tensor([0, 1, 6]), make=make)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("change", [masked, lambda m, name: frozen(m, "rows", name)])
def test_resize_token_embeddings_is_refused_with_the_cause(tied, change):
    from tests.conformance.hugging_face import SIZES, TEXT, hf

    config = hf.LlamaConfig(tie_word_embeddings=tied, **TEXT, **SIZES)
    module = change(hf.LlamaForCausalLM(config), "model.embed_tokens.weight")
    before = snapshot(module)
    with pytest.raises(AttributeError, match=r"hyperloss\.freeze` or a pruning mask"):
        module.resize_token_embeddings(18, mean_resizing=False)
    assert snapshot(module) == before and module.config.vocab_size == 11
