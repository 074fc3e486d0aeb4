import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf

import hyperloss as hl
from tests.helpers import close
from tests.resizing import networks
from tests.resizing.networks import NETWORKS, by_magnitude, masked_copy, output

pytestmark = pytest.mark.filterwarnings("error:Some masked units stay")
nearly = partial(close, rtol=1e-5, atol=1e-5)
NAMES = ["bert", "distilbert", "vit", "gpt2", "llama"]


def without_last_attention(name, module):
    weight = {"gpt2": "*.1.attn.c_proj.weight", "llama": "*.1.self_attn.o_proj.weight"}[name]
    return {n: torch.zeros(shape) for n, shape in hl.Layout(module, weight).shapes.items()}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("whole", [False, True])
def test_generate_gives_the_masked_text(name, whole):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    mask = without_last_attention(name, module) if whole else by_magnitude(module, inputs, 0.5)
    masked = masked_copy(module, mask)
    hl.resize(module, inputs, mask=mask)
    prompt = {key: value.flip(1) for key, value in inputs.items()}  # Padded on the left.
    for options in {}, {"num_beams": 2}:
        texts = [m.generate(**prompt, max_new_tokens=6, **options) for m in (module, masked)]
        assert texts[0].equal(texts[1])


@pytest.mark.parametrize(
    ("name", "layer", "weight", "shape", "sizes"),
    [
        (
            "gpt2",
            "transformer.h.0.attn",
            "c_proj",
            (4, 1),
            {"num_heads": 3, "split_size": 12, "head_dim": 4},
        ),
        (
            "distilbert",
            "distilbert.transformer.layer.0.attention",
            "out_lin",
            (1, 4),
            {"n_heads": 3, "dim": 16},
        ),
        (
            "bert",
            "bert.encoder.layer.0.attention.self",
            "../output.dense",
            (1, 4),
            {"num_attention_heads": 3, "all_head_size": 12, "attention_head_size": 4},
        ),
        (
            "llama",
            "model.layers.0.mlp",
            "down_proj",
            (1, 4),
            {"intermediate_size": 18, "hidden_size": 16},
        ),
    ],
)
def test_the_sizes_on_modules_follow(name, layer, weight, shape, sizes):
    network = NETWORKS[name]
    module, key = network.build(), f"{layer}.{weight}.weight".replace("self.../", "")
    hl.resize(module, network.inputs(), mask={key: torch.tensor([1, 0, 1, 1]).view(shape)})
    for model in module, hl.load_resized(network.make(), module.state_dict()):
        assert {key: getattr(model.get_submodule(layer), key) for key in sizes} == sizes


@pytest.mark.parametrize("name", NAMES)
def test_uniform_widths_load_with_plain_from_pretrained(name, tmp_path):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    old, settings, size = module.config, module.config.to_dict(), hl.Layout(module).size
    sparsity = 0.6 if name in ("vit", "llama") else 0.25  # The first needs heads to go too.
    hl.resize(module, inputs, mask=by_magnitude(module, inputs, sparsity, uniform=True))
    module.save_pretrained(tmp_path)
    loaded, report = type(module).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and hl.Layout(loaded).size < size
    assert old.to_dict() == settings  # Another model may share it.
    nearly(output(loaded, inputs), output(module, inputs))


@pytest.mark.parametrize("name", NAMES)
def test_any_widths_load_with_load_pretrained(name, tmp_path):
    module, inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
    hl.resize(module, inputs, mask=by_magnitude(module, inputs, 0.3))
    hl.resize(module, inputs, mask=by_magnitude(module, inputs, 0.3))
    module.save_pretrained(tmp_path)
    loaded = hl.load_pretrained(type(module), tmp_path)
    assert type(loaded) is type(module) and repr(loaded) == repr(module)
    nearly(output(loaded, inputs), output(module, inputs))
    with pytest.raises(RuntimeError, match="mismatch"):
        type(module).from_pretrained(tmp_path)


def test_a_model_without_a_branch_loads_by_an_auto_class(tmp_path):
    module, inputs = NETWORKS["gpt2"].build(), NETWORKS["gpt2"].inputs()
    hl.resize(module, inputs, mask=without_last_attention("gpt2", module))
    module.save_pretrained(tmp_path)
    loaded = hl.load_pretrained(hf.AutoModelForCausalLM, tmp_path)
    nearly(output(loaded, inputs), output(module, inputs))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight

    config = json.loads((tmp_path / "config.json").read_text())
    config["hyperloss_resized"]["version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="newer hyperloss"):
        hl.load_pretrained(hf.AutoModelForCausalLM, tmp_path)


def test_a_folder_without_the_marks_of_removed_branches_loads_whole():
    folder = Path(__file__).parents[1] / "saved" / "resized-gpt2-v1"
    assert not any(
        hl.load_pretrained(hf.GPT2LMHeadModel, folder, output_loading_info=True)[1].values()
    )


def saved_without_a_branch(name, folder):
    module = NETWORKS[name].build()
    hl.resize(module, NETWORKS[name].inputs(), mask=without_last_attention(name, module))
    module.save_pretrained(folder)
    return module


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_no_plain_loader_invents_a_branch_that_went(name, tmp_path):
    module = saved_without_a_branch(name, tmp_path / "first")
    loaded, report = hl.load_pretrained(type(module), tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    loaded.save_pretrained(tmp_path / "second")
    for folder in "first", "second":
        with pytest.raises(RuntimeError, match="mismatch"):
            type(module).from_pretrained(tmp_path / folder)
    with pytest.raises(RuntimeError, match="size mismatch"):
        NETWORKS[name].make().load_state_dict(module.state_dict(), strict=False)


@pytest.mark.parametrize("cls", [hf.AutoModelForCausalLM, hf.AutoModelForTokenClassification])
@pytest.mark.parametrize("key", ["h.0.mlp.c_fc.weight", "h.1.attn.constant"])
def test_a_folder_that_lacks_a_weight_is_refused(key, cls, tmp_path):
    saved_without_a_branch("gpt2", tmp_path)
    state = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    del state[f"transformer.{key}"]
    safetensors.torch.save_file(state, path, {"format": "pt"})
    with pytest.raises(ValueError, match=f"no fitting weights for 'transformer.{key}'"):
        hl.load_pretrained(cls, tmp_path)


@pytest.mark.parametrize(
    ("table", "key", "value", "message"),
    [
        ("shapes", "transformer.h.0.mlp.c_fc.bias", [2**40], "too small to hold"),
        ("records", "transformer.h.1.attn.resized_away", [-1, 2**40, 2], "too small to hold"),
        ("records", "transformer.h.1.attn.resized_away", 0, "is damaged"),
        ("shapes", "transformer.h.0.mlp.c_fc.bias", [3], "no fitting weights"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(table, key, value, message, tmp_path):
    saved_without_a_branch("gpt2", tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["hyperloss_resized"][table][key] = value
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        hl.load_pretrained(hf.GPT2LMHeadModel, tmp_path, ignore_mismatched_sizes=True)


def test_the_options_of_from_pretrained_reach_the_config(tmp_path):
    saved_without_a_branch("gpt2", tmp_path / "inner")
    options = {"local_files_only": True, "trust_remote_code": False, "subfolder": "inner"}
    read = hf.AutoConfig.from_pretrained
    with mock.patch.object(hf.AutoConfig, "from_pretrained", wraps=read) as spy:
        loaded = hl.load_pretrained(hf.AutoModel, tmp_path, dtype=torch.half, **options)
    assert spy.call_args.kwargs == options and loaded.dtype == torch.half


@pytest.mark.parametrize("saves_base", [False, True])
def test_a_resized_base_model_loads_for_another_task(saves_base, tmp_path):
    module, inputs = NETWORKS["gpt2"].build(), NETWORKS["gpt2"].inputs()
    module = module.base_model if saves_base else module
    hl.resize(module, inputs, mask=by_magnitude(module, inputs, 0.5))
    module.save_pretrained(tmp_path)
    for cls in hf.AutoModel, hf.AutoModelForTokenClassification:
        loaded = hl.load_pretrained(cls, tmp_path)
        nearly(loaded.base_model(**inputs)[0], module.base_model(**inputs)[0])


def test_a_resized_head_does_not_load_for_another_task(tmp_path):
    module, inputs = NETWORKS["distilbert"].build(), NETWORKS["distilbert"].inputs()
    hl.resize(module, inputs, keep={"pre_classifier": [0, 1]})
    module.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"pre_classifier.* no part of the base model"):
        hl.load_pretrained(hf.AutoModelForTokenClassification, tmp_path)


def test_the_first_attention_of_each_type_stays():
    """The cache reads the length for a sliding mask from the first sliding layer."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 50}
    sliding = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
    config = hf.Qwen2Config(num_hidden_layers=4, num_key_value_heads=2, **sizes, **sliding)
    groups = hl.pruning.list_groups(hf.Qwen2ForCausalLM(config), torch.randint(50, (2, 6)))
    assert [g.removable for g in groups if g.kind == "heads"] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("exclude", [None, "encoder.block.0", "*DenseReluDense*"])
def test_heads_whose_numbers_must_agree_are_left_out(exclude):
    """T5's first cross-attention makes a bias with a row for each head, which the others use."""
    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=8, num_layers=2, num_heads=4)
    tokens = torch.randint(50, (2, 6))
    inputs = {"input_ids": tokens, "decoder_input_ids": tokens}
    groups = hl.pruning.list_groups(hf.T5Model(config), inputs, exclude=exclude)
    assert sum("EncDecAttention" in name for name in groups.left_out) == 2


@pytest.mark.parametrize("gone", [slice(8), slice(None)])
def test_whisper_takes_its_timestamps_from_the_same_heads(gone):
    sizes = {"d_model": 32, "vocab_size": 60, "max_source_positions": 10, "num_mel_bins": 8}
    sizes |= {"encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    module = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, **ids)).eval()
    module.generation_config.alignment_heads = [[0, 1], [1, 0], [1, 3], [2, 2]]
    batch = {"input_features": torch.randn(1, 8, 20), "labels": torch.randint(3, 60, (1, 4))}
    (kept := torch.ones(1, 32))[:, gone] = 0
    hl.resize(module, batch, mask={"model.decoder.layers.1.encoder_attn.out_proj.weight": kept})
    expected = [[0, 1], [1, 2], [2, 2]] if kept.any() else [[0, 1], [1, 2]]
    assert module.generation_config.alignment_heads == expected


def test_an_id_beyond_a_trimmed_vocabulary_is_named_as_the_cause():
    module = networks.llama(tie_word_embeddings=True).eval()
    with pytest.raises(ValueError, match="The example may have only ids that are left"):
        hl.resize(module, torch.tensor([[1, 22]]), keep={"lm_head": slice(16)})


def test_a_deep_model_in_bfloat16_takes_its_own_mask():
    sizes = networks.SIZES | networks.TEXT | {"num_hidden_layers": 16}
    module = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).bfloat16().eval()
    tokens = torch.randint(23, (1, 16))
    mask = by_magnitude(module, (tokens,), 0.25)
    expected = masked_copy(module, mask).double()(tokens).logits
    hl.resize(module, tokens, mask=mask)
    close(module.double()(tokens).logits, expected, rtol=1e-3, atol=1e-3)


def test_experts_of_any_width_run_when_they_are_loaded(tmp_path):
    sizes = networks.SIZES | networks.TEXT | {"num_key_value_heads": 4, "num_local_experts": 3}
    config = hf.MixtralConfig(**sizes, experts_implementation="eager")
    module, tokens = hf.MixtralForCausalLM(config).float().eval(), torch.randint(23, (2, 8))
    mask = {"model.layers.0.mlp.experts.down_proj": (torch.arange(24) > 2)[None, None]}
    hl.resize(module, tokens, mask=mask)
    module.save_pretrained(tmp_path)
    assert module.model.layers[0].mlp.experts.down_proj.shape[-1] == 21
    nearly(
        hl.load_pretrained(hf.AutoModelForCausalLM, tmp_path)(tokens).logits, module(tokens).logits
    )


@pytest.mark.parametrize("gone", [[0, 3, 4, 6], [0, 1], [0, 1, 2, 5, 7]])
def test_a_mask_removes_single_query_heads(gone):
    module, inputs = NETWORKS["llama"].build(), NETWORKS["llama"].inputs()
    kept = torch.ones(8).index_fill(0, torch.tensor(gone), 0)
    mask = {"model.layers.1.self_attn.o_proj.weight": kept[None]}
    expected = output(masked_copy(module, mask), inputs)
    hl.resize(module, inputs, mask=mask)
    assert module.model.layers[1].self_attn.o_proj.in_features == 4 * (8 - len(gone))
    nearly(output(module, inputs), expected)
