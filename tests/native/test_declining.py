import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from tests.helpers import Lambda, close, needs_native, random_sets

pytestmark = needs_native


class Surrogate(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda h: h.relu())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda h: h.cummax(0).values, "no kernel for aten.cummax"),
        (lambda h: h.polygamma(2), "no kernel for aten.polygamma.default with these arguments"),
        (lambda h: h.float().sin(), "mixes float32 and float64"),
        (lambda h: h.bfloat16().sin(), "no kernels for torch.bfloat16"),
        (lambda h: h[:0] + 1, "empty tensors"),
        (lambda h: h.flatten().clone().as_strided((2,), (3,)), "as_strided"),
        (Surrogate.apply, "a backward of its own"),
    ],
)
def test_explain_names_the_cause_and_the_general_path_runs(after, reason):
    module = Lambda(lambda m, x: after(m.fc(x)), fc=nn.Linear(3, 2))
    target, sets, x = hl.Target(module), random_sets(module), torch.randn(4, 3)
    assert reason in target.explain(sets, x).partition("native:   not used, because")[2]
    close(target(sets, x), hl.Target(module, backend="loop")(sets, x))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda h: torch.distributions.Gamma(h.exp(), 1.0).rsample(), "gradient of a gamma"),
        (lambda h: h[torch.randperm(len(h))], "`randperm`"),
    ],
)
def test_explain_names_a_draw_that_it_cannot_make(draw, cause):
    target, x = hl.Target(module := nn.Linear(3, 2)), torch.randn(4, 3)
    reason = target.explain(random_sets(module), lambda m, x: draw(m(x)), x)
    assert cause in reason and "test_declining.py" in reason


@pytest.mark.parametrize(
    ("select", "width", "options", "reason"),
    [
        ("0", 512, {}, "better multiplied once"),
        (None, 3000, {}, "matrices are too large"),
        (None, 512, {"memory_limit": "20kB"}, "half of `memory_limit`"),
    ],
)
def test_work_that_torch_does_better(select, width, options, reason):
    module = nn.Sequential(nn.Linear(2, width), nn.Linear(width, width))
    target = hl.Target(module, select, **options)
    assert reason in target.explain(random_sets(module, 2, select), torch.randn(8, 2))


def test_one_large_set_is_left_to_torchs_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    module, x = nn.Conv2d(64, 64, 3), torch.randn(32, 64, 16, 16)  # Threads cannot share this.
    target = hl.Target(module)
    assert "too few sets" in target.explain(random_sets(module, 1), x)
    assert "runs:     native" in target.explain(random_sets(module, 2), x)


@pytest.mark.parametrize(
    ("code", "cause", "remedy"),
    [
        (lambda h: torch.fft.fft(h).real, "no kernel for aten._fft", "other operators"),
        (lambda h: h.bfloat16().sin(), "no kernels for torch.bfloat16", "Use float32"),
        (lambda h: h * h.sum().item(), "reads the value of a tensor", "Keep it a tensor"),
        (lambda h: h if h.sum() > 0 else -h, "differs between sets", "torch.where"),
    ],
)
def test_explain_names_the_users_line_and_a_remedy(code, cause, remedy):
    module = Lambda(lambda m, x: code(m.fc(x)), fc=nn.Linear(3, 2))
    text = hl.Target(module).explain(random_sets(module), torch.randn(4, 3))
    before, _, after = text.partition("native: ")[2].partition(f"{__file__}:")
    assert cause in before and remedy in after
    assert after.startswith(f"{code.__code__.co_firstlineno} (`(lambda h:")


def test_a_gradient_is_scaled_by_frequency_when_the_lookup_itself_is_unused():
    def table_gradient(m, ids):
        _, vjp = torch.func.vjp(
            lambda table: F.embedding(ids, table, scale_grad_by_freq=True), m.table
        )
        return vjp(m.rows)[0]

    table, rows = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.randn(4, 2))
    module = Lambda(table_gradient, table=table, rows=rows)
    sets = random_sets(module)
    expected = torch.stack([sets["rows"][:, :3].mean(1), sets["rows"][:, 3]], 1)
    with torch.no_grad():
        close(hl.Target(module)(sets, torch.tensor([0, 0, 0, 1])), expected.detach())
