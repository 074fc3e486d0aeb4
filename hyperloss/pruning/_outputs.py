"""Finding a module's output layers: those whose results no other layer reads.

The answer must be the same with and without data, so each forward is run on `torch.fx` proxies.
Only one forward runs at a time, and the layers that it calls are recorded but not entered. Code
that proxies cannot pass therefore matters only on the way to an output.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from hyperloss._core.inventory import unwrapped
from hyperloss._core.layers import CONVOLUTIONS, TRANSPOSED
from hyperloss._editing.resize.layers import names_in
from hyperloss.pruning._generators import generators_restored

Part = nn.Module | Tensor  # A submodule, or a weight that the forward uses directly.

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_BLOCKS = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)
_HEAD = re.compile(r"(\b|_)(heads?|classifier|logits|score|out|outputs?)(\b|_)")
_ELEMENTWISE = re.compile("i?(add|sub|mul|div|truediv)")
_MOST_BRANCHES = 1000  # More than this is taken for an endless `while`.


def output_weights(module: nn.Module, weights: Collection[Tensor]) -> list[Tensor]:
    """Those of `weights` that belong to an output layer of `module`."""
    ids = set(map(id, weights))
    found = _last_weights(module, ids)
    for layer in module.modules():  # Hugging Face's language models name theirs.
        if hasattr(type(layer), "get_output_embeddings"):
            head = layer.get_output_embeddings()  # type: ignore[operator]
            found |= _held(head, ids) if isinstance(head, nn.Module) else set()
    return [weight for weight in weights if id(weight) in found]


def _held(part: Part, ids: set[int]) -> set[int]:
    return ids & set(map(id, [part] if isinstance(part, Tensor) else part.parameters()))


def _last_weights(part: Part, ids: set[int]) -> set[int]:
    if isinstance(part, (Tensor, nn.Linear, *CONVOLUTIONS, *TRANSPOSED)):
        return _held(part, ids)
    if _gives_features(module := unwrapped(part)):
        return set()
    parts = {name: child for name, child in _parts(module) if _held(child, ids)}
    if len(parts) < 2 or inspect.getattr_static(module, "forward") is nn.Sequential.forward:
        last = list(parts.values())[-1:]
    else:
        last = _traced(module, parts, ids, True) or _traced(module, parts, ids, False)
    return {
        found for child in last or _guessed(module, parts) for found in _last_weights(child, ids)
    }


def _gives_features(module: Any) -> bool:
    """torch's attention and recurrent blocks and Hugging Face's base models have no head."""
    kind = type(module)
    is_base = kind.__module__.startswith("transformers.") and kind.__name__.endswith("Model")
    return isinstance(module, _BLOCKS) or (is_base and getattr(module, "base_model", 0) is module)


def _parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Part]]:
    yield from module.named_parameters(prefix[:-1], recurse=False)
    for name, child in module._modules.items():
        if isinstance(child, _CONTAINERS):
            yield from _parts(child, f"{prefix}{name}.")
        elif child is not None:
            yield prefix + name, child


def _guessed(module: nn.Module, parts: dict[str, Part]) -> list[Part]:
    """Without a trace: the layer that the forward mentions last, and any with a head's name."""
    mentioned = names_in(inspect.getattr_static(module, "forward"))
    places = {name: place for place, name in enumerate(mentioned)}
    names = [name for name, part in parts.items() if not isinstance(part, nn.Embedding)]
    names.sort(key=lambda name: places.get(name.partition(".")[0], -1))
    return [parts[name] for name in names if name == names[-1] or _HEAD.search(name)]


def _traced(module: nn.Module, parts: dict[str, Part], ids: set[int], branch: bool) -> list[Part]:
    """The parts that the forward runs last, or never. It is empty if the trace fails too early."""
    tracer, finished = _Tracer(ids, branch), False
    with suppress(Exception), warnings.catch_warnings(action="ignore"), generators_restored():
        tracer.run(module)
        finished = True
    seen = {found for used in tracer.uses.values() for part in used for found in _held(part, ids)}
    idle = [part for part in parts.values() if seen.isdisjoint(_held(part, ids))]
    if idle and not (finished and seen):
        return []
    is_read: dict[fx.Node, bool] = {}
    for node in reversed(tracer.graph.nodes):
        is_read[node] = any(_is_layer(user, tracer) or is_read[user] for user in node.users)
    return idle + [part for node, used in tracer.uses.items() if not is_read[node] for part in used]


def _is_layer(node: fx.Node, tracer: "_Tracer") -> bool:
    """A weight that only scales or shifts a result, as a policy's deviations do, is no layer."""
    return node in tracer.uses and not _ELEMENTWISE.fullmatch(getattr(node.target, "__name__", ""))


class _Proxy(fx.Proxy):
    """As a size it is 1, so that a loop over it runs once."""

    def __index__(self) -> int:
        return 1

    __int__ = __len__ = __index__


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Takes every `if` on a tensor as `branch`. Unlike `fx.Tracer`, it patches nothing in torch.

    Attributes:
        uses: The nodes at which data meets a layer or a weight, with those parts.
    """

    def __init__(self, ids: set[int], branch: bool) -> None:
        super().__init__(fx.Graph())
        self.uses: dict[fx.Node, list[Part]] = {}
        self._ids, self._answers = ids, iter([branch] * _MOST_BRANCHES)
        self._constants: dict[fx.Node, list[Part]] = {}  # With the weights that they are made of.

    def run(self, module: nn.Module) -> None:
        """Run the forward of a copy that has proxies for tensors, and no hooks."""
        memo: dict[int, Any] = {id(t): self._constant(t) for t in module.parameters()}
        memo |= {id(t): self._constant(t) for t in module.buffers()}
        for layer in module.modules():
            for name, value in vars(layer).items():
                if isinstance(value, Tensor):  # A pruned weight stands for its parameter.
                    memo[id(value)] = self._constant(getattr(layer, f"{name}_orig", value))
                elif name.endswith("_hooks") and isinstance(value, dict):
                    memo[id(value)] = {}
        twin = copy.deepcopy(module, memo)
        for layer in list(module.modules())[1:]:
            memo[id(layer)].forward = partial(self._call, layer)
        required = [
            self.create_proxy("placeholder", argument.name, (), {})
            for place, argument in enumerate(inspect.signature(twin.forward).parameters.values())
            if not place or (argument.default is argument.empty and argument.kind < 2)
        ]
        twin.forward(*required)

    def _constant(self, tensor: Tensor) -> fx.Proxy:
        proxy = self.create_proxy("placeholder", "tensor", (), {})
        self._constants[proxy.node] = [tensor] if id(tensor) in self._ids else []
        return proxy

    def _call(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        proxy = self.create_proxy("call_method", "forward", args, kwargs)
        if _held(layer, self._ids):
            self._constants.pop(proxy.node, None)
            self.uses.setdefault(proxy.node, []).append(layer)
        return proxy

    def proxy(self, node: fx.Node) -> fx.Proxy:
        inputs = node.all_input_nodes
        weights = [weight for source in inputs for weight in self._constants.get(source, ())]
        if node.op != "placeholder" and all(source in self._constants for source in inputs):
            is_metadata = node.target is getattr and node.args[1] in ("dtype", "device", "shape")
            self._constants[node] = [] if is_metadata else weights
        elif weights:
            self.uses[node] = weights
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        with suppress(NotImplementedError):
            return super().create_arg(value)

    def to_bool(self, value: fx.Proxy) -> bool:
        return next(self._answers)

    def iter(self, value: fx.Proxy) -> Iterator[Any]:
        return iter([value])

    def keys(self, value: fx.Proxy) -> Any:
        return ["input"]
