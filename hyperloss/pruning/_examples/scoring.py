"""`score_examples`: how much each training example raises or lowers each query."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import Backend, LossFn, check_function
from hyperloss._io.progress import Part, progress_bar
from hyperloss._training.batches import describe_batches
from hyperloss._training.hyperparameters import Optimizers, count_of
from hyperloss._training.run import check_training
from hyperloss.pruning._calls import device_of, seeded
from hyperloss.pruning._examples.checking import ExampleCheck, check_scores, random_subsets
from hyperloss.pruning._examples.functions import WeightedLoss
from hyperloss.pruning._examples.inputs import Table, read_candidates, read_order
from hyperloss.pruning._examples.training import Training
from hyperloss.pruning._limits import check_memory, check_size
from hyperloss.pruning._scorer import Scorer, describe

_SUBSETS = 48


@_torch.entry_point
def score_examples(
    module: nn.Module,
    loss_fn: LossFn,
    data: Any,
    order: Iterable[Any],
    optimizer: Optimizers,
    measure: LossFn,
    queries: Any,
    keep: float = 0.5,
    masks: int | Tensor = 8,
    seed: int | None = None,
    *,
    check: bool | int = False,
    snapshots: int | None = None,
    backend: Backend = "auto",
    memory_limit: float | str | None = None,
    distributed: Distributed = False,
    progress: bool = True,
) -> Tensor | tuple[Tensor, ExampleCheck]:
    """For each of Q queries, how much each of N training examples raises or lowers its measure.

    Each example has a weight, and a step's loss is the mean over its rows of weight times loss. The
    module is trained from its present parameters under several random masks of such weights. A
    score is the derivative of a query's measure after training in an example's weight, averaged
    over the masks. The module is not changed.

    >>> module = nn.Linear(1, 1, bias=False)
    >>> x, y = torch.ones(4, 1), torch.tensor([[9.0], [9.0], [9.0], [-9.0]])
    >>> def losses(model, x, y):
    ...     return (model(x) - y).square()
    >>> order, query = [torch.arange(4)] * 3, (x[:1], y[:1])
    >>> scores = hl.pruning.score_examples(
    ...     module, losses, (x, y), order, hl.optim.SGD(0.1), losses, query
    ... )
    >>> scores > 0  # Only the last example raises the query's loss.
    tensor([[False, False, False,  True]])

    Args:
        module: The network before training. It is trained in its present mode, and measured in
            eval mode.
        loss_fn: `loss_fn(model, *rows)`, a loss for each row of a batch.
        data: A tuple of tensors with N rows each, or a `TensorDataset`. A dict of tensors is
            passed to `loss_fn` as one argument.
        order: The row indices of each step, such as `torch.randperm(N).split(32)`.
        optimizer: One from `hyperloss.optim`. It trains every parameter that requires gradients.
        measure: `measure(model, *query)`, one number, such as a loss or a margin. It gets a query
            as a batch of one row, so `loss_fn` will do. One that only takes a bare row gets that.
        queries: As `data`, with Q rows.
        keep: The share of the examples that each mask keeps. The scores are best at predicting
            subsets of this size. At 1 there is a single run, on all the examples.
        masks: How many masks to draw, or `[K, N]` weights of your own. A drawn mask gives the
            examples that it drops a weight of 0 under SGD, and of 0.1 under other optimisers.
        seed: Makes the masks and any dropout repeatable, and leaves torch's random state as it was.
        check: Whether to compare the scores with retraining on 48 further random subsets, or else
            on how many.
        snapshots: Hold the states of at most this many steps. By default it is as many as fit.
        backend: As for `Target`.
        memory_limit: A bound on the working memory, beside the data and the scores.
        distributed: True, or a process group, splits the masks or the queries over the ranks.
        progress: Whether to show a progress bar once the work has lasted two seconds.

    Returns:
        The `[Q, N]` scores. With `check`, a pair of those and an `ExampleCheck`.
    """
    with Ranks(distributed, module).together() as ranks, torch.enable_grad():
        check_training(loss_fn, optimizer, snapshots)
        check_function(measure, "measure")
        if count_of(optimizer) > 1:
            raise ValueError("All masks share one optimizer, so it cannot have a value for each.")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError("There is nothing to train: no parameter requires gradients.")
        if retrainings := _SUBSETS if check is True else check:
            check_size("check", retrainings, 3)
        scorer = Scorer(module, (), WeightedLoss(loss_fn), backend, memory_limit)
        device = device_of(module)
        data, queries = Table(data, "data", device), Table(queries, "queries", device)
        shape = len(queries), len(data)
        check_memory(f"Scores for {shape[0]:,} queries", 8 * shape[0] * shape[1], device)
        with seeded(seed, device):
            steps = read_order(order, len(data))
            inputs = describe(scorer.inventory, optimizer) | {"order": torch.cat(steps)}
            inputs |= {"keep": keep, "masks": masks, "check": check, "steps": len(steps)}
            inputs |= describe_batches([data.tensors, queries.tensors])
            ranks.agree("score_examples", lambda: digest(inputs))
            candidates = read_candidates(masks, keep, len(data), optimizer)
            training = Training(scorer, data, steps, optimizer, measure, queries)
            subsets = random_subsets(retrainings, keep, len(data)) if check else None
            # A meta-gradient takes about three times as long as training.
            work = retrainings / (retrainings + 3 * len(candidates) * len(queries))
            with progress_bar("scoring examples", 1, progress and ranks.rank == 0) as bar:
                scores = _mean_slopes(training, candidates, snapshots, ranks, Part(bar, 1 - work))
                if subsets is None:
                    return scores
                return scores, check_scores(training, scores, subsets, ranks, Part(bar, work))


def _mean_slopes(
    training: Training, masks: Tensor, snapshots: int | None, ranks: Ranks, bar: Any
) -> Tensor:
    candidates, queries = range(len(masks)), range(len(training.queries))
    dtype = torch.promote_types(training.like.dtype, torch.float32)
    scores = training.like.new_zeros(len(queries), len(training.data), dtype=dtype)
    if len(candidates) % ranks.size == 0 or len(candidates) > len(queries):
        candidates = ranks.share(len(candidates))
    else:
        queries = ranks.share(len(queries))
    for tile in (tiles := training.tiles(candidates, queries, snapshots) if queries else []):
        training.add_slopes(scores, masks, tile, Part(bar, 1 / len(tiles)))
    scores = ranks.add({"scores": scores})["scores"] if ranks.size > 1 else scores
    if not scores.isfinite().all():
        raise ValueError(
            "The meta-gradient is not finite, though training is. Training is then chaotic, or "
            "the loss has no finite second derivative. Try a lower learning rate."
        )
    return scores.div_(len(masks))
