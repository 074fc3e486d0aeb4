"""After an error, or Ctrl-C at any moment, torch is as it was and the Target still works."""

import gc
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import hyperloss as hl
from tests.helpers import close, copies_of, mlp, mse, random_sets

pytestmark = pytest.mark.cpu_only  # A default device is a function mode too.


def torch_state():
    x = torch.ones(2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):  # Raises if disabled.
        works = (x @ x).requires_grad, (x @ x).dtype, x.view(2)._is_view()
    return (
        works,
        sys.gettrace(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.overrides._get_current_function_mode_stack(),
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        is_in_torch_dispatch_mode(),
        torch._C._is_torch_function_enabled(),
        torch._C._functorch.get_interpreter_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
    )


def interrupted(job, moment):
    """Run `job`, with Ctrl-C at that call or return of a Python function. Gives their number."""
    events = 0

    def profile(frame, event, argument):
        nonlocal events
        # Python itself drops an exception that is raised while a generator is being closed.
        if event in ("call", "c_return") and not frame.f_code.co_flags & 0x20:
            events += 1
            if events == moment:
                raise KeyboardInterrupt

    gc.disable()
    sys.setprofile(profile)
    try:
        job()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("backend", ["auto", "replay", "vmap", "loop"])
@pytest.mark.parametrize(
    ("earlier", "trials"),  # After two earlier calls, the guards are made.
    [
        (4, 40),
        (0, 8),
        (2, 8),
        pytest.param(4, 1500, marks=pytest.mark.slow),
        pytest.param(0, 150, marks=pytest.mark.slow),
        pytest.param(2, 150, marks=pytest.mark.slow),
    ],
)
def test_an_interrupt_at_any_moment(backend, earlier, trials):
    module, x, y = mlp(), torch.randn(5, 3), torch.randn(5, 2)
    sets, before, raised = random_sets(module), torch_state(), 0
    expected = torch.stack([mse(twin, x, y) for twin in copies_of(module, sets)])

    def job():
        torch.autograd.grad(target.loss(sets, mse, x, y).sum(), [*sets.values()])

    for _ in range(2):
        target = hl.Target(module, backend=backend)
        events = [interrupted(job, None) for _ in range(5)][earlier]
    for moment in random.Random(0).sample(range(1, events), min(trials, events - 1)):
        if earlier < 4:
            target = hl.Target(module, backend=backend)
            for _ in range(earlier):
                job()
        try:
            interrupted(job, moment)
        except KeyboardInterrupt:
            raised += 1
            assert torch_state() == before, moment
        assert torch_state() == before, moment  # The traceback has been freed since.
        close(target.loss(sets, mse, x, y), expected)
    assert raised > 0.8 * min(trials, events)


def read_under_no_grad(y):
    with torch.no_grad():
        return y.abs().max().item()


def read_between_switches(y):
    torch.set_grad_enabled(False)
    largest = y.abs().max().item()
    torch.set_grad_enabled(True)
    return largest


def read_in_inference_mode(y):
    with torch.inference_mode():
        return y.abs().max().item()


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize(
    "read", [read_under_no_grad, read_between_switches, read_in_inference_mode]
)
def test_code_that_is_stopped_half_way_leaves_gradients_on(read):
    def loss_fn(model, x):
        y = model(x)
        return y.square().mean() / read(y)

    module, x, before = nn.Linear(3, 2), torch.randn(4, 3), torch_state()
    sets = random_sets(module)
    losses = hl.Target(module).loss(sets, loss_fn, x)
    assert torch_state() == before
    copies = copies_of(module, sets)
    expected = [torch.autograd.grad(loss_fn(twin, x), twin.weight)[0] for twin in copies]
    close(torch.autograd.grad(losses.sum(), sets["weight"])[0], torch.stack(expected))


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
def test_a_call_from_the_handler_of_an_earlier_interrupt():
    module = nn.Linear(3, 2)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        found = hl.Target(module).map(random_sets(module), lambda m: m.bias[0].item() * m.bias)
    assert found.shape == (3, 2)
