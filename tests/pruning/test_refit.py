"""`refit`, against least squares by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from hyperloss.pruning._refit import calibration, replay
from tests.helpers import Lambda, close, snapshot
from tests.resizing.networks import NETWORKS, by_magnitude, masked_copy, output


def refitted(module, mask, loader, **options):
    return hl.pruning.refit(copy.deepcopy(module), mask, loader, seed=0, **options)


def error(module, dense, x):
    return F.mse_loss(module(x), dense(x)).item()


def correlated(*shape, axis=-1):
    """Batches in which neighbouring features are alike."""
    return (torch.randn(shape) + 1).cumsum(axis).unbind()


def random_mask(weight):
    return torch.rand(weight.shape) < 0.6


def test_each_row_gets_the_least_squares_weights():
    module, loader = nn.Linear(6, 3), correlated(16, 256, 6)
    mask, x = {"weight": random_mask(module.weight)}, torch.cat(loader)
    fitted = refitted(module, mask, loader)
    assert not fitted.weight[~mask["weight"]].any()
    for row, kept in enumerate(mask["weight"]):
        inputs, wanted = F.pad(x[:, kept], (0, 1), value=1), module(x)[:, row, None]
        best = F.mse_loss(inputs @ torch.linalg.lstsq(inputs, wanted).solution, wanted)
        assert F.mse_loss(fitted(x)[:, row, None], wanted) <= 1.05 * best + 1e-6


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 4)


READERS = {
    "Conv1D": (conv1d, (5, 4), -1),
    "1d": (lambda: nn.Conv1d(4, 3, 4, padding="same"), (4, 9), 2),
    "2d": (lambda: nn.Conv2d(4, 3, (3, 2), (2, 1), (1, 0), (1, 2)), (4, 7, 6), 2),
    "circular": (lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"), (4, 5, 5), 2),
    "3d": (lambda: nn.Conv3d(4, 3, 2, bias=False), (4, 3, 4, 3), 2),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", READERS)
def test_an_input_that_the_others_determine_is_replaced_exactly(name):
    make, shape, axis = READERS[name]
    module, data = make(), torch.randn(9, 32, *shape)
    data.select(axis, 3).copy_(data.select(axis, 0) - 2 * data.select(axis, 1))
    kept = torch.ones_like(module.weight, dtype=torch.bool)
    kept.select(0 if name == "Conv1D" else 1, 3).fill_(False)
    fitted = refitted(module, {"weight": kept}, data[1:].unbind())
    assert not fitted.weight[~kept].any()
    assert error(fitted, module, data[0]) < 1e-5 * error(
        masked_copy(module, {"weight": kept}), module, data[0]
    )


@pytest.mark.parametrize("middle", ["nothing", "gain", "batch norm"])
def test_a_later_branch_undoes_the_error_of_an_earlier_one(middle):
    """The second branch sees the input, so it can give all that the first one has lost."""

    def forward(m, x):
        early, late = m.early(x), m.late(2 * x)
        late = (
            m.norm(late) if middle == "batch norm" else m.gain * late if middle == "gain" else late
        )
        return early + late

    layers = {"early": nn.Linear(5, 3), "late": nn.Linear(5, 3, bias=middle != "batch norm")}
    layers |= {"norm": nn.BatchNorm1d(3), "gain": nn.Parameter(torch.tensor([0.5, -2, 1]))}
    module = Lambda(forward, **layers).eval()
    module.norm.running_var.fill_(4)
    data = F.pad(torch.randn(9, 64, 4) + 1, (0, 1))
    mask = {"early.weight": torch.arange(5)[None] > 1, "late.weight": torch.arange(5)[None] < 4}
    assert error(refitted(module, mask, data[1:].unbind()), module, data[0]) < 1e-6


def test_padding_is_left_out():
    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    module, real = Tagger(2, 1), (torch.arange(10) < 4).expand(16, 10)
    tokens = torch.randn(8, 16, 10, 1)
    # The two features are equal in real tokens, and opposite in the padding.
    data = torch.cat([tokens, tokens.where(real[..., None], -tokens)], -1)
    loader = [{"x": x, "attention_mask": real.long()} for x in data]
    fitted = refitted(module, {"weight": torch.tensor([[True, False]])}, loader)
    close(fitted.weight[0, 0], module.weight.sum(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 6, 40])
def test_too_little_data_does_no_harm(rows):
    module, (x, few) = nn.Linear(64, 8), correlated(2, 512, 64)
    mask = {"weight": torch.arange(64)[None] % 2 == 0}
    fitted = refitted(module, mask, [few[:rows]])
    assert error(fitted, module, x) <= error(masked_copy(module, mask), module, x)


@pytest.mark.parametrize("name", ["gpt2", "llama", "encoder", "resnet"])
@pytest.mark.parametrize("pattern", ["2:4", "groups"])
@pytest.mark.filterwarnings("ignore:.*dense", "error:Some masked units stay")
def test_networks_come_nearer_to_the_dense_ones(name, pattern):
    network = NETWORKS[name]
    module, batches = network.build(), [network.inputs() for _ in range(33)]
    inputs = batches.pop()
    if pattern == "groups":
        mask = by_magnitude(module, inputs, 0.3)
    else:
        mask = hl.pruning.find_mask(module, None, None, None, "magnitude", pattern=pattern)
    fitted = refitted(module, mask, batches)
    errors = [
        F.mse_loss(output(each, inputs), output(module, inputs))
        for each in (fitted, masked_copy(module, mask))
    ]
    assert errors[0] < 0.8 * errors[1]
    assert all(not (fitted.get_parameter(n) * ~kept.bool()).any() for n, kept in mask.items())
    if pattern == "groups":
        expected = output(fitted, inputs)
        hl.resize(fitted, inputs, mask=mask)
        close(output(fitted, inputs), expected, rtol=1e-6, atol=1e-6)


def test_resize_does_not_multiply_gates_in_again():
    module, loader = (
        nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)),
        correlated(8, 64, 4),
    )
    mask = {"2.weight": torch.tensor([[0, 2, 0.5, 1, 0, 3]])}
    expected = hl.pruning.refit(module, mask, loader)(loader[0])
    hl.resize(module, loader[0], mask=mask)
    assert module[0].out_features == 4
    close(module(loader[0]), expected)


def test_the_readers_of_emptied_units_are_fitted_and_no_other_layer():
    layers = [nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)]
    module, loader = nn.Sequential(*layers), correlated(8, 64, 4)
    fitted = refitted(module, {"0.weight": torch.arange(8)[:, None] > 1}, loader)
    assert not fitted[2].weight.equal(module[2].weight)
    close(fitted[4].state_dict(), module[4].state_dict(), rtol=0, atol=0)


def chain(depth):
    block = lambda: Lambda(lambda m, x: x + m.net(x), net=nn.Sequential(nn.Linear(4, 4), nn.Tanh()))  # noqa: E731
    module = nn.Sequential(*(block() for _ in range(depth)))
    return module, {n: random_mask(p) for n, p in module.named_parameters() if p.ndim == 2}


@pytest.mark.parametrize("room", [1e9, 3000])
def test_finished_blocks_are_not_run_again_and_that_changes_nothing(room, monkeypatch):
    (module, mask), loader, runs = chain(12), correlated(8, 16, 4), []
    module[0].net[1].register_forward_hook(lambda *_: runs.append(1))
    make = replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda s, m, p, _=None: make(s, m, p, room))
    fitted, few = refitted(module, mask, loader), len(runs)
    monkeypatch.setattr(calibration, "cuts_for", lambda stages, *_: [replay.NO_CUT] * len(stages))
    close(refitted(module, mask, loader).state_dict(), fitted.state_dict(), rtol=0, atol=0)
    assert few < (0.4 if room > 1e6 else 0.9) * (len(runs) - few)


def test_a_forward_that_keeps_numbers_between_blocks_is_run_whole(monkeypatch):
    def forward(m, x):
        scale = 1.0
        for block in m.blocks:
            x = block(x) / scale
            scale += x.abs().max().item()
        return x

    blocks, mask = chain(5)
    module, loader = Lambda(forward, blocks=blocks), correlated(8, 16, 4)
    mask = {f"blocks.{name}": kept for name, kept in mask.items()}
    fitted = refitted(module, mask, loader)
    monkeypatch.setattr(calibration, "cuts_for", lambda stages, *_: [replay.NO_CUT] * len(stages))
    close(refitted(module, mask, loader).state_dict(), fitted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loader": []}, "gave no batches"),
        ({"loader": [torch.full((8, 4), torch.nan).double()]}, "not finite"),
        ({"loader": [torch.ones(8, 5).double()]}, "does not run"),
        ({"mask": {"other": torch.ones(1)}}, "'other'"),
        ({"effort": 0}, "effort"),
    ],
)
def test_bad_input_changes_nothing(change, message):
    module, mask = chain(2)
    before = snapshot(module)
    with pytest.raises(ValueError, match=message):
        hl.pruning.refit(module, **{"mask": mask, "loader": correlated(2, 8, 4)} | change)
    assert snapshot(module) == before
