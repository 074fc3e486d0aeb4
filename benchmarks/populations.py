"""Jobs whose members differ, against a loop over separate modules; and per-example gradients.

python -m benchmarks.populations

Its table is in docs/benchmarks.md. Opacus comes with `pip install ".[peers]"`.
"""

import copy
import random
import warnings
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import measure

K, loss_fn = 16, hl.supervised(F.cross_entropy)


def mlp(width, *middle):
    layers = nn.Linear(32, width), *middle, nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10))


def data(count):
    return torch.randn(count, 32), torch.randint(10, (count,))


def adam(module):
    return [torch.optim.Adam(module.parameters(), fused=True)]


def muon(module):
    matrices, others = ([p for p in module.parameters() if p.ndim == n] for n in (2, 1))
    return [torch.optim.Muon(matrices), torch.optim.Adam(others, fused=True)]


def training(modules, batches, optimizer=None, by_hand=adam, active=None):
    """A step of all members. `batches(i)` gives step i's one batch, or a list with one for each."""
    target, sets = hl.Target(copy.deepcopy(modules[0])), hl.stack(modules)
    run = hl.Trainer(target, sets, loss_fn, optimizer or hl.optim.Adam())
    members, count = [(module, by_hand(module)) for module in modules], iter(range(10**9))
    rows = [k for k in range(K) if active is None or active[k]]

    def loop():
        batch, losses = batches(next(count)), []
        for k in rows:
            module, optimizers = members[k]
            module.zero_grad()
            losses.append(loss_fn(module, *(batch[k] if isinstance(batch, list) else batch)))
            losses[-1].backward()
            for each in optimizers:
                each.step()
        return [torch.stack(losses)]

    @torch.no_grad()
    def ours():
        batch = batches(run.steps)
        batch = map(hl.Ragged, zip(*batch, strict=True)) if isinstance(batch, list) else batch
        losses = run.step(*batch, active=active)
        return [losses if active is None else losses[active]]

    return {"loop" if active is None else "a loop over those": loop}, ours


def slopes(width):
    batch = data(64)
    return training([mlp(width, nn.LeakyReLU(k / K)) for k in range(K)], lambda i: batch)


def few_active(width):
    batch = data(64)
    return training([mlp(width) for _ in range(K)], lambda i: batch, active=torch.arange(K) < 4)


def with_muon(width):
    batch, optimizer = data(64), {"*.weight": hl.optim.Muon(), "*": hl.optim.Adam()}
    return training([mlp(width) for _ in range(K)], lambda i: batch, optimizer, muon)


def ragged(width, are_new=False):
    x, y = data(2000)

    def batches(i):
        sizes = random.Random(i * are_new).sample(range(20, 2000 if are_new else 200), K)
        return [(x[:size], y[:size]) for size in sizes]

    return training([mlp(width, nn.BatchNorm1d(width)) for _ in range(K)], batches)


def heads(width):
    module, batch = mlp(width), data(64)
    modules, trunk = [mlp(width) for _ in range(K)], copy.deepcopy(module[:-1])
    own, shared = hl.stack(modules, "4"), adam(module[:-1])[0]
    run = hl.Trainer(hl.Target(module, "4"), own, loss_fn, hl.optim.Adam(), shared=shared)
    (optimizer,) = adam(nn.ModuleList([trunk, *(each[-1] for each in modules)]))

    def loop():
        optimizer.zero_grad()
        features = trunk(batch[0])
        losses = torch.stack([loss_fn(each[-1], features, batch[1]) for each in modules])
        losses.sum().backward()  # Adam does not mind the scale of the trunk's gradient.
        optimizer.step()
        return [losses]

    return {"one trunk, and a loop over the heads": loop}, lambda: [run.step(*batch)]


def per_example(width):
    module, (x, y) = mlp(width), data(64)
    target, parameters = hl.Target(module), dict(module.named_parameters())

    def ours():
        sets = hl.repeat(target, len(x))
        losses = target.loss(sets, loss_fn, hl.PerSet(x[:, None]), hl.PerSet(y[:, None]))
        return torch.autograd.grad(losses.sum(), list(sets.values()))

    def one_loss(values, x, y):
        return F.cross_entropy(torch.func.functional_call(module, values, x[None]), y[None])

    def with_vmap():
        values = {name: parameter.detach() for name, parameter in parameters.items()}
        return [*torch.vmap(torch.func.grad(one_loss), (None, 0, 0))(values, x, y).values()]

    if not find_spec("opacus"):
        return {"vmap(grad)": with_vmap}, ours
    from opacus import GradSampleModule

    wrapped = GradSampleModule(copy.deepcopy(module), loss_reduction="sum")

    def with_opacus():
        wrapped.zero_grad(set_to_none=True)
        F.cross_entropy(wrapped(x), y, reduction="sum").backward()
        return [parameter.grad_sample for parameter in wrapped.parameters()]

    return {"Opacus": with_opacus, "vmap(grad)": with_vmap}, ours


JOBS = {
    "a slope for each member": slopes,
    "4 members active": few_active,
    "Muon": with_muon,
    "`Ragged`, 20 to 200 rows, the same at each step": ragged,
    "`Ragged`, 20 to 2,000 rows, new at each step": lambda width: ragged(width, are_new=True),
    "heads on a `shared` trunk": heads,
    "gradients of 64 examples": per_example,
}


def speeds(job, width):
    plain, ours = job(width)
    contenders = plain | {"hyperloss": ours}
    for _ in range(3):
        measure.check_equal(contenders)
    for _ in range(60):  # Some shapes are recorded only once they have come 32 times.
        ours()
    times = measure.times(contenders, "cpu", seconds=3)
    return {name: measure.Ratio(times[name] / times["hyperloss"]) for name in plain}


def main():
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Full backward hook is firing")  # From Opacus.
    rows = []
    for label, job in JOBS.items():
        narrow, wide = speeds(job, 32), speeds(job, 256)
        rows += [[label, name, narrow[name], wide[name]] for name in narrow]
    measure.print_table("Speed over", ["job", "against", "width 32", "width 256"], rows)


if __name__ == "__main__":
    main()
