"""Making sure that training does not depend on what the model stores on `self`.

Every call starts from the module as it is, whereas a real copy would keep its attributes from one
step to the next. Most of what a forward stores is never read, or is a cache, and makes no
difference. So if the code reads an attribute that it has changed, one set runs twice more in each
step: from the module as it is, and with the attributes as a real copy would have them by now. If
the two differ, the step is refused.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.errors import listing
from hyperloss._engine.call import Call, Observed
from hyperloss._engine.changes import alike
from hyperloss._engine.sandbox.attributes import Place
from hyperloss._engine.sandbox.influence import influential
from hyperloss._engine.sandbox.lender import NO_PRECAUTIONS
from hyperloss._engine.sandbox.outside import reach_of
from hyperloss._engine.vmap.per_tile import differentiate
from hyperloss._engine.vmap.tile import try_tile


class LaterSteps:
    """Follows the steps of one run. Copies of it start afresh."""

    def __init__(self) -> None:
        self._carried: dict[Place, Any] = {}  # What a real copy would hold after the next step.
        self._precautions = NO_PRECAUTIONS
        self._reads: tuple[Any, set[str]] = None, set()
        self._has_modes = False  # Whether the user's own code asks for train or eval mode.

    def __reduce__(self) -> tuple[Any, ...]:
        return LaterSteps, ()

    def check(self, call: Call) -> bool:
        """The call's code has run. Raise if a real copy would go on differently.

        Returns whether the next step will need such a comparison too.
        """
        if not (call.observed.stored or self._carried) or _torch.in_backward():
            return False
        key = call.blueprint, call.fn
        if self._reads[0] != key:
            reach = partial(reach_of, *key, call.arguments.leaves)
            self._reads = key, influential(reach(libraries=True).code)
            self._has_modes = "training" in reach(libraries=False).names
        names = {place.name for place in (*call.observed.stored, *self._carried)} & self._reads[1]
        if not names:
            return False
        refusal = ValueError(
            f"The model stores {listing(sorted(names))} on itself in one step, and uses it "
            "later. Members do not keep Python attributes from step to step. Make it a buffer with "
            "`register_buffer`, set it on the module between steps, or reset it inside loss_fn."
        )
        if call.in_turn:  # The code cannot be run again to see whether it matters.
            raise refusal
        expected, stored = self._first_set(call, {})
        try:
            found, stored = self._first_set(call, self._carried or stored)
            if self._has_modes:  # Running statistics may be read only once training is over.
                found += self._in_eval_mode(call, stored)
                expected += self._in_eval_mode(call, {})
        except Exception as error:
            raise refusal from error
        if not alike(found, expected):
            raise refusal
        self._carried = {place: value for place, value in stored.items() if place.name in names}
        return True

    def _in_eval_mode(self, call: Call, carried: dict[Place, Any]) -> list[Any]:
        def in_eval_mode(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call.fn(model.eval(), *args, **kwargs)

        evaluation = replace(call, fn=in_eval_mode, observed=Observed())
        try:
            return self._first_set(evaluation, carried)[0]
        except Exception as error:  # The loss may be for training only.
            _torch.raise_hidden_interrupt(error)
            return []

    def _first_set(self, call: Call, carried: dict[Place, Any]) -> tuple[list[Any], Any]:
        """Its results and gradients, and the attributes that it ends with."""
        observed = replace(call.observed, carried=dict(carried))
        trial = replace(call, observed=observed, boundary=None, prefix=None)
        rows = {key: tensor[:1] for key, tensor in call.stacked.items()}
        weights: dict[str, Tensor] = {}
        if not _torch.transformed():
            # Clones, since the code may keep them, and a step may overwrite the originals.
            rows = {
                key: t.detach().clone().requires_grad_(call.requires_grad(key))
                for key, t in rows.items()
            }
            weights = {key: tensor for key, tensor in rows.items() if tensor.requires_grad}
        tile, self._precautions, _ = try_tile(trial, rows, 1, self._precautions, batched=False)
        loss = tile.leaves[0]
        with _torch.saving_unseen():
            wanted = weights if torch.is_grad_enabled() and loss.requires_grad else {}
            gradients = differentiate(loss, wanted)
        return [*tile.leaves, *tile.buffers.values(), *gradients.values()], observed.carried
