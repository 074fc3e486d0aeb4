"""Hugging Face models from tiny configurations, with masks and their usual outputs."""

from functools import partial

import torch
import transformers as hf

import hyperloss as hl
from tests.conformance.case import Case, K

TEXT = {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 0}
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 2}
ONE_LAYER = SIZES | {"num_hidden_layers": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2(dropout=0.0, layers=2):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = hf.GPT2Config(n_embd=8, n_head=2, n_layer=layers, n_positions=8, **TEXT, **rates)
    return hf.GPT2LMHeadModel(config)


def bert():
    config = hf.BertConfig(vocab_size=11, max_position_embeddings=8, **ONE_LAYER, **NO_DROPOUT)
    return hf.BertForMaskedLM(config)


def llama(layers=2):
    sizes = SIZES | {"num_hidden_layers": layers}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **TEXT, **sizes))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=11, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def vit():
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **ONE_LAYER, **NO_DROPOUT)
    return hf.ViTForImageClassification(config)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}
    config = hf.ResNetConfig(layer_type="basic", **sizes)
    return hf.ResNetForImageClassification(config)


def checkpointed(make):
    model = make()
    model.gradient_checkpointing_enable()
    return model


def text(per_set=False):
    lead = (K,) if per_set else ()
    ids = torch.randint(1, 11, (*lead, 2, 5))
    mask = torch.ones_like(ids)
    # Per set, only one mask has padding, so the sets disagree on whether a mask is needed.
    (mask[1] if per_set else mask)[0, 3:] = 0
    return (hl.PerSet(ids), hl.PerSet(mask)) if per_set else (ids, mask)


def images():
    return torch.randn(3, 3, 8, 8), torch.tensor([0, 2, 1])


def read(model, ids, mask):
    output = model(input_ids=ids, attention_mask=mask, labels=ids)
    return output.loss.double(), output.logits.double()


def look(model, pixels, labels):
    output = model(pixel_values=pixels, labels=labels)
    return output.loss, output.logits


# The language models round to float32 inside, in their norms, rotations or loss.
ROUNDED = {"smooth": False, "tolerance": 1e-5}
case = partial(Case, "Hugging Face models")
CASES = [
    *(
        case(f"{name}-{label}", make, inputs, train=train, call=read, **options)
        for name, make, options in [
            ("gpt2", partial(gpt2, layers=1), ROUNDED),
            ("bert", bert, {}),
            ("llama", partial(llama, layers=1), ROUNDED),
            ("t5", t5, ROUNDED),
        ]
        for label, inputs, train in [
            ("shared", text, False),
            ("per-set", partial(text, True), True),
        ]
    ),
    case("gpt2-checkpointed", partial(checkpointed, gpt2), text, call=read, **ROUNDED),
    case("bert-checkpointed", partial(checkpointed, bert), text, call=read),
    case(
        "gpt2-dropout",
        partial(gpt2, 0.1, layers=1),
        text,
        call=lambda m, i, a: read(m, i, a)[1],
        random=True,
    ),
    case("vit", vit, images, call=look),
    case("resnet", resnet, lambda: (torch.randn(3, 3, 16, 16), torch.tensor([0, 2, 1])), call=look),
    case("resnet", resnet, images, call=look, train=False),
]
