import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import hyperloss as hl
from hyperloss._editing.resize.replacements import Constant, ResizedAttention
from tests.helpers import Lambda, close, snapshot
from tests.resizing import networks
from tests.resizing.networks import NETWORKS, by_magnitude, masked_copy, output

pytestmark = pytest.mark.filterwarnings("error:Some masked units stay")
nearly = partial(close, rtol=1e-5, atol=1e-5)  # Some of the models round to float32 inside.


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def reloaded(network, module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return hl.load_resized(network.make(), torch.load(file)).eval()


@pytest.mark.parametrize("name", NETWORKS)
def test_it_gives_the_masked_outputs_and_loads_again(name):
    network = NETWORKS[name]
    module, inputs = network.build(), network.inputs()
    mask = by_magnitude(module, inputs, 0.4)
    mask = {name: kept * (0.5 + torch.rand(kept.shape)) for name, kept in mask.items()}
    masked, promised = masked_copy(module, mask), hl.pruning.list_groups(module, inputs, mask)
    hl.resize(module, inputs, mask=mask)
    other = network.inputs()
    nearly(output(module, other), output(masked, other))
    assert size(module) <= promised.parameters[0] < size(masked)

    fresh = reloaded(network, module)
    assert repr(fresh) == repr(module)
    close(output(fresh, other), output(module, other), rtol=0, atol=0)
    output(module.train(), other).sum().backward()


@pytest.mark.parametrize(
    ("name", "weight", "gone"),
    [
        ("resnet", "2.branch.2.0.weight", ["2.branch"]),
        ("padded resnet", "3.conv2.weight", ["3.conv1", "3.bn1", "3.conv2"]),
        ("encoder", "layers.0.self_attn.out_proj.weight", []),
        ("encoder", "layers.1.linear2.weight", ["layers.1.linear1", "layers.1.linear2"]),
        ("bert", "*.1.attention.output.dense.weight", ["1.attention.self", "output.dense"]),
        ("distilbert", "*.0.attention.out_lin.weight", ["0.attention"]),
        ("gpt2", "*.1.attn.c_proj.weight", ["1.attn"]),
        ("gpt2", "*.0.mlp.c_proj.weight", ["0.mlp"]),
        ("llama", "*.1.mlp.down_proj.weight", ["1.mlp"]),
    ],
)
def test_a_whole_branch_goes(name, weight, gone):
    network = NETWORKS[name]
    module, inputs = network.build(), network.inputs()
    mask = {n: torch.zeros(shape) for n, shape in hl.Layout(module, weight).shapes.items()}
    optimizer = torch.optim.Adam(module.parameters())
    output(module, inputs).sum().backward()
    optimizer.step()
    masked = masked_copy(module, mask)
    hl.resize(module, inputs, mask=mask, optimizer=optimizer)

    found = [path for path, layer in module.named_modules() if isinstance(layer, Constant)]
    assert len(found) == len(gone) and all(map(str.endswith, found, gone))
    assert size(module) < size(masked)
    with torch.no_grad():  # Where torch's encoder would take its fused kernel.
        actual = output(module, inputs), output(reloaded(network, module), inputs)
    nearly(actual, [output(masked, inputs)] * 2)
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, module.parameters())]
    optimizer.step()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kdim", [None, 5])
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_attention_that_takes_over_from_torch(batch_first, kdim, need_weights):
    layer = nn.MultiheadAttention(12, 3, batch_first=batch_first, kdim=kdim, vdim=kdim)
    nn.init.normal_(layer.in_proj_bias)
    ResizedAttention.replace(ours := copy.deepcopy(layer))
    query, key = torch.randn(2, 4, 12), torch.randn(2, 6, kdim or 12)
    batched = (query, key, key) if batch_first else [t.transpose(0, 1) for t in (query, key, key)]
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    for arguments, options in [
        (batched, {}),
        (batched, {"key_padding_mask": padding, "attn_mask": torch.ones(4, 6).triu(1).bool()}),
        (batched, {"attn_mask": torch.randn(6, 4, 6), "average_attn_weights": False}),
        ((query[0], key[0], key[0]), {"key_padding_mask": padding[1]}),
    ]:
        options["need_weights"] = need_weights
        close(ours(*arguments, **options), layer(*arguments, **options))


def rows(layer, count, *gone):
    keep = ~torch.isin(torch.arange(count), torch.tensor(gone))
    return {f"{layer}.weight": keep.view(-1, 1, 1, 1), f"{layer}.bias": keep}


@pytest.mark.parametrize(
    ("name", "mask", "layer", "width", "reason"),
    [
        ("glu", rows("0", 16, 1, 9, 2), "0", 14, "1 in '0': the mask leaves other weights"),
        ("pixel shuffle", rows("0", 16, 4, 5, 6, 7, 8), "0", 12, "1 in '0': the mask leaves"),
        ("chunk", rows("first", 10, 0, 1, 7), "first", 8, "1 in 'first': the pieces of a `chunk`"),
        ("glu", rows("2", 2, 0), "2", 2, "they are outputs of the module"),
        ("glu", rows("0", 16, *range(16)), "0", 2, "one unit must stay"),
        ("unet", {"last.weight": (torch.arange(16) > 2).view(1, -1, 1, 1)}, "up", 6, "GroupNorm"),
        ("padded resnet", {"7.weight": torch.arange(12)[None] > 0}, "4.conv2", 12, "constant_pad"),
    ],
)
def test_a_masked_unit_that_stays_is_named_with_the_reason(name, mask, layer, width, reason):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    masked, before = masked_copy(module, mask), snapshot(module)
    with pytest.raises(UserWarning):  # This file's warnings are errors.
        hl.resize(module, inputs, mask=mask)
    assert snapshot(module) == before
    with pytest.warns(UserWarning, match=reason):
        hl.resize(module, inputs, mask=mask)
    assert module.get_submodule(layer).out_channels == width
    close(output(module, inputs), output(masked, inputs))


def test_a_layer_with_a_size_written_in_does_not_hold_up_the_others():
    layers = {"a": nn.Linear(3, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, 2)}
    module = Lambda(lambda m, x: m.c(m.b(m.a(x).tanh().view(-1, 6)).tanh()), **layers)
    x, keep = torch.randn(4, 3), torch.arange(6)[None] < 4
    masked = masked_copy(module, mask := {"b.weight": keep, "c.weight": keep})
    with pytest.warns(UserWarning, match="2 in 'b': the resized module would not run"):
        hl.resize(module, x, mask=mask)
    assert (module.a.out_features, module.b.out_features) == (6, 4)
    close(module(x), masked(x))


def test_weights_that_start_at_zero_are_not_taken_for_a_mask():
    module, inputs = NETWORKS["resnet"].build(), NETWORKS["resnet"].inputs()
    nn.init.zeros_(module[2].branch[2][0].weight)
    hl.resize(module, inputs, mask={"7.weight": torch.ones(1, 64)})
    assert module[2].branch[0][0].out_channels == 16


def test_units_of_a_transposed_linear_layer():
    module, inputs = networks.gpt2().eval(), networks.text()
    mask = hl.pruning.find_mask(
        module, None, None, 0.5, "magnitude", pattern="units", select="*c_fc*"
    )
    masked = masked_copy(module, mask)
    hl.resize(module, inputs, mask=mask)
    assert module.transformer.h[0].mlp.c_fc.weight.shape == (16, 32)
    nearly(output(module, inputs), output(masked, inputs))


def test_a_removed_branch_still_uses_an_argument_that_the_example_lacks():
    def scaled(m, x, scale=1):
        return m.last(m.first(x).relu()) * scale

    branch = Lambda(scaled, first=nn.Linear(4, 6), last=nn.Linear(6, 4))
    module, x = Lambda(lambda m, x, *more: x + m.branch(x, *more), branch=branch), torch.randn(3, 4)
    mask = {"branch.last.weight": torch.zeros(4, 6)}
    masked = masked_copy(module, mask)
    hl.resize(module, x, mask=mask)
    assert size(module) == 0
    close(module(x, x), masked(x, x))
