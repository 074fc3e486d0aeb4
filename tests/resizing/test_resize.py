import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models
from tests.helpers import Lambda, close, mlp, mse, needs_script, regression_batches, snapshot
from tests.resizing import networks

ATTENTION = networks.NETWORKS["attention by hand"]
exactly = partial(close, rtol=0, atol=0)


def concatenating(inputs=784, first=100, second=50, dim=1):
    def forward(m, x):
        x = torch.cat([x, m.fc1(x).relu()], dim)
        return m.fc3(torch.cat([x, m.fc2(x).relu()], dim))

    fc1, fc2 = nn.Linear(inputs, first), nn.Linear(inputs + first, second)
    return Lambda(forward, fc1=fc1, fc2=fc2, fc3=nn.Linear(inputs + first + second, 10))


def residual():
    def forward(m, x):
        h = m.norm(m.stem(x)).relu()
        h = h + m.outer(m.inner(h).tanh())
        return m.head(F.max_pool2d(m.act(m.depthwise(h)), 2).flatten(1))

    module = Lambda(
        forward,
        **{"stem": nn.Conv2d(3, 6, 3, padding=1), "norm": nn.BatchNorm2d(6)},
        **{"inner": nn.Conv2d(6, 5, 3, padding=1), "outer": nn.ConvTranspose2d(5, 6, 1)},
        **{"depthwise": nn.Conv2d(6, 6, 1, groups=6), "act": nn.PReLU(6), "head": nn.Linear(24, 2)},
    )
    return used(module, torch.randn(8, 3, 4, 4))


def used(module, x):
    """With norms that are not as they start."""
    for layer in module.modules():
        if "Norm" in type(layer).__name__:
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)
    module(x)
    return module


def train(module, optimizer, batches, schedule=None):
    for batch in batches:
        optimizer.zero_grad()
        (loss := mse(module, *batch)).backward()
        optimizer.step()
        if schedule:
            schedule.step()
    return loss


def shapes(*layers):
    assert all(layer.weight.shape == (layer.out_features, layer.in_features) for layer in layers)
    return [(layer.in_features, layer.out_features) for layer in layers]


def test_a_network_that_concatenates_all_earlier_outputs():
    module, x, y = concatenating(), torch.randn(16, 784), torch.randn(16, 10)
    alive = train(module, optimizer := torch.optim.Adam(module.parameters()), [(x, y)] * 2)
    picks = [torch.randperm(size)[:kept] for size, kept in ((784, 753), (100, 88), (50, 4))]
    plain, moment = copy.deepcopy(module), optimizer.state[module.fc3.weight]["exp_avg"]

    keep = {"fc1": picks[1], "fc2": picks[2].tolist()}
    columns = hl.resize(module, x[:1], keep=keep, keep_inputs=picks[0], optimizer=optimizer)
    assert shapes(module.fc1, module.fc2, module.fc3) == [(753, 88), (841, 4), (845, 10)]
    assert columns.tolist() == sorted(picks[0].tolist())
    kept = torch.cat([picks[0], 784 + picks[1], 884 + picks[2]]).sort().values
    exactly(optimizer.state[module.fc3.weight]["exp_avg"], moment[:, kept])
    for layer in (plain.fc1, plain.fc2, plain.fc3):
        layer.weight.data *= torch.isin(torch.arange(layer.in_features), kept)
    close(module(x[:, columns]), plain(x))
    assert train(module, optimizer, [(x[:, columns], y)] * 20) < alive / 2


@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop", "Adagrad", "Rprop", "Adafactor"])
def test_keeping_everything_leaves_training_bit_identical(name):
    start, batches, found = mlp(nn.BatchNorm1d(4), nn.Dropout()), regression_batches(6), []
    for resized in (True, False):
        torch.manual_seed(0)
        module = copy.deepcopy(start)
        optimizer = getattr(torch.optim, name)(module.parameters(), lr=0.01)
        train(module, optimizer, batches[:3])
        if resized:
            hl.resize(module, batches[0][0], {"0": range(4)}, optimizer, keep_inputs=slice(None))
        train(module, optimizer, batches[3:])
        found.append(module.state_dict())
    exactly(*found)


@pytest.mark.parametrize(
    "make", [partial(torch.optim.AdamW, amsgrad=True), partial(torch.optim.SGD, momentum=0.9)]
)
def test_training_goes_on_as_with_the_units_disconnected(make):
    """The optimiser's state, its groups and the scheduler must all have followed."""
    start, batches, found = mlp(nn.BatchNorm1d(4)), regression_batches(8), []
    for resized in (True, False):
        module = copy.deepcopy(start)
        groups = [
            {"params": module[:2].parameters(), "lr": 0.03},
            {"params": module[3].parameters()},
        ]
        optimizer = make(groups, lr=0.01, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        train(module, optimizer, batches[:3], schedule)
        if resized:
            hl.resize(module, batches[0][0], keep={"0": [0, 2, 3]}, optimizer=optimizer)
        else:
            module[2].register_forward_hook(lambda m, x, h: h * torch.tensor([1, 0, 1, 1]))
        train(module, optimizer, batches[3:], schedule)
        found.append(module.eval()(batches[0][0]))
    close(*found)


def test_norms_sums_and_flattening_follow():
    module, x = residual().eval(), torch.randn(2, 3, 4, 4)
    plain = copy.deepcopy(module)
    assert hl.resize(module, x, keep={"stem": [0, 2, 5], "inner": slice(3)}).tolist() == [0, 1, 2]
    assert (module.norm.num_features, module.depthwise.groups, module.head.in_features) == (
        3,
        3,
        12,
    )
    assert (module.outer.in_channels, module.outer.out_channels, module.act.num_parameters) == (
        3,
        3,
        3,
    )
    plain.inner.weight.data[:, [1, 3, 4]] = 0
    plain.outer.weight.data[3:] = 0
    plain.head.weight.data.view(2, 6, 4)[:, [1, 3, 4]] = 0
    close(module(x), plain(x))


def normed(norm):
    return lambda: used(mlp(norm()), torch.randn(5, 3))


def tokens():
    def forward(m, ids):
        h = m.table(ids) + m.positions
        return m.head(m.norm(h + m.down(m.up(m.first(h)).relu())))

    module = Lambda(
        forward,
        **{"table": nn.Embedding(9, 4), "positions": nn.Parameter(torch.randn(3, 4))},
        **{"first": nn.LayerNorm(4), "up": nn.Linear(4, 7), "down": nn.Linear(7, 4)},
        **{"norm": nn.LayerNorm(4), "head": nn.Linear(4, 2)},
    )
    return used(module, torch.ones(1, 3, dtype=torch.long))


def beside_pixels():
    def forward(m, x):
        return m.head(
            torch.cat([x.flatten(1), m.conv(x).tanh().flatten(1), torch.ones(len(x), 1)], dim=1)
        )

    return Lambda(forward, conv=nn.Conv2d(1, 4, 2), head=nn.Linear(26, 2))


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)


# (the module, its input, a layer)
NETWORKS = {
    "mlp": (mlp, (5, 3), "0"),
    "sequences": (mlp, (2, 5, 3), "0"),
    "batch norm": (normed(lambda: nn.BatchNorm1d(4)), (5, 3), "0"),
    "layer norm": (normed(lambda: nn.LayerNorm(4)), (5, 3), "0"),
    "group norm": (lambda: used(models.cnn(), torch.randn(2, 3, 8, 8)), (2, 3, 8, 8), "0"),
    "residual": (residual, (4, 3, 4, 4), "outer"),
    "flatten": (models.lenet5, (2, 1, 28, 28), "3"),
    "concatenation": (lambda: concatenating(3, 4, 5, dim=-1), (5, 3), "fc1"),
    "sequence concatenation": (lambda: concatenating(3, 4, 5, dim=2), (2, 5, 3), "fc1"),
    "flattened concatenation": (beside_pixels, (5, 1, 3, 3), "conv"),
    "tokens": (tokens, None, "table"),
    "feed-forward": (encoder, (2, 3, 4), "linear1"),
}


def network(name):
    make, shape, layer = NETWORKS[name]
    return make(), torch.randint(9, (2, 3)) if shape is None else torch.randn(shape), layer


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("training", [True, False])
def test_growing_keeps_the_function_and_the_new_units_train(name, training):
    module, x, layer = network(name)
    y = torch.randn_like(module.train(training)(x))
    train(module, optimizer := torch.optim.Adam(module.parameters(), 0.01), [(x, y)])
    before, size = module(x), hl.Layout(module).size
    hl.resize(module, x, grow={layer: 4}, optimizer=optimizer)
    close(module(x), before)
    assert hl.Layout(module).size > size and module.training == training

    weight = module.get_submodule(layer).weight
    start = weight.detach().clone()
    train(module, optimizer, [(x, y)] * 4)
    moves = (weight - start).movedim(int(name in ("residual", "tokens")), 0).flatten(1)
    assert len(moves.unique(dim=0)) > len(moves) - 3  # A ReLU may be off, but no units are twins.


@pytest.mark.parametrize("name", NETWORKS)
def test_a_checkpoint_loads_into_a_fresh_instance(name):
    module, x, layer = network(name)
    hl.resize(module, x, keep={layer: slice(0, None, 2)}, grow={layer: 4})
    fresh = hl.load_resized(NETWORKS[name][0](), module.state_dict())
    assert repr(fresh) == repr(module) != repr(NETWORKS[name][0]())
    exactly(fresh.eval()(x), module.eval()(x))


@pytest.mark.parametrize(("kept", "groups"), [([2, 3], 1), ([0, 1, 4, 5], 2), ([0, 3, 4], 3)])
def test_norms_whose_sizes_no_tensor_shows(kept, groups):
    def make():
        norms = nn.GroupNorm(3, 6), nn.LayerNorm(6, elementwise_affine=False)
        return nn.Sequential(nn.Linear(3, 6), *norms, nn.Linear(6, 2))

    module, x = make(), torch.randn(5, 3)
    hl.resize(module, x, keep={"0": kept})
    fresh = hl.load_resized(make(), module.state_dict())
    assert (fresh[1].num_groups, fresh[2].normalized_shape) == (groups, (len(kept),))
    exactly(fresh(x), module(x))


def test_inputs_and_classes_are_added():
    module, x = mlp(), torch.randn(5, 3)
    before = module(x)
    assert hl.resize(module, x, grow={"2": 3}, grow_inputs=2).tolist() == [0, 1, 2]
    close(module(torch.cat([x, torch.randn(5, 2)], 1))[:, :2], before)
    assert shapes(module[0], module[2]) == [(5, 4), (4, 5)]


@pytest.mark.parametrize("name", ["Rprop", "Adafactor"])
def test_optimisers_with_unusual_state(name):
    module, batches = mlp(), regression_batches(3)
    train(module, optimizer := getattr(torch.optim, name)(module.parameters()), batches)
    hl.resize(module, batches[0][0], keep={"0": [0, 1]}, grow={"0": 1}, optimizer=optimizer)
    train(module, optimizer, batches)
    assert module[2].weight[:, 2].all() and module[2].weight.isfinite().all()


def plain_cnn(padding, bias=True):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    layers += [nn.Conv2d(8, 8, 3, padding=padding), nn.Sigmoid(), nn.AdaptiveAvgPool2d(2)]
    return used(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2, bias)), torch.randn(4, 3, 7, 7)
    )


@pytest.mark.filterwarnings("ignore:Some masked units stay")
@pytest.mark.parametrize(
    ("make", "shape", "widths"),
    [
        (models.lenet300, (2, 784), [75, 25, 10]),
        (models.lenet5, (2, 1, 28, 28), [2, 4, 30, 21, 10]),
        (lambda: plain_cnn(0), (2, 3, 7, 7), [2, 2, 2]),
        (lambda: plain_cnn(1, bias=False), (2, 3, 7, 7), [3, 3, 2]),  # One unit carries constants.
        (lambda: concatenating(3, 8, 4), (5, 3), [2, 1, 10]),
        (normed(lambda: nn.LayerNorm(4)), (5, 3), [4, 2]),  # Empty units count in its statistics.
        (residual, (2, 3, 4, 4), None),
    ],
)
def test_a_mask_becomes_a_smaller_network(make, shape, widths):
    module = make().eval()
    mask = hl.pruning.find_mask(module, None, None, 0.75, "magnitude", pattern="units")
    masked, size = hl.pruning.apply_mask(copy.deepcopy(module), mask), hl.Layout(module).size
    hl.resize(module, torch.randn(shape), mask=mask)
    x = torch.randn(shape)
    close(module(x), masked(x))
    found = [len(m.weight) for m in module.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    assert found == widths if widths else hl.Layout(module).size < size


def test_a_target_says_that_it_is_stale():
    module, x = mlp(), torch.randn(5, 3)
    target, sets = hl.Target(module), hl.stack([module])
    hl.resize(module, x, keep={"0": [1]})
    with pytest.raises(ValueError, match="stale"):
        target(sets, x)
    close(hl.Target(module)(hl.stack([module]), x)[0], module(x))


def recurrent():
    return Lambda(lambda m, x: m.b(m.a(x))[0], a=nn.Linear(3, 4), b=nn.GRU(4, 2))


def two_layers(between, width=4):
    return lambda: Lambda(
        lambda m, x: m.b(between(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(width, 2)
    )


@pytest.mark.parametrize(
    ("make", "shape", "options", "message"),
    [
        (mlp, (5, 3), {"keep": {"1": [0]}}, "not a Linear, Conv or Embedding"),
        (mlp, (5, 3), {"keep": {"0": [4]}}, "not an index of its 4 units"),
        (mlp, (5, 3), {"keep": {"0": []}}, "no units"),
        (mlp, (5, 3), {"keep": {"0": [0]}, "grow": {"0": -1}}, "at least 0"),
        (mlp, (5, 4), {"keep": {"0": [0]}}, "does not run on its example"),
        (mlp, (3,), {"keep": {"0": [0]}}, "batch axis"),
        (mlp, (5, 3), {"keep": {"0": [0]}, "mask": {}}, "either mask"),
        (residual, (2, 3, 4, 4), {"keep": {"stem": [0, 1], "outer": [1, 2]}}, "residual sum"),
        (residual, (2, 3, 4, 4), {"grow": {"stem": 1, "outer": 2}}, "another number"),
        (models.cnn, (2, 3, 8, 8), {"keep": {"0": range(6)}}, "4 groups"),
        (models.cnn, (2, 3, 8, 8), {"grow": {"0": 3}}, "whole groups, of 4"),
        (recurrent, (2, 5, 3), {"keep": {"a": [0, 1]}}, "a GRU, which cannot be resized"),
        (two_layers(lambda h: h.view(-1, 4)), (5, 3), {"keep": {"a": [0, 1]}}, "size written"),
        (
            two_layers(lambda h: h.roll(1, 1)),
            (5, 3),
            {"keep": {"a": [0, 2]}},
            "change what reaches",
        ),
        (two_layers(lambda h: h.softmax(1)), (5, 3), {"grow": {"a": 1}}, "change what reaches"),
        (lambda: hl.freeze(mlp(), {"2.weight": 0}), (5, 3), {"keep": {"0": [0]}}, "`unfreeze`"),
    ],
)
def test_a_refusal_changes_nothing(make, shape, options, message):
    module = make()
    optimizer = torch.optim.Adam(module.parameters())
    sum(parameter.sum() for parameter in module.parameters()).backward()
    optimizer.step()
    before, state = snapshot(module), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=message):
        hl.resize(module, torch.randn(shape), optimizer=optimizer, **options)
    assert snapshot(module) == before
    exactly(optimizer.state_dict()["state"], state)


def test_a_checkpoint_of_another_class_is_refused():
    module = mlp()
    before = snapshot(module)
    with pytest.raises(ValueError, match="Only one of"):
        hl.load_resized(module, mlp(nn.LayerNorm(4)).state_dict())
    with pytest.raises(ValueError, match="No resize turns"):
        hl.load_resized(
            module, module.state_dict() | {"0.weight": torch.ones(4, 2), "2.bias": torch.ones(2, 2)}
        )
    assert snapshot(module) == before


def test_a_cycle_of_slices_is_refused_and_does_not_hang():
    def rotate(m, x):
        h = m.a(x)
        return m.b(h + torch.cat([-h[..., 2:], h[..., :2]], -1))

    module = Lambda(rotate, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    with pytest.raises(ValueError, match="relies on their order"):
        hl.resize(module, torch.randn(2, 5, 3), keep={"a": [0, 2]})


@pytest.mark.parametrize("training", [False, True])
def test_a_head_that_runs_in_train_mode_only_follows(training):
    def forward(m, x):
        h = F.dropout(m.a(x).relu(), 0.5, m.training)
        return (m.b(h), m.auxiliary(h)) if m.training else m.b(h)

    module = Lambda(forward, a=nn.Linear(3, 6), b=nn.Linear(6, 2), auxiliary=nn.Linear(6, 2))
    x, weight = torch.randn(4, 3), module.auxiliary.weight.detach().clone()
    hl.resize(module.train(training), x, keep={"a": [1, 4]})
    assert module.training == training and module.auxiliary.weight.equal(weight[:, [1, 4]])
    assert module.train()(x)[1].shape == module.eval()(x).shape == (4, 2)


def test_a_module_that_would_break_in_train_mode_is_refused():
    def forward(m, x):
        return (m.noisy if m.training else m.b)(m.a(x))

    module = Lambda(forward, a=nn.Linear(3, 6), b=nn.Linear(6, 2), noisy=nn.Linear(6, 2))
    with pytest.raises(ValueError, match="would not run in train mode"):
        hl.resize(module, torch.randn(4, 3), keep={"a": [1, 4]})
    assert module.a.out_features == 6


def test_a_tie_from_outside_is_refused():
    module, outside, x = mlp(), nn.Linear(3, 4), torch.randn(4, 3)
    outside.weight = module[0].weight
    with pytest.raises(ValueError, match="tied to a Linear outside"):
        hl.resize(module, x, keep={"0": [0, 1]})
    del outside
    target = hl.Target(module, "2")  # Its private copies hold the first layer's weight.
    target(torch.randn(2, target.layout.size), x)
    hl.resize(module, x, keep={"0": [0, 1]})
    assert module[0].out_features == 2


def test_growing_into_a_dot_product_is_refused():
    module = Lambda(lambda m, x: m.a(x) @ m.b(x).T, a=nn.Linear(3, 4), b=nn.Linear(3, 4))
    before = snapshot(module)
    with pytest.raises(ValueError, match="would change the module's output"):
        hl.resize(module, torch.randn(5, 3), grow={"a": 2})
    assert snapshot(module) == before


def test_the_width_of_a_transformer_follows():
    module, x = encoder().eval(), torch.randn(2, 3, 4)
    columns = hl.resize(module, x, keep={"linear2": [0, 1, 3]})
    assert columns.tolist() == [0, 1, 3] and module.self_attn.in_proj_weight.shape == (12, 3)
    assert module(x[..., columns]).shape == (2, 3, 3)


def test_heads_are_kept_and_grown_whole():
    module, (x,) = ATTENTION.build(), ATTENTION.inputs()
    plain = copy.deepcopy(module)
    with pytest.raises(ValueError, match="an attention head"):
        hl.resize(module, x, keep={"attention.qkv": slice(1, None)})
    with pytest.raises(ValueError, match="by 12 units at a time"):
        hl.resize(module, x, grow={"attention.qkv": 4})
    hl.resize(
        module, x, keep={"attention.qkv": torch.arange(48) % 16 >= 4}, grow={"attention.qkv": 24}
    )
    plain.attention.out.weight.data[:, :4] = 0
    assert (module.attention.h, module.attention.d, module.attention.inner) == (5, 4, 20)
    close(module(x), plain(x))


def test_a_write_into_a_slice_is_followed():
    def forward(m, x):
        steps = [m.a(step).tanh() for step in x.unbind(1)]
        out = x.new_zeros(*x.shape[:2], steps[0].shape[1])
        for t, step in enumerate(steps):
            out[:, t] = step
        return m.b(out)

    module, x = Lambda(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2)), torch.randn(2, 5, 3)
    plain = copy.deepcopy(module)
    hl.resize(module, x, keep={"a": [0, 3]})
    plain.b.weight.data[:, 1:3] = 0
    close(module(x), plain(x))


EDITS = {
    "resize": lambda module, x: hl.resize(module, x, keep={"0": [0, 2]}),
    "load_resized": lambda module, x: hl.load_resized(
        module, nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)).state_dict()
    ),
    "freeze": lambda module, x: hl.freeze(module, {"2.weight": [0]}),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_inference_mode_leaves_a_module_that_trains(edit):
    module, x = mlp(), torch.randn(5, 3)
    with torch.inference_mode():
        edit(module, x + 1)
    module(x).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_module_that_was_made_in_inference_mode_can_be_edited_there(edit):
    with torch.inference_mode():
        module, x = mlp(), torch.randn(5, 3)
        edit(module, x)
        assert module(x).shape == (5, 2)
    assert sum(parameter.numel() for parameter in module.parameters()) < 26


def test_mistakes_are_named():
    module, x = mlp(), torch.randn(5, 3)
    with pytest.raises(ValueError, match="passed as `mask=`"):
        hl.resize(module, x, {"0.weight": torch.ones(4, 3)})
    with pytest.raises(ValueError, match="does not fit the rest of its layer"):
        hl.load_resized(module, module.state_dict() | {"0.weight": torch.ones(2, 3)})


@needs_script
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        hl.resize(torch.jit.script(mlp()), torch.randn(5, 3), keep={"0": [0]})


@pytest.mark.parametrize(
    ("index", "units", "message"),
    [
        (4, [4], "an index and not a count"),
        (torch.tensor(4), [4], "an index and not a count"),
        ([1, 0, 1, 0, 1, 1], [0, 1], "only 2 of 6 units stay"),
        (torch.tensor([1, 0, 1, 0, 1, 1]), [0, 1], "convert it to bool"),
    ],
)
def test_an_index_that_looks_like_a_count_or_a_mask_is_reported(index, units, message):
    module = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2))
    expected = module[0].weight[units].detach()
    with pytest.warns(UserWarning, match=message):
        hl.resize(module, torch.randn(2, 3), keep={"0": index})
    exactly(module[0].weight, expected)


@pytest.mark.parametrize("layer", ["0", "2"])
def test_complex_weights_are_refused(layer):
    to_complex = Lambda(lambda _, x: x.to(torch.cdouble))
    module = nn.Sequential(nn.Linear(3, 4), to_complex, nn.Linear(4, 4, dtype=torch.cdouble))
    with pytest.raises(ValueError, match="'2', whose weights are complex"):
        hl.resize(module, torch.randn(2, 3), keep={layer: [0, 2]})
    assert [len(module[i].weight) for i in (0, 2)] == [4, 4]


def test_a_complex_output_is_checked_too():
    def forward(m, x):
        hidden = m.a(x).tanh()
        return m.b(hidden), torch.fft.rfft(hidden)[:, :2]

    module, x = Lambda(forward, a=nn.Linear(3, 6), b=nn.Linear(6, 2)), torch.randn(4, 3)
    expected = module(x)
    with pytest.raises(ValueError, match="would change the module's output"):
        hl.resize(module, x, grow={"a": 2})
    exactly(module(x), expected)


def test_a_complex_output_follows_the_units_before_it():
    module = Lambda(lambda m, x: torch.fft.rfft(m.body(x)), body=mlp())
    expected = module(x := torch.randn(4, 3))
    hl.resize(module, x, grow={"body.0": 2})
    assert module.body[2].in_features == 6
    close(module(x), expected)


@pytest.mark.parametrize("has_classifier", [True, False])
def test_the_width_for_a_new_classifier_follows(has_classifier):
    last = nn.Linear(24, 3 if has_classifier else 24)
    module = Lambda(lambda m, x: m.last(m.body(x).relu()), body=nn.Linear(4, 24), last=last)
    module.num_features = 24
    fresh = copy.deepcopy(module)
    hl.resize(module, torch.ones(2, 4), keep={"body": slice(10)})
    hl.load_resized(fresh, module.state_dict())
    assert module.num_features == fresh.num_features == (10 if has_classifier else 24)


def test_a_count_of_input_features_stays_though_it_equals_a_hidden_width():
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    module.num_features = module.in_features = 8
    hl.resize(module, torch.ones(2, 8), keep={"0": slice(3)})
    assert module.num_features == module.in_features == 8
