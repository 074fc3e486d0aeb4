"""The paths by which `torch.save` files of earlier releases name classes that have since moved.

A pickle names a class by its module and its name, and imports that module when it is loaded. Each
old module is entered in `sys.modules`, holding just the names that such a file can contain.
"""

import sys
from types import ModuleType

from hyperloss._core.layout import Layout
from hyperloss._editing.freeze import split
from hyperloss._engine import Planner, target
from hyperloss._training.history import History

_MOVED: dict[str, dict[str, object]] = {
    "hyperloss._engine.runner": {"Runner": Planner},
    "hyperloss._freeze": {},
    "hyperloss._freeze.split": {"Split": split.Split, "_blank": split._blank},
    "hyperloss._history": {"History": History},
    "hyperloss._layout": {"Layout": Layout},
}

# A Target's `distributed` was saved in a wrapper of this name.
vars(target)["_Uncopied"] = bool

for _path, _names in _MOVED.items():
    sys.modules[_path] = ModuleType(_path)
    vars(sys.modules[_path]).update(_names)
