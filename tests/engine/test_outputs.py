import pytest
import torch
from torch import distributions as D
from torch import nn

import hyperloss as hl
from tests.conformance import hugging_face
from tests.engine.test_target import Pair, Record
from tests.helpers import close, copies_of, random_sets


@pytest.fixture
def run(target_of):
    """`fn(h)` for three sets through the engine, and for three copies."""
    module, x = nn.Linear(3, 3), torch.randn(3, 3)  # Every axis is K long, to catch any mix-up.
    sets = random_sets(module)

    def both(fn):
        stacked = target_of(module).map(sets, lambda model: fn(model(x)))
        return stacked, [fn(c(x)) for c in copies_of(module, sets)]

    return both


def test_nested_results(run):
    found, each = run(
        lambda h: {
            "pair": Pair(h, [h.argmax(), None]),
            "record": Record(h.T, "text"),
            "max": h.max(0),
            "constant": (torch.ones(2), 1.5, h.shape),
        }
    )
    close(found["pair"].left, torch.stack([e["pair"].left for e in each]))
    close(found["pair"].right, [torch.stack([e["pair"].right[0] for e in each]), None])
    close(found["max"].indices, torch.stack([e["max"].indices for e in each]))
    close(found["record"].value, found["pair"].left.mT)
    assert found["record"].note == "text"
    close(found["constant"], (torch.ones(3, 2), 1.5, (3, 3)))
    assert found["constant"][0].is_contiguous()


@pytest.mark.parametrize(
    "make",
    [
        lambda h: D.Normal(h, h[0].exp()),
        lambda h: D.Categorical(logits=h),
        lambda h: D.Independent(D.Bernoulli(logits=h), 1),
        lambda h: D.Beta(h.exp(), 2.0),
        lambda h: D.MultivariateNormal(h, h @ h.T + torch.eye(3)),
        lambda h: D.LowRankMultivariateNormal(h, h[:, :2], h[0].exp()),
        lambda h: D.MixtureSameFamily(D.Categorical(logits=h), D.Normal(h, 1.0)),
        lambda h: D.LogNormal(h, 1.0),
        lambda h: D.TransformedDistribution(
            D.Normal(h, 1.0), [D.AffineTransform(h[0], h[1].exp())]
        ),
    ],
)
def test_distributions_gain_a_batch_axis(run, make):
    found, each = run(make)
    assert found.batch_shape == (3, *each[0].batch_shape)
    sample = found.sample()
    close(
        found.log_prob(sample),
        torch.stack([d.log_prob(s) for d, s in zip(each, sample, strict=True)]),
    )


@pytest.mark.parametrize("fn", [lambda h: lambda: h, lambda h: nn.ReLU()])
def test_what_cannot_stack_is_refused(run, fn):
    with pytest.raises(TypeError, match="cannot be given a K axis"):
        run(fn)


def test_results_that_differ_between_sets():
    target, sets = hl.Target(nn.Linear(1, 1), backend="loop"), torch.tensor([[1.0, 1], [2, 2]])
    assert target.map(sets, lambda model: model.bias.item() / 3).tolist() == [1 / 3, 2 / 3]
    with pytest.raises(ValueError, match=r"shapes \[1\] and \[2\]"):
        target.map(sets, lambda model: torch.ones(int(model.bias)))
    with pytest.raises(ValueError, match="structured"):
        target.map(sets, lambda model: [None] * int(model.bias))
    with pytest.raises(TypeError, match="type str"):
        target.map(sets, lambda model: str(int(model.bias)))


@pytest.mark.parametrize("make", [hugging_face.gpt2, hugging_face.llama, hugging_face.t5])
def test_hugging_face_output_with_its_cache(target_of, make):
    module, (ids, mask) = make().eval(), hugging_face.text()
    inputs = {"input_ids": ids, "attention_mask": mask, "output_hidden_states": True}
    if make is hugging_face.t5:
        inputs["decoder_input_ids"] = ids
    sets = random_sets(module)
    found, last = target_of(module)(sets, **inputs), copies_of(module, sets)[-1](**inputs)
    assert type(found) is type(last)
    assert list(found) == list(last)
    close(found.logits[-1], last["logits"], rtol=1e-5, atol=1e-5)
    for name in [name for name in last if name.endswith("hidden_states")]:
        close([h[-1] for h in found[name]], list(last[name]), rtol=1e-5, atol=1e-5)
    caches = [
        getattr(o.past_key_values, "self_attention_cache", o.past_key_values) for o in (found, last)
    ]
    close(caches[0].layers[0].keys[-1], caches[1].layers[0].keys, rtol=1e-5, atol=1e-5)
