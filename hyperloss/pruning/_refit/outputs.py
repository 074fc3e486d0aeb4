"""What a module's outputs are, which of them are padding, and how far another module's differ."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperloss._core.numerics import at_least_float32
from hyperloss._editing.resize.example import Example, continuous_outputs
from hyperloss.pruning._refit.uses import FastProducts

# The arguments that mark padding in the outputs, each with its value for a real token.
_PADDING = {
    "decoder_attention_mask": True,
    "tgt_key_padding_mask": False,
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}
_SMALLEST = 16  # Of a vocabulary.
_MASKED = -1e4  # An output's lowest value stands for minus infinity if it is this or less.
_CHUNK = 8  # So many rows of logits are compared at a time.


class Output(NamedTuple):
    rows: Tensor  # One for each example, or for each token that is no padding.
    is_logits: bool
    is_vocabulary: bool  # Whether each row has the logits of the next token.


def run_for_outputs(dense: nn.Module, module: nn.Module, example: Example) -> list[Output]:
    """`module` is the `dense` one, or a pruned copy of it."""
    with FastProducts():
        result = example.call(module)
    return outputs_of(dense, *example.arguments(), result)


def outputs_of(module: nn.Module, args: Any, kwargs: Any, result: Any) -> list[Output]:
    """The outputs in a call's `result`. A loss does not count, nor hidden states beside logits."""
    named = result.items() if isinstance(result, Mapping) else [("", result)]
    has_logits = any("logits" in str(key) for key, _ in named)
    found = [
        (str(key), tensor)
        for key, value in named
        if not (has_logits and re.search("hidden_state|attentions|_output$", str(key)))
        for tensor in continuous_outputs((value,))
        if tensor.numel()
    ]
    found = [pair for pair in found if pair[1].ndim] or found
    if not found:
        raise ValueError("The module gives no floating-point output, which pruning could keep.")
    real, outputs = _real_tokens(module, args, kwargs), []
    tables = [m for m in module.modules() if isinstance(m, nn.Embedding)]
    # Without a name, logits are told by their width, unless hidden states may have the same.
    named_sizes = {table.num_embeddings for table in tables if table.num_embeddings >= _SMALLEST}
    sizes = named_sizes - {table.embedding_dim for table in tables}
    for key, tensor in found:
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        vocabularies = named_sizes if "logits" in key else sizes
        is_vocabulary = tensor.ndim == 3 and tensor.shape[-1] in vocabularies
        has_tokens = real is not None and (tensor.ndim > 2 or key.endswith("_logits"))
        if real is not None and has_tokens and tensor.shape[:2] == real.shape:
            tensor = tensor[real]
        elif real is not None and has_tokens and tensor.shape[1::-1] == real.shape:
            tensor = tensor[real.T]
        tensor = tensor if is_vocabulary else at_least_float32(tensor)
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
        outputs.append(Output(rows, "logits" in key and rows.shape[1] > 1, is_vocabulary))
    return outputs


def has_padding(module: nn.Module, args: Any, kwargs: Any) -> bool:
    return any(not real.all() for real in _masks(module, args, kwargs).values())


def _real_tokens(module: nn.Module, args: Any, kwargs: Any) -> Tensor | None:
    masks = _masks(module, args, kwargs)
    if is_encoder_decoder(module):
        masks.pop("attention_mask", None)
    return next(iter(masks.values()), None)


def _masks(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """For each argument that marks padding, True for the real tokens."""
    given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
    masks = {
        # A mask with negative values is one that is added to the scores.
        name: (mask != 0) == (is_real and not (mask < 0).any())
        for name, is_real in _PADDING.items()
        if isinstance(mask := given.get(name), Tensor) and mask.ndim == 2
    }
    if is_encoder_decoder(module) and isinstance(given.get("labels"), Tensor):
        masks["labels"] = given["labels"] != -100
    return masks


def is_encoder_decoder(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def _is_real(rows: Tensor) -> Tensor:
    """False for the entries that the module has masked."""
    lowest = rows.min() if rows.numel() else 0
    return rows.isfinite() & ((rows > _MASKED) | (rows > lowest))


def _spread(rows: Tensor) -> Tensor:
    """The sum of squares about the mean, to which a squared error is relative."""
    rows = rows.detach()[_is_real(rows)]
    spread = (rows - rows.mean()).square().sum()
    return spread.where(spread > 0, rows.square().sum()).clamp(min=torch.finfo(rows.dtype).tiny)


def divergence(dense: list[Output], pruned: list[Output]) -> Tensor:
    """The KL divergence for each token of a language model, and else the relative squared error."""
    total = []
    for theirs, ours in zip(dense, pruned, strict=True):
        if theirs.is_vocabulary:
            pairs = zip(theirs.rows.split(_CHUNK), ours.rows.split(_CHUNK), strict=True)
            total.append(torch.stack([_kl(*pair) for pair in pairs]).sum() / max(len(ours.rows), 1))
        else:
            errors = (ours.rows - theirs.rows).where(_is_real(theirs.rows), 0)
            total.append(errors.square().sum() / _spread(theirs.rows))
    return torch.stack(total).mean()


def _kl(dense: Tensor, pruned: Tensor) -> Tensor:
    logs, others = (at_least_float32(each).log_softmax(1) for each in (dense, pruned))
    return (logs.exp() * (logs - others)).where(dense.isfinite(), 0).sum()


def random_directions(outputs: list[Output]) -> list[Tensor]:
    """Gradients in the outputs, whose mean outer product is the Hessian of the divergence."""
    directions = []
    for rows, is_logits, is_vocabulary in outputs:
        rows = rows.detach()
        if is_vocabulary:
            shares = at_least_float32(rows).softmax(1)
            drawn = torch.searchsorted(shares.cumsum(1), torch.rand_like(shares[:, :1]))
            drawn = drawn.clamp(max=rows.shape[1] - 1)
            shares.scatter_add_(1, drawn, -torch.ones_like(shares[:, :1]))
            directions.append(shares.to(rows.dtype))
        else:
            noise = torch.randn_like(rows)
            noise = F.normalize(noise - is_logits * noise.mean(1, keepdim=True))
            size = (_spread(rows) / max(rows.numel(), 1)).sqrt()
            directions.append(noise * _is_real(rows) / (size if len(outputs) > 1 else 1))
    return directions
