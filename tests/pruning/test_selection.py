"""Which weights `find_mask` prunes, and which stay dense unless they are named."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperloss.pruning import apply_mask, find_mask, summarize
from tests.helpers import Lambda, close, mse, needs_script, snapshot
from tests.pruning.test_finding import METHODS, data, network, quick


def layers_of(module, sparsity=0.5, **options):
    mask = find_mask(module, None, None, sparsity, "magnitude", **options)
    return {name.removesuffix(".weight") for name in mask}


@pytest.mark.parametrize("method", METHODS)
def test_no_method_prunes_the_output_layer(method):
    options = quick(method) | {"rounds": 1, "cycles": None, "population": 1}
    assert list(find_mask(network(), mse, data(), 0.5, method, **options)) == ["0.weight"]


@pytest.mark.parametrize("pattern", ["global", "layer", "row", "2:4", "units"])
@pytest.mark.parametrize("select", [None, "*", nn.Linear, lambda name: True])
def test_no_pattern_or_broad_selection_prunes_it(pattern, select):
    assert layers_of(network(), pattern=pattern, select=select) - {"0.bias"} == {"0"}


def test_it_is_pruned_by_a_term_that_matches_no_other_weight():
    module = network()
    for term in "2", "2.weight", "2.*", module[2], module[2].weight, lambda name: "2" in name:
        assert layers_of(module, select=["*", term]) == {"0", "2"}
    assert layers_of(module, select=module.parameters()) == {"0", "2"}
    assert layers_of(module, {"*": 0.5}) == {"0"}
    assert layers_of(module, {"2": 0.5, "*": 0.5}) == {"0", "2"}
    with pytest.raises(ValueError, match="same layers"):
        layers_of(module, [{"2": 0.5, "*": 0.5}, 0.9])
    with pytest.raises(ValueError, match=r"unless `select` names them.*'2\.weight'"):
        layers_of(module, exclude="0")


def test_a_module_that_is_one_layer_is_pruned_but_keeps_its_outputs():
    assert layers_of(nn.Sequential(nn.Flatten(), nn.Linear(4, 4))) == {"1"}
    with pytest.raises(ValueError, match="nothing to prune"):
        layers_of(nn.Linear(4, 4), pattern="units")


def checked(m, x):
    batch, length, _ = x.shape
    assert length < 10
    hidden = m.b(x).view(batch, length, -1)
    for step in range(x.size(1)):
        hidden = m.c(hidden[:, step])
    return m.a(hidden)


def guarded(m, x):
    if x.ndim != 2:
        raise ValueError("It takes a matrix.")
    return m.a(m.c(m.b(x)))


def untraceable(m, x):
    hidden = m.c(m.b(x))
    return m.a(hidden), float(hidden.sum())


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.a(m.c(m.b(x).relu())).softmax(-1), "bc"),
        (lambda m, x: {"policy": m.a(hidden := m.c(x)), "value": m.b(hidden)}, "c"),
        (lambda m, x: m.a(m.c(x)) + m.b(x), "c"),
        (lambda m, x: m.a(m.b(m.a(m.c(x)))), "bc"),
        (lambda m, x: m.a(m.b(x)) if x.sum() > 0 else m.c(m.b(x)), "b"),
        (lambda m, x: m.c(m.b(x.to(m.a.weight.dtype))) @ m.a.weight.T, "bc"),
        (lambda m, x: F.linear(F.linear(m.c(x), m.a.weight), 2 * m.b.weight), "ac"),
        (lambda m, x: m.a(m.b(x)) + m.c.weight.exp() * x, "b"),
        (checked, "bc"),
        (guarded, "bc"),
        (untraceable, "bc"),
    ],
)
def test_output_layers_are_found_from_the_forward(forward, expected):
    module = Lambda(forward, **{name: nn.Linear(4, 4) for name in "abc"})
    assert layers_of(module) == set(expected)
    apply_mask(module, find_mask(module, None, None, 0.2, "random", select=module.parameters()))
    assert layers_of(nn.Sequential(nn.Linear(4, 4), module)) == {"0", *(f"1.{n}" for n in expected)}


def test_without_a_trace_they_are_found_by_name_and_place():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.z, self.value_head, self.a = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            hidden = self.a(float(x.sum()) * x)
            return self.value_head(hidden), self.z(hidden)

    assert layers_of(Model()) == {"a"}


@needs_script
@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_wrapped_and_scripted_modules():
    assert layers_of(nn.DataParallel(network())) == layers_of(torch.jit.script(network())) == {"0"}


def test_the_trace_leaves_no_mark():
    def forward(m, x):
        m.seen.append(random.random() + torch.rand(()))
        return m.a(m.b(x))

    module, calls = Lambda(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), []
    module.seen = []
    module.b.register_forward_hook(lambda *args: calls.append(args))
    before = snapshot(module), random.getstate(), torch.get_rng_state().tolist()
    assert layers_of(module) == {"b"}
    assert (snapshot(module), random.getstate(), torch.get_rng_state().tolist()) == before
    assert module.seen == calls == []


@pytest.mark.parametrize(
    ("name", "dense"),
    [
        ("LlamaForCausalLM", {"lm_head"}),
        ("LlamaForSequenceClassification", {"score"}),
        ("LlamaModel", set()),
        ("BertForPreTraining", {"cls.predictions.decoder", "cls.seq_relationship"}),
        ("DistilBertForSequenceClassification", {"classifier"}),
        ("T5ForConditionalGeneration", {"lm_head"}),
    ],
)
def test_hugging_face_models(name, dense):
    import transformers

    kind = getattr(transformers, name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    module = kind(kind.config_class(**sizes, intermediate_size=8))
    linear = {name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    assert layers_of(module) == layers_of(module, select=nn.Linear) == linear - dense


def test_a_tied_embedding_is_pruned_only_if_all_its_uses_are_named():
    layers = {"embed": nn.Embedding(20, 8), "body": nn.Linear(8, 8), "head": nn.Linear(8, 20)}
    module = Lambda(lambda m, x: m.head(m.body(m.embed(x))), **layers)
    module.head.weight = module.embed.weight
    for select in None, "*", nn.Linear:
        assert layers_of(module, select=select) == {"body"}
    for term in "head", "embed", module.head, nn.Embedding:
        with pytest.raises(ValueError, match=r"'embed\.weight', 'head\.weight' are tied"):
            layers_of(module, select=["*", term])
    with pytest.raises(ValueError, match="are tied"):
        layers_of(module, {"head": 0.9, "*": 0.5})
    assert find_mask(module, None, None, {"head": 0, "*": 0.5}, "random")["embed.weight"].all()
    assert layers_of(module, {"head": 0.5, "embed": 0.5}) == {"embed"}
    assert layers_of(module, select=module.head.weight) == {"embed"}


def test_select_and_exclude():
    module = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), *network(), nn.LayerNorm((2, 4)))
    module.positions = nn.Parameter(torch.randn(1, 3, 4))
    assert layers_of(module) == layers_of(module, select=nn.Linear) == {"1", "2"}
    assert layers_of(module, exclude="2") == {"1"}
    assert layers_of(module, select=[nn.Embedding, "1.*"]) == {"0", "1"}


def test_a_sparsity_for_each_layer():
    module = nn.Sequential(nn.Embedding(5, 8), *network(), nn.Linear(4, 2))

    def kept(sparsity):
        return summarize(find_mask(module, None, None, sparsity, "magnitude")).kept

    close(kept({"3.weight": 0.5}), {"3.weight": 24})
    close(kept({"1": 0.75, "*": 0}), {"1.weight": 24, "3.weight": 48})
    close(kept({"0": 0.5, "*": 0.5}), {"0.weight": 20, "1.weight": 48, "3.weight": 24})
    with pytest.warns(UserWarning, match="'1', which has no effect"):
        kept({"*": 0.5, "1": 0.9})


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_parametrized_weight_is_refused(wrap):
    module = nn.Sequential(wrap(nn.Linear(8, 8)), *network())
    with pytest.raises(ValueError, match="Remove the parametrization"):
        layers_of(module)
    assert layers_of(module, exclude="0") == {"1"}
