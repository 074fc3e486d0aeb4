"""Criteria that need no training. Each scores the weights under K masks; higher means keep."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperloss._core import numerics
from hyperloss._core.errors import listing
from hyperloss._core.inventory import Inventory, copy_module
from hyperloss._core.masks import Mask, maskable, pruned_names
from hyperloss._core.sets import resolve_names
from hyperloss._editing.resize.example import tensors_in
from hyperloss._engine import LossFn, Target, differentiate, without_extra
from hyperloss.pruning._applying import make_permanent
from hyperloss.pruning._patterns import as_float
from hyperloss.pruning._problem import Method, Problem
from hyperloss.pruning._top_mask import check_shapes

Score = Callable[[Mask], Mask]
UserCriterion = Callable[[nn.Module, Any, Any], Mapping[str, Tensor]]

_GRASP_TEMPERATURE = 200


class ByCriterion(Method):
    """In round k of n, keeps the highest scores at density ** (k / n).

    Args:
        regrow: Whether a pruned weight may return.
    """

    def __init__(self, prepare: Callable[[Problem], Score], regrow: bool, problem: Problem) -> None:
        super().__init__(problem)
        self._score, self._regrow = prepare(replace(problem, optimizer=self.optimizer)), regrow

    def advance(self, done: int) -> None:
        self.masks = self.prune(self._score(self.masks), done / self.rounds, self._regrow)


def magnitude(problem: Problem) -> Score:
    weights = problem.scorer.weights
    return lambda masks: {name: weights[name].abs().expand_as(m) for name, m in masks.items()}


def random(problem: Problem) -> Score:
    # Only the CPU's generator is shared between ranks and kept in a checkpoint.
    noise = {n: torch.rand(m.shape, device="cpu").to(m.device) for n, m in problem.allowed.items()}
    return lambda masks: {name: noise[name].expand_as(mask) for name, mask in masks.items()}


def saliency(problem: Problem, lookahead: bool = False) -> Score:
    """|d loss / d mask|, after some training steps for ProsPr, or none for SNIP and FORCE.

    With momentum, the code of ProsPr's authors gives other scores: it detaches the first buffer.
    """

    def score(masks: Mask) -> Mask:
        batches = problem.stream.take(problem.steps * lookahead + 1)
        found = problem.scorer.score(masks, batches, problem.optimizer).saliency
        assert found is not None
        return found

    return score


def grasp(problem: Problem) -> Score:
    """w * Hg (Wang et al. 2020)."""
    scorer = problem.scorer
    loss_fn = partial(_with_temperature, scorer.loss_fn)

    def score(masks: Mask) -> Mask:
        sets = scorer.start(masks)
        weights = {name: sets[name].requires_grad_() for name in masks}
        result = scorer.evaluator.evaluate(sets, loss_fn, problem.stream.take(1)[0], {}, True)[0]
        gradients = differentiate(without_extra(result), weights, create_graph=True)
        flow = sum((g * g.detach()).flatten(1).sum(1) for g in gradients.values())
        assert isinstance(flow, Tensor)
        hessian_products = differentiate(flow, weights)
        return {name: w.detach() * hessian_products.get(name, 0) for name, w in weights.items()}

    return score


def _with_temperature(loss_fn: LossFn, model: nn.Module, *batch: Any) -> Tensor:
    def divide(module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        cooled = output / _GRASP_TEMPERATURE
        # Log-probabilities are normalised again. Dividing them alone would only scale the loss.
        for axis in {1, output.ndim - 1} if output.ndim > 1 else ():
            if output.shape[axis] > 1:
                error = output.detach().logsumexp(axis).abs().amax()
                is_normalised = error < torch.finfo(output.dtype).eps ** 0.5
                cooled = torch.where(is_normalised, cooled.log_softmax(axis), cooled)
        return cooled

    with model.register_forward_hook(divide):
        return loss_fn(model, *batch)


def synflow(problem: Problem) -> Score:
    """|w * dR/dw| on an all-ones input with positive weights (Tanaka et al. 2020)."""
    example = problem.stream.take(1)[0][0]
    if not isinstance(example, Tensor):
        raise TypeError(
            "synflow runs the module on ones shaped like the first item of a batch, "
            f"so that must be a tensor, but got {type(example).__name__}."
        )
    # R is a product over all layers, which overflows float32 in a deep network.
    copy, weights = copy_module(problem.scorer.evaluator.module), problem.scorer.weights
    device = next(iter(weights.values())).device
    has_float64 = numerics.has_float64(device)

    def placed(value: Any) -> Any:
        return value if has_float64 else value.cpu()

    dtype = torch.float64 if example.is_floating_point() else None
    ones = torch.ones_like(placed(example[:1]), dtype=dtype)
    placed(copy).double().eval().requires_grad_(False)
    for tensor in copy.state_dict().values():  # With the buffers, as in the authors' code.
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            tensor.abs_()
    target = Target(copy, list(problem.allowed))
    positive = {name: placed(weights[name]).double().abs() for name in problem.allowed}

    def score(masks: Mask) -> Mask:
        sets = {name: (positive[name] * placed(m)).requires_grad_() for name, m in masks.items()}
        gradients = differentiate(target.loss(sets, _total_output, ones), sets)
        scores = {name: (w.detach() * gradients.get(name, 0)).abs() for name, w in sets.items()}
        if has_float64:
            return scores
        top = torch.stack([score.max() for score in scores.values()]).max().clamp(min=1e-300)
        return {name: (score / top).float().to(device) for name, score in scores.items()}

    return score


def _total_output(model: nn.Module, ones: Tensor) -> Tensor:
    return tensors_in(model(ones))[0].sum()


def plain_copy(inventory: Inventory, names: Iterable[str]) -> tuple[nn.Module, Mask]:
    """A copy of the module with no mask applied, and its weights of these names."""
    copy, originals = make_permanent(copy_module(inventory.root)), pruned_names(inventory)
    own = maskable(copy)
    return copy, {name: own.tensors[own.aliases[originals.get(name, name)]] for name in names}


def for_each_mask(problem: Problem, score: Callable[[nn.Module, Mask], Mask]) -> Score:
    """A criterion from `score(copy, weights)`. The copy has zeros where the mask prunes."""
    inventory = problem.scorer.inventory

    def score_one(mask: Mask) -> Mask:
        copy, weights = plain_copy(inventory, mask)
        with torch.no_grad():
            for name, weight in weights.items():
                weight.mul_(mask[name])
        copy.zero_grad()
        return score(copy, weights)

    def score_all(masks: Mask) -> Mask:
        rows = range(len(next(iter(masks.values()))))
        if all((mask == mask[:1]).all() for mask in masks.values()):  # As in the first round.
            scores = score_one({name: mask[0] for name, mask in masks.items()})
            return {name: scores[name].expand_as(mask) for name, mask in masks.items()}
        each = [score_one({name: mask[k] for name, mask in masks.items()}) for k in rows]
        return {name: torch.stack([scores[name] for scores in each]) for name in masks}

    return score_all


def by_user(criterion: UserCriterion, loader: Any, problem: Problem) -> Score:
    inventory, what = problem.scorer.inventory, "the result of `method`"

    def score(module: nn.Module, weights: Mask) -> Mask:
        given = criterion(module, problem.scorer.loss_fn, loader)
        named = resolve_names(given, inventory, what)
        if missing := [name for name in weights if name not in named]:
            raise ValueError(
                f"`method` gave no scores for {listing(missing)}. Give them, or leave those "
                "weights dense with `select` or `exclude`."
            )
        scores = {name: named[name].detach().to(w.device) for name, w in weights.items()}
        check_shapes(scores, weights, what)
        return {name: as_float(score) for name, score in scores.items()}

    return for_each_mask(problem, score)
