"""`unroll`: training K sets at once, differentiably."""

from collections.abc import Iterable
from operator import length_hint
from typing import Any

from torch import Tensor

from hyperloss import _torch
from hyperloss._core.masks import MasksLike
from hyperloss._core.sets import SetsLike
from hyperloss._distributed.ranks import Distributed
from hyperloss._engine import LossFn, Seed, Target, evaluator_of
from hyperloss._training.batches import read_batches
from hyperloss._training.hyperparameters import Optimizers
from hyperloss._training.run import Options
from hyperloss._training.starting import start_run
from hyperloss._training.user_update import Transform


@_torch.entry_point
def unroll(
    target: Target,
    sets: SetsLike,
    loss_fn: LossFn,
    batches: Iterable[Any],
    optimizer: Optimizers,
    *,
    masks: MasksLike | None = None,
    first_order: bool = False,
    checkpoint: bool = False,
    clip_norm: float | Tensor | None = None,
    transform: Transform | None = None,
    snapshots: int | None = None,
    distributed: Distributed = False,
    factors: bool = True,
) -> dict[str, Tensor]:
    """Train all K sets, one optimiser step a batch, and return the trained sets.

    The result is differentiable, exactly, in everything that it depends on: the starting sets,
    shared parameters, batches and hyper-parameters. Under `torch.no_grad()` this is plain training
    of K models, in constant memory. `sets` is left as it is; its buffers come back updated, and no
    gradient flows through them.

    >>> target = hl.Target(nn.Linear(1, 1, bias=False))
    >>> loss_fn = hl.supervised(F.mse_loss)
    >>> batch = (torch.ones(1), torch.ones(1))
    >>> optimizer = hl.optim.SGD(lr=torch.tensor([0.1, 0.5]))
    >>> hl.unroll(target, torch.zeros(2, 1), loss_fn, [batch], optimizer)
    {'weight': tensor([[[0.2000]],
    <BLANKLINE>
            [[1.0000]]])}

    The arguments are those of `Trainer`, and:

    Args:
        batches: Any iterable. A batch that is not a tuple or list is passed as one argument.
            Mark tensors with `PerSet` or `Ragged` to give each set its own data.
        distributed: As for `Trainer`, but off unless it is given here.
        factors: Whether a factored weight has its factors trained, as in `Trainer`, or is built
            and trained whole.
    """
    expected = length_hint(batches) if snapshots else 0
    options = Options(first_order, checkpoint, snapshots, clip_norm, transform, expected)
    evaluator = evaluator_of(target, "unroll")
    run = start_run(evaluator, sets, loss_fn, optimizer, masks, options, distributed, factors)
    given = run.state.weights.keys() | run.state.buffers.keys()
    with run.members.ranks.together():
        if type(batches) in (list, tuple):  # None of the user's code runs between the steps.
            if run.setup.memo is not None:
                run.setup.memo.is_exposed = False
            known = list(read_batches(batches, "batches"))
            run.train(known, [Seed() for _ in known])
        else:
            for batch in read_batches(batches, "batches"):
                run.step(batch, Seed())
        return run.assembled(
            run.members.gather({n: t for n, t in run.sets().items() if n in given})
        )
