"""Deciding whether a job can run on the kernel, and making its result from that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss import _torch
from hyperloss._core.sets import FLAT, unflattened
from hyperloss._engine.backward import per_tile
from hyperloss._engine.backward.attach import Gradients, attach, scaled
from hyperloss._engine.call import Job
from hyperloss._engine.fused.chain import Chain, NotAChain, new_trace, recognise
from hyperloss._engine.fused.kernel import Kernel
from hyperloss._engine.native import build
from hyperloss._engine.trace import Trace
from hyperloss._torch.autocast import autocast_to

# Past this, a block's activations leave the second-level cache.
_WIDEST = 1024
# Below these, a block is mostly padding, or the call is over before the kernel could help.
_FEWEST_SAMPLES = 16
_FEWEST_PRODUCTS = 2**20


class Fusion(NamedTuple):
    """What a plan remembers of a chain. It holds none of the user's tensors."""

    products: int  # For one set.
    output_bytes: int  # Of one set, if the code goes on from the kernel's outputs.
    has_loss: bool


def assess(job: Job, trace: Trace) -> Fusion | str:
    """What the kernel could do for the traced job, or why it can do nothing."""
    try:
        chain = _read_chain(job, trace)
    except NotAChain as reason:
        return str(reason)
    products = chain.samples * sum(layer.inputs * layer.outputs for layer in chain.layers)
    return Fusion(products, 4 * chain.shape.numel() * bool(chain.opening), bool(chain.criterion))


def hindrance(fusion: Fusion | str, count: int, limit: int | None) -> str | None:
    """Why the kernel should not run at this K, if there is a reason."""
    if isinstance(fusion, str):
        return fusion
    if count * fusion.products < _FEWEST_PRODUCTS or count < torch.get_num_threads():
        return "the job is too small to gain from it"
    # The outputs and their gradient are held whole, and the rest of the code needs room too.
    if limit is not None and 8 * count * fusion.output_bytes > limit:
        return "its outputs for all sets would not fit in memory_limit"
    found = build.library()
    return str(found) if isinstance(found, build.Unavailable) else None


def run(
    job: Job, private: frozenset[str], evaluate: Callable[[Job], tuple[Any, dict[str, Tensor]]]
) -> tuple[Any, dict[str, Tensor]]:
    """The job's result and buffers. `evaluate` runs whatever follows the chain."""
    # The first set is traced on every call. A plan does not know of a changed frequency, say.
    trace, first = new_trace(), {key: value[:1] for key, value in job.stacked.items()}
    with _torch.saving_unseen():
        job.run_tile(first, range(1), private, batched=False, trial=True, trace=trace)
    chain = _read_chain(job, trace)
    del trace
    result = _differentiable(job, chain)
    return evaluate(job.after(chain.opening, result)) if chain.opening else (result, {})


def _differentiable(job: Job, chain: Chain) -> Tensor:
    """The chain's losses or outputs, joined to the sets."""
    count, layout, stacked = job.count, job.layout, job.stacked
    used = {source for source in chain.weights() if isinstance(source, str)}
    keys = {label if label in stacked else FLAT for label in used if torch.is_grad_enabled()}
    wanted = [key for key, value in stacked.items() if key in keys and value.requires_grad]

    def blank() -> tuple[list[Tensor], dict[str, Tensor]]:
        whole, homes = per_tile.blank_gradients({key: stacked[key] for key in wanted}, layout)
        return list(per_tile.keep_used(whole, homes, used).values()), homes

    with torch.no_grad():
        kernel = Kernel(chain, unflattened(stacked, layout), count)
        gradients, homes = blank() if chain.criterion else ([], {})
        result = kernel.losses(homes) if chain.criterion else kernel.outputs()
    if not wanted:
        return result

    def pull_back(kept: Sequence[Tensor], incoming: Sequence[Tensor]) -> Gradients:
        gradients, homes = blank()
        kernel.pull_back(incoming[0], homes)
        return gradients

    def again(inputs: list[Tensor]) -> list[Tensor]:
        tensors = stacked | dict(zip(wanted, inputs, strict=False))
        with autocast_to(job.device, None):
            return [Kernel(chain, unflattened(tensors, layout), count).by_torch()]

    inputs = [stacked[key] for key in wanted]
    # Backward may read these again, so autograd must object if they have changed.
    read = [
        stacked.get(s) if isinstance(s, str) else s for s in (chain.x, chain.y, *chain.weights())
    ]
    inputs += [t.detach() for t in read if t is not None and not t.is_inference()]
    return attach([result], inputs, scaled if chain.criterion else pull_back, again, gradients)[0]


def _read_chain(job: Job, trace: Trace) -> Chain:
    """The chain that the traced set ran. Raises `NotAChain` unless the kernel gives its result."""
    if job.device.type != "cpu" or _torch.transformed() or torch.is_autocast_enabled("cpu"):
        raise NotAChain("it runs on the CPU only, outside autocast and torch.func")
    if _torch.has_hooks(job.inventory.modules.values()) or job.blueprint.scripts:
        raise NotAChain("the module has hooks or TorchScript")
    if job.compact:
        raise NotAChain("some weights are low-rank or sparse")
    if job.written or trace.draws or not job.pure or job.differentiates:
        raise NotAChain("the code writes to its state, draws random numbers, or uses autograd")
    chain = recognise(trace, job.stacked.keys() | job.layout.shapes.keys(), job.is_loss)
    weights, given = chain.weights(), dict(trace.inputs)
    sources = [*weights, chain.x, *([] if chain.y is None else [chain.y])]
    labels = [source for source in sources if isinstance(source, str)]
    if len(set(labels)) < len(labels):
        raise NotAChain("it uses a tensor twice")
    if any(job.stacked[key].dtype != torch.float32 for key in job.stacked.keys() & {FLAT}):
        raise NotAChain("it takes dense float32 tensors only")
    for position, source in enumerate(sources):
        tensor = given[source] if isinstance(source, str) else source
        classes = source is chain.y and chain.criterion == "cross_entropy_loss"
        plain = _torch.is_ordinary(tensor) and tensor.is_cpu
        if not plain or not (classes or tensor.dtype == torch.float32):
            raise NotAChain("it takes dense float32 tensors only")
        own = isinstance(source, str) and position < len(weights)
        if tensor.requires_grad and torch.is_grad_enabled() and not own:
            raise NotAChain("a shared parameter or the data wants a gradient")
    if max(max(layer.inputs, layer.outputs) for layer in chain.layers) > _WIDEST:
        raise NotAChain(f"a layer is wider than {_WIDEST}")
    if chain.samples < _FEWEST_SAMPLES:
        raise NotAChain(f"there are fewer than {_FEWEST_SAMPLES} samples")
    return chain
