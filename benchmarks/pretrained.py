"""Language models and their loss, for the benchmarks of pruning."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(device: str, name: str = DISTILGPT2, dtype: torch.dtype = torch.float32) -> nn.Module:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.eval().requires_grad_(False).to(device)


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
