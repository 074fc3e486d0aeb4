"""Our objects as users put them into their own `torch.save` files, and how to use each.

`python -m tests.saved.objects PATH` saves them, with their results, as this checkout has them.
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl

SHAPE = (4, 3)


def mlp():
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).eval()


def make():
    x = torch.randn(SHAPE)
    target = hl.Target(mlp(), memory_limit="1GB")
    sets = torch.randn(2, target.layout.size)
    target(sets, x)  # A Target that has been used.
    history = hl.History(mlp(), 2)
    history.push()
    frozen, masked, resized = mlp(), mlp(), mlp()
    hl.freeze(frozen, {"0.weight": [0, 2], "3.weight": torch.rand(2, 6) < 0.5})
    masks = {"0.weight": torch.rand(2, 6, 3) < 0.5}
    hl.pruning.apply_mask(masked, {"0.weight": masks["0.weight"][0]})
    hl.resize(resized, x, keep={"0": [0, 2, 5]})
    loss_fn, optimizer = hl.supervised(F.mse_loss), hl.optim.Adam(0.1)
    batches = [(x, x[:, :2])] * 2
    return {
        "x": x,
        "sets": sets,
        "target": target,
        "layout": hl.Layout(mlp(), "0"),
        "loss_fn": loss_fn,
        "per_set": hl.PerSet(torch.randn(2, *SHAPE)),
        "optimizer": optimizer,
        "scores": hl.pruning.score_masks(mlp(), masks, loss_fn, batches, optimizer),
        "history": history,
        "heads": [
            hl.heads.Dense(target, 3),
            hl.heads.Chunked(target, 3, chunk_size=8),
            hl.heads.LowRank(target, 3, rank=1),
            hl.heads.MagnitudeInvariant(),
        ],
        "gaussian": hl.heads.Gaussian(target),
        "modules": [frozen, masked, resized],
        "since 0.3": make_newer(x),
    }


def make_newer(x):
    members = [nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU(slope)) for slope in (0.1, 0.2)]
    target, sets, loss_fn = hl.Target(members[0]), hl.stack(members), hl.supervised(F.mse_loss)
    optimizer = {"*.weight": hl.optim.Muon(ns_dtype=None), "*": hl.optim.Adam(eps_root=1e-6)}
    run = hl.Trainer(target, sets, loss_fn, optimizer, seeds=[1, 2])
    with torch.no_grad():
        run.keep_best(run.step(x, x[:, :2], active=[True, False]))

    def losses(model, x):
        return model(x).square().sum(1)

    job = members[0], losses, x, [range(4)], hl.optim.SGD(0.1), losses, x
    return {
        "target": target,
        "sets": sets,
        "ragged": hl.Ragged([x, x[:2]]),
        "run": run,
        "heads": [hl.heads.SharedLowRank(target, 3, rank=1, hidden=4), hl.heads.FiLM(target, 3)],
        "check": hl.pruning.score_examples(*job, check=3)[1],
        "groups": hl.pruning.shrink(mlp(), [torch.randn(64, 3)], 0.5),
    }


def use_newer(saved, x):
    run = copy.deepcopy(saved["run"])
    return [
        [*saved["target"](saved["sets"], saved["ragged"])],
        [run.step(x, x[:, :2]), dict(run.sets), run.best],
        [{name: 1 * value for name, value in head(x).items()} for head in saved["heads"]],
        [saved["check"].correlations, saved["groups"].flops],
    ]


def use(saved):
    x, sets, target, loss_fn = (saved[key] for key in ("x", "sets", "target", "loss_fn"))
    emitted = [head(x) for head in saved["heads"]]
    with torch.no_grad():
        return [
            target.loss(sets, loss_fn, saved["per_set"], x[:, :2]),
            hl.unroll(target, sets, loss_fn, [(x, x[:, :2])] * 2, saved["optimizer"]),
            saved["layout"].unflatten(sets[:, :24]),
            saved["scores"].saliency,
            saved["history"].backward(loss_fn, x, x[:, :2]),
            [{n: 1 * v for n, v in e.items()} if isinstance(e, dict) else 1 * e for e in emitted],
            saved["gaussian"]().mean.detach(),
            [module(x) for module in saved["modules"]],
            *(use_newer(saved["since 0.3"], x) if "since 0.3" in saved else ()),
        ]


if __name__ == "__main__":
    torch.manual_seed(0)
    objects = make()
    torch.save({"objects": objects, "results": use(objects)}, sys.argv[1])
