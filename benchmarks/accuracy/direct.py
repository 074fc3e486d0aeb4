"""The rivals that need no finder, because they prune in the one training run.

They use the library's own training loop, so that their steps cost what the finders' steps do.
"""

from unittest import mock

import torch

import hyperloss as hl
from benchmarks.accuracy import tasks
from hyperloss.pruning import _methods
from hyperloss.pruning._gradual import Training, front_loaded
from hyperloss.pruning._patterns import keep_top

ROUNDS = 80
CHANGING = 0.75  # The share of the rounds in which the mask changes.


class _Direct(Training):
    steps_per_round = 1  # So the effort is the steps of a round.

    def advance(self, done):
        before, total = (done - 1) * self.steps, self.rounds * self.steps
        self.learners.train(self.steps, lambda step: self.rate(before + step, total))
        if done <= CHANGING * self.rounds:
            self.update(done / (CHANGING * self.rounds))

    def rate(self, step, total):
        """The learning rate stays up while the mask changes, and then falls to zero."""
        return tasks.cosine(max(step - CHANGING * total, 0), (1 - CHANGING) * total)


class DirectGradual(_Direct):
    def update(self, progress):
        scores = {name: weight.abs() for name, weight in self.learners.weights.items()}
        self.remask(self.prune(scores, front_loaded(progress)))


class RigL(_Direct):
    """Evci et al. 2020: each layer swaps its smallest weights for those of largest gradient."""

    def __init__(self, problem):
        super().__init__(problem)
        sizes = {name: mask[0].numel() for name, mask in self.masks.items()}
        shares = {name: sum(mask.shape[1:]) for name, mask in self.masks.items()}  # Erdős-Rényi.
        counts, budget = {}, round((1 - self.goals[0]) * sum(sizes.values()))
        for name in sorted(sizes, key=lambda name: sizes[name] / shares[name]):
            counts[name] = min(round(budget * shares[name] / sum(shares.values())), sizes[name])
            budget -= counts[name]
            del shares[name]
        noise = {name: torch.rand(m.shape, device=m.device) for name, m in self.masks.items()}
        self.remask({name: _top(noise[name], counts[name]) for name in noise})

    def update(self, progress):
        gradients, survivors, masks = self.learners.gradients(), {}, {}
        for name, weight in self.learners.weights.items():
            count = int(self.masks[name].sum())
            staying = count - int(0.3 * tasks.cosine(progress, 1) * count)
            survivors[name] = _top(weight.abs().masked_fill(~self.masks[name], -1), staying)
            scores = gradients[name].abs().nan_to_num(0).masked_fill(survivors[name], torch.inf)
            masks[name] = _top(scores, count)
        self.remask(masks)


def _top(scores, count):
    return keep_top(scores.flatten(), count).view(scores.shape)


def train(kind, module, loader, sparsity, steps, **options):
    """The mask, and the one set that `steps` steps give."""
    made = []

    def make(problem):
        made.append(kind(problem))
        return made[0]

    recipe = _methods.Recipe(make, ROUNDS, takes_effort=True)
    with mock.patch.dict(_methods.METHODS, direct=recipe):
        mask = hl.pruning.find_mask(
            module, tasks.LOSS, loader, sparsity, "direct", effort=steps / ROUNDS, **options
        )
    state = made[0].learners.state
    return mask, state.weights | state.buffers
