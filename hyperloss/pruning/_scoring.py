"""`score_masks`: many masks at once, each judged by a few steps of training."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hyperloss import _torch
from hyperloss._core.errors import check_choice, listing, warn
from hyperloss._core.masks import MasksLike, maskable, read_masks
from hyperloss._distributed.digest import digest
from hyperloss._distributed.ranks import Distributed, Ranks
from hyperloss._engine import Backend, LossFn, PerSet, Ragged, structure
from hyperloss._training.batches import Batch, describe_batches, moved, read_batches
from hyperloss._training.hyperparameters import Optimizers, for_rows
from hyperloss._training.run import check_training
from hyperloss.optim import SGD
from hyperloss.pruning._limits import MOST, check_memory
from hyperloss.pruning._scorer import Scorer, describe
from hyperloss.pruning._scores import Scores

_BYTES_PER_LOSS = 32  # With its copies and its place in the ranking.


@_torch.entry_point
def score_masks(
    module: nn.Module,
    masks: MasksLike,
    loss_fn: LossFn,
    batches: Iterable[Any] = (),
    optimizer: Optimizers | None = None,
    *,
    eval_batches: Iterable[Any] | None = None,
    masking: Literal["every_step", "first_step"] = "every_step",
    first_order: bool = False,
    gradients: bool | Literal["kept"] = True,
    checkpoint: bool = False,
    snapshots: int | None = None,
    backend: Backend = "auto",
    memory_limit: float | str | None = None,
    distributed: Distributed = False,
    progress: bool = True,
) -> Scores:
    """Train the module briefly under each of K masks; report the losses and their meta-gradients.

    Each candidate starts from the module's weights times its mask, and takes one step on each
    batch but the last, which gives its loss, unless `eval_batches` do. All see the same batches and
    dropout draws. With an all-ones mask the saliency is that of ProsPr (Alizadeh et al. 2022,
    arXiv:2202.08132), and with a single batch that of SNIP. The module is not changed.

    >>> module = nn.Linear(2, 1, bias=False)
    >>> masks = {"weight": torch.tensor([[[True, False]], [[False, True]]])}
    >>> x = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    >>> batches = [(x, 3 * x[:, 1:])] * 6  # Only the second input matters.
    >>> loss_fn = hl.supervised(nn.MSELoss())
    >>> hl.pruning.score_masks(module, masks, loss_fn, batches, hl.optim.SGD(0.2)).best
    1

    Args:
        module: The network, in the train or eval mode in which it is to be judged.
        masks: name -> `[K, *shape]`, bool or float, or a list of K masks. An axis may be shorter
            than the parameter's by a whole factor; an entry then covers a block, such as a unit,
            a channel or an attention head.
        loss_fn: `loss_fn(model, *batch)`, a scalar. Any extra result is dropped.
        batches: A finite iterable, as for `unroll`. A batch with no tensor on the module's device
            is moved there.
        optimizer: One from `hyperloss.optim`. It trains every parameter that requires gradients.
            It may be left out if there are no steps.
        eval_batches: A finite iterable, such as a validation loader. Each of `batches` is then a
            step, and the final loss is the mean over these, in which all batches count equally.
        masking: "every_step" masks each gradient too, so that a candidate stays sparse. The
            meta-gradient is in the mask on the starting weights; this one counts as a constant.
            "first_step" masks only the starting weights, which then regrow.
        first_order: Give `weight * gradient of the last loss`, instead of the exact meta-gradient.
        gradients: False gives the losses only, for any number of steps in constant memory.
            "kept" gives the gradients of the entries that each mask keeps, and 0 for the others.
            As with False, a very sparse candidate then costs only what it keeps.
        checkpoint: Keep the activations of only one step, as for `Trainer`.
        snapshots: Hold the states of at most this many steps, as for `Trainer`.
        backend: As for `Target`.
        memory_limit: A bound on the working memory, beside the masks and the results.
        distributed: True, or a process group, splits the candidates over the ranks. Each gets all
            the results, so with `gradients=False` only K numbers travel.
        progress: Whether to show a progress bar once the work has lasted two seconds.
    """
    with Ranks(distributed, module).together() as ranks:
        check_choice("masking", masking, ("every_step", "first_step"))
        if isinstance(gradients, str) and gradients != "kept":
            raise ValueError(f'gradients must be True, False or "kept", but got {gradients!r}.')
        is_given, optimizer = optimizer is not None, SGD(0.0) if optimizer is None else optimizer
        check_training(loss_fn, optimizer, snapshots)
        inventory = maskable(module)
        named, count = read_masks(masks, inventory)
        scorer = Scorer(module, named, loss_fn, backend, memory_limit, is_repeatable=False)
        data = _read_all(batches, "batches")
        judged = data[-1:] if eval_batches is None else _read_all(eval_batches, "eval_batches")
        if not judged:
            argument = "batches" if eval_batches is None else "eval_batches"
            raise ValueError(f"{argument} is empty, but a batch is needed to give the loss.")
        data += judged if eval_batches is not None else []
        device = inventory.parameters[next(iter(named))].device
        sizes = [named[n].numel() * inventory.parameters[n].element_size() for n in named]
        results = sum(sizes) * bool(gradients) + _BYTES_PER_LOSS * count
        check_memory(f"The results of {count:,} masks", results, device)
        data = [batch if _reaches(batch, device) else moved(batch, device) for batch in data]
        if len(data) > len(judged) and not is_given:
            raise ValueError(
                "There are batches to train on, but no optimizer. To score the masks as they are, "
                "pass all the batches as `eval_batches`."
            )
        inputs: dict[str, Any] = {f"the mask for {name!r}": mask for name, mask in named.items()}
        inputs |= {"masking": masking, "first_order": first_order, "gradients": gradients}
        inputs |= {"the number of eval_batches": len(judged)}
        inputs |= describe(inventory, optimizer)
        ranks.agree("score_masks", lambda: digest(inputs | describe_batches(data)))
        rows = ranks.rows(count)
        local = scorer.score(
            {name: mask[rows] for name, mask in named.items()},
            data,
            for_rows(optimizer, rows, count),
            every_step=masking == "every_step",
            first_order=first_order,
            gradients=gradients,
            checkpoint=checkpoint,
            snapshots=snapshots,
            progress=progress and ranks.rank == 0,
            judged=len(judged),
        )
        losses = ranks.gather({"losses": local.losses}, count)["losses"]
        found = local.gradients and ranks.gather(local.gradients, count)
    given = masks if isinstance(masks, Mapping) else masks[0]
    scores = Scores(losses, found and {name: found[inventory.aliases[name]] for name in given})
    if scores.diverged.any():
        diverged = scores.diverged.nonzero()[:, 0].tolist()
        warn(
            f"The loss or its meta-gradient is not finite for candidates {listing(diverged)}. "
            "They are marked in `diverged`, and are never `best`.",
            RuntimeWarning,
        )
    return scores


def _reaches(batch: Batch, device: torch.device) -> bool:
    """If so, the user has placed its tensors, and may need some elsewhere, such as lengths."""
    return any(isinstance(x, Tensor) and x.device == device for x in structure.flatten(batch)[0])


def _read_all(batches: Iterable[Any], argument: str) -> list[Batch]:
    data = list(islice(read_batches(batches, argument), MOST + 1))
    if len(data) > MOST:
        raise ValueError(f"There are over {MOST:,} batches. If they never end, take the first few.")
    parts = structure.Parts(data)
    if any(isinstance(value, PerSet | Ragged) for value in (*parts.leaves, *parts.objects)):
        raise TypeError(
            "All candidates see the same batches, so these cannot hold a PerSet or Ragged."
        )
    return data
