"""distilgpt2 and its loss, for the benchmarks of pruning."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def load(device: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model.eval().requires_grad_(False).to(device)


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
