"""Networks for structured pruning, each with an example and the groups that it must have."""

import copy
import warnings
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import hyperloss as hl
from benchmarks import models
from tests.helpers import Lambda


class PaddedBlock(nn.Module):
    """As in the ResNets for CIFAR of He et al. 2016, whose shortcuts add channels of zeros."""

    def __init__(self, a, b):
        super().__init__()
        self.stride, self.extra = b // a, (b - a) // 2
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, self.stride, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += F.pad(x[:, :, :: self.stride, :: self.stride], [0] * 4 + [self.extra] * 2)
        return out.relu()


def padded_resnet():
    stem = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*stem, PaddedBlock(6, 6), PaddedBlock(6, 12), *head)


def unet():
    def forward(m, x):
        skip = F.silu(m.norm(m.down(x)))
        inner = m.up(F.silu(m.middle(F.avg_pool2d(skip, 2))))
        return m.last(F.silu(m.joined(torch.cat([inner, skip], dim=1))))

    layers = {"down": nn.Conv2d(3, 8, 3, padding=1), "norm": nn.GroupNorm(4, 8)}
    layers |= {"middle": nn.Conv2d(8, 7, 3, padding=1), "up": nn.ConvTranspose2d(7, 8, 2, 2)}
    return Lambda(forward, **layers, joined=nn.GroupNorm(8, 16), last=nn.Conv2d(16, 2, 1))


def mobile():
    def forward(m, x):
        h = m.depthwise(m.norm(m.expand(x)).relu())
        h = h * m.excite(m.squeeze(h.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return m.head(m.grouped(m.project(h)).flatten(1))

    layers = {"expand": nn.Conv2d(3, 8, 1), "norm": nn.InstanceNorm2d(8, affine=True)}
    layers |= {"depthwise": nn.Conv2d(8, 8, 3, 2, groups=8), "squeeze": nn.Conv2d(8, 5, 1)}
    layers |= {"excite": nn.Conv2d(5, 8, 1), "project": nn.Conv2d(8, 8, 1)}
    return Lambda(forward, **layers, grouped=nn.Conv2d(8, 12, 1, groups=4), head=nn.Linear(108, 3))


def between(middle, width):
    return nn.Sequential(nn.Conv2d(3, 16, 1), middle, nn.Conv2d(width, 2, 3))


def halves():
    def forward(m, x):
        left, right = m.first(x).chunk(2, 1)
        return m.last(torch.cat([left, m.middle(right).tanh()], 1))

    layers = {"first": nn.Conv2d(3, 10, 1), "middle": nn.Conv2d(5, 6, 1)}
    return Lambda(forward, **layers, last=nn.Conv2d(11, 2, 1))


class Attention(nn.Module):
    """With its sizes under names of its own, and written into its views."""

    def __init__(self):
        super().__init__()
        self.h, self.d, self.inner = 4, 4, 16
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), -1, 3, self.h, self.d).unbind(2)
        weights = torch.einsum("bthd,bshd->bhts", q, k).softmax(-1)
        return self.out(torch.einsum("bhts,bshd->bthd", weights, v).reshape(len(x), -1, self.inner))


def by_hand():
    return Lambda(lambda m, x: x + m.attention(x), attention=Attention())


def encoder():
    layer = nn.TransformerEncoderLayer(16, 4, 12, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


TEXT = {"vocab_size": 23, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.3}


def gpt2():
    sizes = {"n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": 16, "initializer_range": 0.3}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **TEXT))


def llama(**options):
    sizes = SIZES | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **TEXT, **options))


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=23, **SIZES))


def distilbert():
    sizes = {"dim": 16, "n_heads": 4, "hidden_dim": 24, "n_layers": 2, "initializer_range": 0.3}
    return hf.DistilBertForSequenceClassification(hf.DistilBertConfig(vocab_size=23, **sizes))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES))


def images():
    return {"input": torch.randn(4, 3, 8, 8)}


def sequences():
    return {"input": torch.randn(4, 5, 16)}


def padded_sequences():
    return {"src": torch.randn(4, 5, 16), "src_key_padding_mask": _padding()}


def text():
    return {"input_ids": torch.randint(1, 23, (4, 5)), "attention_mask": (~_padding()).long()}


def _padding():
    return torch.arange(5) >= torch.tensor([[5], [3], [4], [5]])


def masked_copy(module, mask):
    return hl.pruning.apply_mask(copy.deepcopy(module), mask)


def by_magnitude(module, inputs, sparsity, **options):
    batch = inputs if isinstance(inputs, tuple) else (inputs,)
    with warnings.catch_warnings():  # A few units of these small networks are over 1% of them.
        warnings.filterwarnings("ignore", "The mask keeps")
        return hl.pruning.find_mask(
            module, None, [batch], sparsity, "magnitude", pattern="groups", **options
        )


class Network(NamedTuple):
    make: object
    example: object
    groups: list  # The size, width and removability of each.

    def build(self):
        """In eval mode, with norms and biases that are not as they start."""
        module = self.make().eval()
        for name, tensor in module.state_dict().items():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.uniform_(*(-0.5, 0.5) if "bias" in name or "mean" in name else (0.5, 1.5))
        return module

    def inputs(self):
        example = self.example()
        return (example["input"],) if "input" in example else example


def output(module, inputs):
    """With gradients on, torch's encoder does not zero its padded positions."""
    result = module(*inputs) if isinstance(inputs, tuple) else module(**inputs)
    return getattr(result, "logits", result)


HEADS, UNITS = (4, 4, True), (24, 1, True)
# The first attention of a model with a cache stays.
CACHED = [(4, 4, False), UNITS, HEADS, UNITS]
NETWORKS = {
    "resnet": Network(
        partial(models.resnet, norm=nn.BatchNorm2d),
        images,
        [(16, 1, False), (16, 1, True), *[(32, 1, False)] * 2, *[(64, 1, False)] * 2],
    ),
    "padded resnet": Network(padded_resnet, images, [(6, 1, False), (6, 1, True), (12, 1, False)]),
    "unet": Network(unet, images, [(4, 2, False), (7, 1, False), (4, 2, False)]),
    "mobile": Network(mobile, images, [(8, 1, False), (5, 1, True), (4, 2, False)]),
    "glu": Network(partial(between, nn.GLU(1), 8), images, [(8, 1, False)]),
    "pixel shuffle": Network(partial(between, nn.PixelShuffle(2), 4), images, [(4, 1, False)]),
    "chunk": Network(halves, images, [(5, 1, False), (6, 1, True)]),
    "attention by hand": Network(by_hand, sequences, [HEADS]),
    "encoder": Network(encoder, padded_sequences, [HEADS, (12, 1, True)] * 2),
    "bert": Network(bert, text, [*CACHED, (16, 1, False)]),
    "distilbert": Network(distilbert, text, [HEADS, UNITS, HEADS, UNITS, (16, 1, False)]),
    "vit": Network(vit, lambda: {"pixel_values": images()["input"]}, [HEADS, UNITS] * 2),
    "gpt2": Network(gpt2, text, [(4, 4, False), (64, 1, True), HEADS, (64, 1, True)]),
    "llama": Network(llama, text, [(4, 8, False), UNITS, (4, 8, True), UNITS]),
}
