"""TorchScript modules, whose operations no rule can see."""

import re
from collections.abc import Iterable

from torch import nn

from hyperloss._engine.fallback import Unbatchable

# Without their rules, these operators can be silently wrong under vmap. The others raise.
_NEEDS_RULE = re.compile(r"aten::(embedding|layer_norm|batch_norm|instance_norm)")


def check_batchable(scripts: Iterable[nn.Module]) -> None:
    for script in scripts:
        graphs = [str(getattr(module, "inlined_graph", "")) for module in script.modules()]
        if found := _NEEDS_RULE.search("".join(graphs)):
            raise Unbatchable(
                f"it calls {found[1]} inside TorchScript, where vmap cannot be corrected",
                "Use the module as it was before scripting.",
            )
