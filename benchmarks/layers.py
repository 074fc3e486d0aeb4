"""Low-rank sets, partial freezing, and networks that a mask has made smaller."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyperloss as hl
from benchmarks import measure, models


def low_rank(device: str, seconds: float, count: int = 32, tokens: int = 32) -> None:
    torch.manual_seed(0)
    layer = nn.Linear(768, 3072, device=device).requires_grad_(False)
    target, x = hl.Target(layer), torch.randn(count, tokens, 768, device=device)
    head = hl.heads.LowRank(target, 4, rank=8)
    nn.init.normal_(head.projection.weight, std=0.1)
    sets = head(torch.randn(count, 4, device=device))
    left, right = sets["weight"].factors.left, sets["weight"].factors.right
    incoming = torch.randn(count, tokens, 3072, device=device)

    def built() -> Tensor:
        return torch.baddbmm(layer.bias, x, torch.baddbmm(layer.weight, left, right).mT)

    def rows() -> Iterator[list[object]]:
        ways = {"built": built, "factored": lambda: target(sets, hl.PerSet(x))}
        passes = {
            "forward": lambda way: torch.no_grad()(lambda: [way()]),
            "forward and backward": lambda way: (
                lambda: torch.autograd.grad(way(), [left, right], incoming)
            ),
        }
        for name, wrap in passes.items():
            contenders = {key: wrap(way) for key, way in ways.items()}
            measure.check_equal(contenders)
            ms = [*measure.times(contenders, device, seconds).values()]
            mb = [measure.peak_bytes(run, device) / 1e6 for run in contenders.values()]
            yield [name, *ms, f"{ms[0] / ms[1]:.1f}x", *mb, f"1/{mb[0] / mb[1]:.0f}"]

    header = ["pass", "built ms", "factored ms", "speed", "built MB", "factored MB", "memory"]
    measure.print_table("Low-rank sets: K 32, 768x3072, rank 8, 32 tokens a set", header, rows())


def freezing(device: str, seconds: float, width: int = 2048) -> None:
    torch.manual_seed(0)
    start = models.mlp(*[width] * 4).to(device)
    x, y = torch.randn(2, 128, width, device=device)

    def stepper(part: object = None, onednn: bool = True) -> measure.Contender:
        module = copy.deepcopy(start)
        if part is not None:
            hl.freeze(module, {f"{i}.weight": part for i in (0, 2, 4)})
        optimizer = torch.optim.AdamW(module.parameters())

        def step() -> list[Tensor]:
            optimizer.zero_grad()
            with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
                F.mse_loss(module(x), y).backward()
            optimizer.step()
            return []

        return step

    def rows() -> Iterator[list[object]]:
        for share in (0.02, 0.1, 0.25, 0.5, 0.9):
            chosen = torch.randperm(width)[: round(share * width)]
            parts = [
                slice(len(chosen)),
                chosen,
                (slice(None), chosen),
                torch.rand(width, width) < share,
            ]
            contenders = {str(i): stepper(part) for i, part in enumerate([None, *parts])}
            contenders["same products"] = stepper(parts[0], onednn=False)
            plain, *others = measure.times(contenders, device, seconds / 3).values()
            yield [f"{share:.0%}", plain, *(f"{plain / ms:.2f}x" for ms in others)]

    header = [
        "frozen",
        "unfrozen ms",
        "first rows",
        "scattered rows",
        "scattered columns",
        "entries",
        "first rows, no oneDNN",
    ]
    measure.print_table("An AdamW step on three 2048-wide layers, batch 128", header, rows())


def shrinking(device: str, seconds: float) -> None:
    def rows() -> Iterator[list[object]]:
        for name, module in {
            "LeNet-300-100": models.lenet300(),
            "LeNet-5": models.lenet5(),
        }.items():
            x, module = torch.randn(256, 1, 28, 28, device=device), module.to(device)
            mask = hl.pruning.find_mask(module, None, None, 0.75, "magnitude", pattern="units")
            masked = hl.pruning.make_permanent(hl.pruning.apply_mask(copy.deepcopy(module), mask))
            hl.resize(module, x, mask=mask)
            both = {"masked": masked, "resized": module}
            contenders = {key: lambda m=m, x=x: [m(x)] for key, m in both.items()}
            with torch.no_grad():
                measure.check_equal(contenders)
                ms = [*measure.times(contenders, device, seconds / 3).values()]
            sizes = [f"{hl.Layout(m).size:,}" for m in both.values()]
            yield [name, *sizes, *ms, f"{ms[0] / ms[1]:.1f}x"]

    header = ["network", "parameters", "resized", "masked ms", "resized ms", "speed"]
    measure.print_table("Forward at batch 256, with 75% of the units pruned", header, rows())
