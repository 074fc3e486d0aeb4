"""Checking that sets from `stack` or `repeat` are run on a module like those they came from."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hyperloss import _torch
from hyperloss._core.forking import cached_property
from hyperloss._core.inventory import Inventory
from hyperloss._core.settings import are_equal, can_stack, is_structure
from hyperloss._engine.sandbox.blueprint import LatestBlueprint
from hyperloss._engine.sandbox.comparison import check_not_read, first_difference

_NOTES = WeakIdKeyDictionary()  # A `Stacked` for each tensor that `stack` or `repeat` has made.
_FIX = (
    "Make the Target of one of those modules. To run their weights in this one as it is, use "
    "`[module.state_dict() for module in modules]` as the sets."
)


class Stacked:
    """What `stack` or `repeat` knew of their modules, and did not put into the sets.

    Args:
        logged: Attributes in which the modules differed, but which their forward only stores.
        common: Gives the settings in which they all agreed.
    """

    def __init__(
        self, modules: list[nn.Module], logged: set[str], common: Callable[[], dict[str, Any]]
    ) -> None:
        self._first, self._modules = modules[0], [*map(ref, modules)]
        self.logged, self._common = logged, common

    def note(self, sets: dict[str, Tensor]) -> dict[str, Tensor]:
        for tensor in sets.values():
            _NOTES[tensor] = self
        return sets

    @staticmethod
    def behind(tensor: Tensor) -> "Stacked | None":
        """The origin of a tensor of some sets, or of the one that it is a slice of."""
        base = _torch.view_base(tensor) if type(tensor) is Tensor else None
        found: Stacked | None = _NOTES.get(tensor)
        return found if found or base is None else _NOTES.get(base)

    @cached_property
    def common(self) -> dict[str, Any]:
        return self._common()

    @cached_property
    def _differences(self) -> WeakKeyDictionary[LatestBlueprint, list[str]]:
        return WeakKeyDictionary()

    def includes(self, module: nn.Module) -> bool:
        return any([each() is module for each in self._modules])  # noqa: C419

    def differences(self, module: nn.Module, latest: LatestBlueprint) -> list[str]:
        """The `common` settings in which a Target's module differs. Refuses another structure."""
        if self.includes(module):
            return []
        if latest not in self._differences:
            _check_structure(Inventory(self._first), latest.of(module).inventory)
            own = latest.first_settings(module)
            self._differences[latest] = [
                name
                for name, value in self.common.items()
                if name in own
                if can_stack(value, own[name].value) and not are_equal(own[name].value, value)
            ]
        return self._differences[latest]

    def check_call(
        self, module: nn.Module, latest: LatestBlueprint, held: Collection[str], fn: Any
    ) -> None:
        """Refuse a call that would not use the stacked modules' settings.

        It could take those from here, but a call with copies of the same sets could not.
        """
        check_not_read(self.logged, fn)
        for name in self.differences(module, latest):
            if name not in held:
                raise ValueError(
                    f"The modules that these sets came from have another {name!r} than the "
                    f"Target's module, and since they all agree, the sets do not hold it. {_FIX}"
                )


def _check_structure(stacked: Inventory, own: Inventory) -> None:
    """Refuse another structure. Train mode, hooks and what the forward has stored may differ."""
    settings = [
        name
        for name, (layer, keys, value) in stacked.settings.items()
        if name in own.settings and not is_structure(layer, keys, [value, own.settings[name].value])
    ]
    ignored = {"training", *_torch.HOOK_TABLES}
    if difference := first_difference(stacked, own, settings, ignored, state=False):
        path, theirs, ours = difference
        raise ValueError(
            f"For {path!r}, the modules that these sets came from have {theirs}, but the Target's "
            f"module has {ours}. {_FIX}"
        )
