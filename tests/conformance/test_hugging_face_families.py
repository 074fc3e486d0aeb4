"""More families of Hugging Face models, against separate copies."""

import pytest
import torch
import transformers as hf

import hyperloss as hl
from tests.conformance.case import agree, gradient
from tests.conformance.hugging_face import SIZES, TEXT, gpt2, llama
from tests.helpers import copies_of, executor_of, random_sets

# torch runs `_grouped_mm`, `histc` and `isin` for one set at a time, and the rest batched.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
IDS = torch.tensor([[1, 5, 2, 9], [3, 3, 7, 4]])


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config), {"input_ids": IDS}


def whisper():
    sides = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
    }
    tokens = {"pad_token_id": 0, "decoder_start_token_id": 0, **TEXT}
    config = hf.WhisperConfig(d_model=8, num_mel_bins=4, max_source_positions=5, **sides, **tokens)
    inputs = {"input_features": torch.randn(2, 4, 10), "decoder_input_ids": IDS}
    return hf.WhisperForConditionalGeneration(config), inputs


def swin():
    sizes = {"embed_dim": 4, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
    config = hf.SwinConfig(image_size=8, patch_size=2, **sizes)
    return hf.SwinForImageClassification(config), {"pixel_values": torch.randn(2, 3, 8, 8)}


def adapted(kind, **options):
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(llama(), config), {"input_ids": IDS}


GROUPED = {"num_key_value_heads": 1, **TEXT, **SIZES}
EXPERTS = {"num_experts_per_tok": 2, **GROUPED}
# Each gives a model and its inputs, and says whether it runs batched.
FAMILIES = {
    "mixtral": (lambda: causal(hf.MixtralConfig(num_local_experts=4, **EXPERTS)), True),
    "qwen3-moe": (
        lambda: causal(hf.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=8, **EXPERTS)),
        True,
    ),
    "mamba": (
        lambda: causal(hf.MambaConfig(hidden_size=8, state_size=4, num_hidden_layers=1, **TEXT)),
        True,
    ),
    "gemma2": (lambda: causal(hf.Gemma2Config(head_dim=4, **GROUPED)), True),
    "bloom": (lambda: causal(hf.BloomConfig(hidden_size=8, n_head=2, n_layer=1, **TEXT)), False),
    "whisper": (whisper, True),
    "swin": (swin, True),
    "lora": (lambda: adapted("LoraConfig", r=2), True),
    "dora": (lambda: adapted("LoraConfig", r=2, use_dora=True), True),
    "ia3": (lambda: adapted("IA3Config"), True),
    "prompt": (lambda: adapted("PromptTuningConfig", num_virtual_tokens=2), True),
}


def trainable(name, parameter):
    return parameter.requires_grad


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("backend", ["vmap", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, backend):
    torch.set_default_dtype(torch.float32)
    make, batches = FAMILIES[family]
    module, inputs = make()
    sets = random_sets(module.eval(), select=trainable, spread=0.1)
    copies = copies_of(module, sets)
    expected = torch.stack([twin(**inputs).logits for twin in copies])
    expected.sin().sum().backward()

    target = hl.Target(module, trainable, backend=backend if batches else "auto")
    found = target(sets, **inputs).logits
    assert (executor_of(target, sets, **inputs) != "set by set") == batches
    agree(found, expected, 1e-4)
    gradients = {n: torch.stack([twin.get_parameter(n).grad for twin in copies]) for n in sets}
    agree(gradient(found.sin().sum(), sets), gradients, 1e-4)


@pytest.mark.filterwarnings("ignore::hyperloss.BatchingWarning")
@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate(make, beams):
    def generate(model):
        lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
        return model.generate(IDS, do_sample=False, num_beams=beams, pad_token_id=0, **lengths)

    module = make().eval()
    sets = random_sets(module, spread=1.0)
    expected = torch.stack([generate(twin) for twin in copies_of(module, sets)])
    assert not expected[0].equal(expected[1])
    target = hl.Target(module, backend="vmap" if beams == 1 else "auto")
    assert target.map(sets, generate).equal(expected)
