"""Small forms of published architectures, and a check that a shrunk one deploys.

`python -m tests.pruning.architectures NAME...` checks those of timm and torchvision, which need a
process of their own.
"""

import copy
import io
import math
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl

VISION_DIR = Path(sys.prefix) / "vision"


class Architecture(NamedTuple):
    make: object
    batch: object
    kinds: str  # Groups of these kinds must be found.


def images(size=32):
    return torch.randn(4, 3, size, size)


def text():
    real = torch.arange(8) < torch.tensor([[8], [5], [7], [8]])
    return {"input_ids": torch.randint(3, 40, (4, 8)), "attention_mask": real.long()}


def translation():
    return text() | {"labels": torch.randint(3, 40, (4, 6))}


def transformers(model, config, **options):
    import transformers

    return getattr(transformers, model)(getattr(transformers, f"{config}Config")(**options))


def timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=10, **options)


def torchvision(name, *args, **options):
    import torchvision

    return getattr(torchvision.models, name)(*args, num_classes=10, **options)


def resnext():
    from torchvision.models.resnet import Bottleneck

    return torchvision("ResNet", Bottleneck, [1] * 4, groups=4, width_per_group=4)


class CausalAttention(nn.Module):
    """It takes the width of its heads from its input, as nanoGPT's does."""

    def __init__(self, width=32, heads=4):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.n_head, self.n_embd = heads, width

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = [
            part.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
            for part in self.c_attn(x).split(self.n_embd, dim=2)
        ]
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(heads.transpose(1, 2).contiguous().view(B, T, C))


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.norm, self.branch = nn.LayerNorm(32), branch

    def forward(self, x):
        return x + self.branch(self.norm(x))


def small_gpt():
    def mlp():
        return nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 32))

    blocks = [Residual(make()) for make in (CausalAttention, mlp) * 2]
    return nn.Sequential(nn.Embedding(40, 32), *blocks, nn.LayerNorm(32), nn.Linear(32, 40))


BERT = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
BERT |= {"num_hidden_layers": 2, "vocab_size": 40, "initializer_range": 0.2}
LLAMA = BERT | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
BART = {"d_model": 32, "vocab_size": 40, "max_position_embeddings": 32, "init_std": 0.2}
BART |= {
    f"{side}_{n}": v
    for side in ("encoder", "decoder")
    for n, v in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 40}
GPT2 = {
    "n_embd": 32,
    "n_head": 4,
    "n_layer": 2,
    "vocab_size": 40,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 2]}


def causal(name, kinds="heads units", **options):
    make = partial(transformers, f"{name}ForCausalLM", name, **LLAMA | options)
    return Architecture(make, text, kinds)


def classifier(name, kinds, **options):
    make = partial(transformers, f"{name}ForImageClassification", name, num_labels=5, **options)
    return Architecture(make, images, kinds)


IN_THIS_PROCESS = {
    "small gpt": Architecture(small_gpt, lambda: text()["input_ids"], "heads units"),
    "gpt2": Architecture(
        partial(transformers, "GPT2LMHeadModel", "GPT2", **GPT2), text, "heads units"
    ),
    "llama": causal("Llama"),
    "phi3": causal("Phi3"),
    "qwen3": causal("Qwen3", head_dim=8),
    "gemma2": causal("Gemma2", head_dim=8),
    "olmo2": causal("Olmo2"),
    "gpt neox": causal("GPTNeoX"),
    "mixtral": causal("Mixtral", "heads units experts", num_local_experts=4),
    "qwen2 moe": causal(
        "Qwen2Moe", "heads units experts", shared_expert_intermediate_size=24, **EXPERTS
    ),
    "bert": Architecture(
        partial(transformers, "BertForMaskedLM", "Bert", **BERT), text, "heads units"
    ),
    "albert": Architecture(
        partial(transformers, "AlbertModel", "Albert", embedding_size=16, **BERT),
        text,
        "heads units",
    ),
    "t5": Architecture(
        partial(transformers, "T5ForConditionalGeneration", "T5", decoder_start_token_id=0, **T5),
        translation,
        "heads units",
    ),
    "bart": Architecture(
        partial(transformers, "BartForConditionalGeneration", "Bart", **BART),
        translation,
        "heads units",
    ),
    "vit": classifier("ViT", "heads units", image_size=32, patch_size=8, **BERT),
    "convnext v2": classifier("ConvNextV2", "units", num_stages=2, **STAGES),
}
SWIN = [2, 2], 16, [2, 2], [4, 4], [4, 4]
VISION = {
    "timm resnet": Architecture(
        partial(timm, "resnet10t", channels=(16, 16, 32, 32), zero_init_last=False),
        images,
        "channels",
    ),
    "timm efficientnet": Architecture(partial(timm, "test_efficientnet"), images, "channels"),
    "timm mobilenet v3": Architecture(partial(timm, "mobilenetv3_small_050"), images, "channels"),
    "timm convnext v2": Architecture(
        partial(timm, "convnextv2_atto", dims=(16, 16, 32, 32), depths=(1, 1, 2, 1)),
        images,
        "channels",
    ),
    "timm vit": Architecture(
        partial(timm, "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=48, depth=2),
        images,
        "heads units",
    ),
    "timm swin": Architecture(
        partial(
            timm,
            "swin_tiny_patch4_window7_224",
            img_size=32,
            window_size=4,
            embed_dim=16,
            depths=(2, 2),
            num_heads=(4, 4),
        ),
        images,
        "heads units",
    ),
    "timm regnet": Architecture(
        partial(timm, "regnetx_002"),
        images,
        "channels",
    ),
    "resnext": Architecture(resnext, images, "channels"),
    "densenet": Architecture(partial(torchvision, "DenseNet", 8, (2, 3), 16), images, "channels"),
    "mobilenet v2": Architecture(
        partial(torchvision, "MobileNetV2", width_mult=0.25), images, "channels"
    ),
    "squeezenet": Architecture(partial(torchvision, "SqueezeNet", "1_1"), images, "channels"),
    "vision transformer": Architecture(
        partial(torchvision, "VisionTransformer", 32, 8, 2, 4, 32, 48), images, "heads units"
    ),
    "swin": Architecture(partial(torchvision, "SwinTransformer", *SWIN), images, "heads units"),
}


def built(architecture):
    """With no weight at zero, and with batch norms that have seen data."""
    torch.manual_seed(0)
    module = architecture.make()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * (not parameter.any()))
    torch.optim.swa_utils.update_bn([images(), images()], module)
    return module.eval()


def output(module, batch):
    result = module(**batch) if isinstance(batch, dict) else module(batch)
    return result if torch.is_tensor(result) else result.get("logits", result[0])


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(copy.deepcopy(module))


def check(architecture, sparsity=0.35, **options):
    """Shrink it, and return it with its groups."""
    module, loader = built(architecture), [architecture.batch() for _ in range(8)]
    dense, batch = copy.deepcopy(module), loader[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The mask keeps")
        groups = hl.pruning.shrink(module, loader, sparsity, seed=0, **options)
    assert {group.kind for group in groups} >= set(architecture.kinds.split()), groups
    counts = [sum(p.numel() for p in each.parameters()) for each in (module, dense)]
    assert counts[0] <= groups.parameters[0] < groups.parameters[1] == counts[1]
    assert math.isfinite(groups.divergence)

    expected = output(module, batch)
    assert expected.shape == output(dense, batch).shape
    same = partial(torch.testing.assert_close, expected=expected, rtol=1e-4, atol=1e-4)
    same(output(hl.load_resized(architecture.make().eval(), module.state_dict()), batch))
    torch.save(module, file := io.BytesIO())
    same(output(torch.load(io.BytesIO(file.getvalue()), weights_only=False), batch))

    trained = [*map(copy.deepcopy, (module, dense))]
    for each in trained:
        torch.manual_seed(0)
        output(each.train(), batch).sum().backward()
    unused = [{n for n, p in each.named_parameters() if p.grad is None} for each in trained]
    assert unused[0] <= unused[1]

    if torch.is_tensor(batch):
        same(output(torch.export.export(module, (batch,)).module(), batch))
        try:
            scripted(dense)
        except Exception:
            return module, groups
        same(scripted(module)(batch))
    return module, groups


if __name__ == "__main__":
    sys.path.append(str(VISION_DIR))
    if torch.version.cuda is None:  # torchvision's own operators do not load there.
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}",
                "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
            )
    for name in sys.argv[1:]:
        check(VISION[name])
