"""What the ecosystem does to modules, done to frozen and masked ones."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import hyperloss as hl
from tests.helpers import call, check_against_copies, close, snapshot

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
    return hl.pruning.apply_mask(module, {name: torch.rand(module.get_parameter(name).shape) < 0.5})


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
