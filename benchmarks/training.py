"""Training K models, meta-learning beside higher and TorchOpt, and very long meta-gradients."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks import jobs, measure, models, steps
from benchmarks.losses import Workload

LOSS = hl.supervised(F.cross_entropy)
WORKLOADS = {
    "MLP 16-64-64-10": Workload(lambda: models.mlp(16, 64, 64, 10), 64, (64, 16)),
    "MLP 784-128-10": Workload(lambda: models.mlp(784, 128, 10), 32, (64, 784)),
    "MLP 784-2048-2048-10": Workload(lambda: models.mlp(784, 2048, 2048, 10), 4, (64, 784)),
    "LeNet-5": Workload(models.lenet5, 8, (64, 1, 28, 28)),
}


def trainers(workload: Workload, device: str) -> dict[str, measure.Contender]:
    """Each call takes one more Adam step of the same run, and gives its losses."""
    torch.manual_seed(0)
    copies = [workload.make().to(device) for _ in range(workload.count)]
    module, x = copies[0], torch.randn(workload.input, device=device)
    y, sets = torch.randint(10, x.shape[:1], device=device), hl.stack(copies)
    run = hl.Trainer(hl.Target(module), sets, LOSS, hl.optim.Adam(1e-4))
    batched = torch.optim.Adam(sets.values(), 1e-4, fused=True)
    separate = [torch.optim.Adam(twin.parameters(), 1e-4, fused=True) for twin in copies]

    def step(optimizer: torch.optim.Optimizer, losses: Tensor) -> Tensor:
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    def loss(weights: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(functional_call(module, weights, (x,), tie_weights=False), y)

    def loop() -> list[Tensor]:
        pairs = zip(separate, copies, strict=True)
        return [torch.stack([step(optimizer, LOSS(twin, x, y)) for optimizer, twin in pairs])]

    return {
        "loop": loop,
        "vmap": lambda: [step(batched, vmap(loss)(sets))],
        "hyperloss": torch.no_grad()(lambda: [run.step(x, y)]),
    }


def speed(device: str, seconds: float) -> None:
    results = {}
    for name, workload in WORKLOADS.items():
        contenders = trainers(workload, device)
        for _ in range(3):  # Later losses show that the updates agree too.
            measure.check_equal(contenders)
        results[name] = measure.compare(contenders, device, seconds)
    measure.print_results("One Adam step of K models", results)


def _task_by_task(step: steps.MetaLearning, query_loss: Callable[..., Tensor]) -> list[Tensor]:
    step.module.zero_grad()
    losses = []
    for k in range(step.count):
        losses.append(query_loss(*([part[k] for part in b] for b in (step.support, step.query))))
        losses[-1].backward()
    return [torch.stack(losses).detach(), *(p.grad for p in step.module.parameters())]


def _with_higher(step: steps.MetaLearning, support: list[Tensor], query: list[Tensor]) -> Tensor:
    import higher

    optimizer = torch.optim.SGD(step.module.parameters(), step.lr)
    with higher.innerloop_ctx(step.module, optimizer, copy_initial_weights=False) as (model, inner):
        for _ in range(step.steps):
            inner.step(step.loss_fn(model, *support))
        return step.loss_fn(model, *query)


def _with_torchopt(step: steps.MetaLearning, support: list[Tensor], query: list[Tensor]) -> Tensor:
    import torchopt

    start = torchopt.extract_state_dict(step.module, by="reference")
    inner = torchopt.MetaSGD(step.module, step.lr)
    for _ in range(step.steps):
        inner.step(step.loss_fn(step.module, *support))
    loss = step.loss_fn(step.module, *query)
    torchopt.recover_state_dict(step.module, start)
    return loss


def _with_torchopt_and_vmap(step: steps.MetaLearning) -> list[Tensor]:
    import torchopt

    optimizer = torchopt.sgd(step.lr)

    def task_loss(weights: steps.Weights, support: list[Tensor], query: list[Tensor]) -> Tensor:
        state = optimizer.init(weights)
        for _ in range(step.steps):
            gradients = torch.func.grad(step.loss)(weights, *support)
            updates, state = optimizer.update(gradients, state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        return step.loss(weights, *query)

    losses = vmap(task_loss, (None, 0, 0))(step.start, step.support, step.query)
    return [losses.detach(), *torch.autograd.grad(losses.sum(), [*step.start.values()])]


def maml(step: steps.MetaLearning, peers: bool) -> dict[str, measure.Contender]:
    found: dict[str, measure.Contender] = {}
    if peers and find_spec("higher"):
        found["higher"] = partial(_task_by_task, step, partial(_with_higher, step))
    if peers and find_spec("torchopt"):
        found["TorchOpt"] = partial(_task_by_task, step, partial(_with_torchopt, step))
        found["TorchOpt, vmap"] = partial(_with_torchopt_and_vmap, step)
    ours = partial(step.hyperloss, hl.Target(step.module))
    return {"vmap": step.vmap_autograd, **measure.working(found), "hyperloss": ours}


ANIL_BODIES = {
    "ANIL, MLP 784-256-64": (lambda: models.mlp(784, 256, 64).append(nn.ReLU()), 16, (784,)),
    "ANIL, LeNet-5": (lambda: models.lenet5()[:-1], 8, (1, 28, 28)),
}


def anil(
    make_body: Callable[[], nn.Module], count: int, shape: tuple[int, ...], device: str
) -> dict[str, measure.Contender]:
    """Five exact steps of a linear head on 25 samples a task, and every parameter's gradient."""
    torch.manual_seed(0)
    body, x = make_body().to(device), torch.randn(2, count, 25, *shape, device=device)
    head = nn.Linear(body(x[0, 0]).shape[-1], 5, device=device)
    module, y = nn.Sequential(body, head), torch.randint(5, x.shape[:3], device=device)
    target, (support, query) = hl.Target(module, head), zip(x, y, strict=True)

    def finish(losses: Tensor) -> list[Tensor]:
        return [losses.detach(), *torch.autograd.grad(losses.sum(), [*module.parameters()])]

    def by_hand() -> list[Tensor]:
        """The body runs once for all tasks, and once for all steps."""
        features = body(x.flatten(0, 2)).unflatten(0, x.shape[:3]).unbind()
        weights = [p.expand(count, *p.shape) for p in head.parameters()]
        losses = vmap(lambda w, b, h, y: F.cross_entropy(F.linear(h, w, b), y))
        for _ in range(5):
            total = losses(*weights, features[0], y[0]).sum()
            gradients = torch.autograd.grad(total, weights, create_graph=True)
            weights = [w.add(g, alpha=-0.1) for w, g in zip(weights, gradients, strict=True)]
        return finish(losses(*weights, features[1], y[1]))

    def ours() -> list[Tensor]:
        batches, start = [[*map(hl.PerSet, support)]] * 5, hl.repeat(target, count)
        sets = hl.unroll(target, start, LOSS, batches, hl.optim.SGD(0.1))
        return finish(target.loss(sets, LOSS, *map(hl.PerSet, query)))

    return {"vmap": by_hand, "hyperloss": ours}


def meta_learning(device: str, seconds: float, peers: bool) -> None:
    names = "maml", "meta-field", "few-shot"
    rows = {name: maml(jobs.make(name, device), peers) for name in names}
    rows |= {name: anil(*options, device) for name, options in ANIL_BODIES.items()}
    results = {
        name: measure.compare(each, device, seconds, max(jobs.TOLERANCES.get(name, 0), 1e-2))
        for name, each in rows.items()
    }
    measure.print_results("Meta-learning", results)


def _reverse(device: str, count: int, snapshots: int) -> list[object]:
    torch.manual_seed(0)
    target = hl.Target(models.mlp(784, 128, 10).to(device))
    x, y = torch.randn(100, 64, 784, device=device), torch.randint(10, (100, 64), device=device)
    batches = [(x[i % 100], y[i % 100]) for i in range(count)]
    lr = torch.full((4,), 1e-3, device=device, requires_grad=True)
    with_data = measure.peak_resident_mb()

    def seconds(batches: list[tuple[Tensor, Tensor]], grad: bool) -> float:
        start = time.perf_counter()
        with torch.set_grad_enabled(grad):
            arguments = target, hl.repeat(target, 4), LOSS, batches, hl.optim.Adam(lr)
            loss = target.loss(hl.unroll(*arguments, snapshots=snapshots), LOSS, x[0], y[0]).sum()
        if grad:
            loss.backward()
        loss.item()
        return time.perf_counter() - start

    seconds(batches[:3], False), seconds(batches[:3], True)
    rounds = torch.tensor([[seconds(batches, grad) for grad in (False, True)] for _ in range(3)])
    plain, whole = rounds.median(0).values.tolist()
    return [
        snapshots,
        plain,
        whole,
        f"{whole / plain:.1f}x",
        measure.peak_resident_mb() - with_data,
    ]


def snapshots(device: str, count: int = 2000) -> None:
    context = multiprocessing.get_context("forkserver")  # Its child starts with a small peak.

    def row(limit: int) -> list[object]:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_reverse, device, count, limit).result()

    measure.print_table(
        f"The meta-gradient through {count:,} Adam steps of an MLP 784-128-10, K 4, batch 64",
        ["snapshots", "seconds under no_grad", "seconds with the gradient", "ratio", "peak MB"],
        map(row, (8, 16, 32)),
    )
