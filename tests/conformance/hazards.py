"""Cases built from the things that real models do and that plain vmap does not expect."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hyperloss as hl
from tests.conformance.case import Case, K
from tests.helpers import Lambda, mlp

CASES = []


def rows():
    return (torch.randn(5, 3),)


def add(family, name, make, inputs=rows, **options):
    CASES.append(Case(family, name, make, inputs, **options))


def after_linear(family, name, fn, **options):
    """`fn(h, x)`, where h is a linear layer's output on x."""
    add(family, name, lambda: Lambda(lambda m, x: fn(m.fc(x), x), fc=nn.Linear(3, 3)), **options)


def first_layer(change):
    def make():
        module = mlp()
        change(module[0])
        return module

    return make


family = "Weight norm, spectral norm and pruning"
for dim in (0, 1, None):
    for api, change in [
        ("hook", nn.utils.weight_norm),
        ("parametrized", parametrizations.weight_norm),
    ]:
        add(family, f"weight_norm-{api}-{dim}", first_layer(partial(change, dim=dim)), twice=False)
for api, change in [
    ("hook", nn.utils.spectral_norm),
    ("parametrized", parametrizations.spectral_norm),
]:
    add(family, f"spectral_norm-{api}", first_layer(change), smooth=False)
    add(family, f"spectral_norm-{api}", first_layer(change), train=False)
add(family, "prune", first_layer(partial(prune.l1_unstructured, name="weight", amount=0.5)))
add(
    family,
    "parametrization",
    first_layer(
        partial(
            parametrize.register_parametrization,
            tensor_name="weight",
            parametrization=nn.Softplus(),
        )
    ),
)

family = "Activation checkpointing"
for reentrant in (True, False):
    add(
        family,
        f"checkpoint-reentrant={reentrant}",
        lambda reentrant=reentrant: Lambda(
            lambda m, x: checkpoint(m.block, m.fc(x), use_reentrant=reentrant),
            fc=nn.Linear(3, 3),
            block=mlp(nn.LayerNorm(4)),
        ),
        twice=not reentrant,
    )
add(
    family,
    "checkpoint_sequential",
    lambda: Lambda(lambda m, x: checkpoint_sequential(m.net, 2, x, use_reentrant=False), net=mlp()),
)

family = "Shared and aliased state"


def tied():
    module = Lambda(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    module.b.weight = module.a.weight
    return module


def registered_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer)


class Aliased(nn.Module):
    """Reaches one layer in every indirect way."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.weights = [self.fc.weight]
        self.nested = {"layers": (self.fc,)}
        self.helper = SimpleNamespace(bias=self.fc.bias)
        self.method = self.fc.forward
        self.closure = lambda x: self.fc(x)
        self.partial = partial(F.linear, weight=self.fc.weight)

    def forward(self, x):
        x = (x @ self.weights[0] + self.helper.bias).tanh()
        return self.partial(self.closure(self.method(self.nested["layers"][0](x)).sin()))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.cache, self.history, self.memory = None, [], SimpleNamespace()
        self.calls = torch.zeros(())

    def forward(self, x):
        if self.cache is None:
            self.cache = self.fc.weight.exp()
        self.history.append(self.fc(x))
        self.memory.last = getattr(self.memory, "last", 0) + self.history[0]
        self.calls += 1
        return (sum(self.history) + self.memory.last) @ self.cache * self.calls


class Averaging(nn.Module):
    """Updates one buffer in place, replaces another, and counts in a third."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("peak", torch.zeros(3))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        h = self.fc(x)
        self.mean.mul_(0.9).add_(0.1 * h.detach().mean(0))
        self.peak = torch.maximum(self.peak, h.detach().amax(0))
        self.count += 1
        return h - self.mean + self.peak * self.count


def clamp_weights(module, x):
    with torch.no_grad():
        module.fc.weight.clamp_(-0.3, 0.3)
    return module.fc(x)


def hooked():
    module = mlp()
    module[0].register_forward_pre_hook(lambda m, args: (args[0] * m.bias.sum(),))
    module[0].register_forward_hook(lambda m, args, output: output + module[2].bias.sum())
    return module


class ViewsFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 2, 2), nn.Linear(8, 4)

    def forward(self, x):
        h = F.max_pool2d(self.conv(x).relu_(), 2)
        h = self.fc(h.view(len(h), -1).tanh_())
        return h.view(-1)


def twice_through_norm(model, x):
    model(x)
    return model.eval()(x)


add(family, "tied-weights", tied)
add(family, "registered-twice", registered_twice)
add(family, "aliases", Aliased)
add(family, "caches-on-self", Caching)
add(family, "buffer-updates", Averaging, smooth=False)
add(
    family,
    "writes-own-weights",
    lambda: Lambda(clamp_weights, fc=nn.Linear(3, 2)),
    smooth=False,
    transforms=False,
)
add(family, "hooks", hooked)
add(family, "view-after-convolution", ViewsFeatures, lambda: (torch.randn(2, 1, 5, 5),))
add(
    family, "train-then-eval", lambda: mlp(nn.BatchNorm1d(4)), call=twice_through_norm, smooth=False
)
add(family, "in-place-on-input", lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp()))
add(
    family,
    "in-place-on-per-set-input",
    lambda: nn.Sequential(nn.ELU(inplace=True), mlp()),
    lambda: (hl.PerSet(torch.randn(K, 5, 3)),),
)
add(
    family,
    "adds-to-input",
    lambda: Lambda(lambda m, x: x.add_(m.fc(x.clone())), fc=nn.Linear(3, 3)),
)
add(
    family,
    "scripted-child",
    lambda: nn.Sequential(torch.jit.script(mlp(nn.GELU())), nn.Tanh()),
    twice=False,
    transforms=False,
)


def roll_out(h, x):
    alive, total, state = torch.ones(5, dtype=torch.bool), torch.zeros(5, 3), x + 1
    for step in range(3):
        state *= h.cos()
        state -= step * h
        alive &= state[:, 0] > -1
        total += alive[:, None].to(x) * state
    return total.div_(2 + h.square()).add_(h, alpha=0.5)


# A single copy could not do this inside a vmap of the user's either.
after_linear(family, "accumulators", roll_out, transforms=False)

family = "Derivatives inside the model"


def laplacian(model, x):
    field = lambda point: model(point).sum()  # noqa: E731
    return torch.func.vmap(torch.func.hessian(field))(x).diagonal(dim1=1, dim2=2).sum(1)


def input_gradient(model, x):
    return torch.func.grad(lambda x: model(x).square().sum())(x)


def autograd_residual(model, x):
    x.requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def normed(name, *args, **kwargs):
    return lambda: nn.Sequential(nn.Linear(3, 4), getattr(nn, name)(*args, **kwargs), nn.Tanh())


add(family, "laplacian", mlp, call=laplacian, recomputes=False)
add(family, "jvp", mlp, call=lambda m, x: torch.func.jvp(m, (x,), (torch.ones_like(x),)))
add(
    family,
    "grad-GroupNorm",
    normed("GroupNorm", 1, 4),
    call=input_gradient,
    twice=False,
    recomputes=False,
)

family = "Dropout and random operations"
for name, fn in {
    "Normal.rsample": lambda h, x: distributions.Normal(h, h.exp()).rsample((2,)),
    "MultivariateNormal": lambda h, x: distributions.MultivariateNormal(
        h[0], h.T @ h + torch.eye(3)
    ).rsample(),
    "Uniform.rsample": lambda h, x: distributions.Uniform(h, h + 1).rsample(),
    "Categorical.sample": lambda h, x: h * distributions.Categorical(logits=h).sample()[:, None],
    "Bernoulli.sample": lambda h, x: h * distributions.Bernoulli(logits=h).sample(),
    "randn": lambda h, x: h * torch.randn(5, 3) + torch.rand((3,)) + torch.randn_like(h),
    "randint": lambda h, x: h[torch.randperm(5)] * torch.randint(1, 9, (3,)),
    "normal": lambda h, x: h * torch.normal(x, 2.0) * torch.empty_like(h).uniform_(1, 2),
    "gumbel_softmax": lambda h, x: F.gumbel_softmax(h, tau=2.0),
    "dropout-in-place-on-shared": lambda h, x: h * F.dropout(x + 1, inplace=True),
}.items():
    after_linear(family, name, fn, random=True)
add(
    family,
    "dropout-in-place-on-input",
    lambda: nn.Sequential(nn.Dropout(inplace=True), mlp()),
    random=True,
)
after_linear(
    family,
    "log_prob",
    lambda h, x: distributions.MultivariateNormal(h[0], h.T @ h + torch.eye(3)).log_prob(x),
)

family = "Attention and Transformers"


def sdpa(h, x, **options):
    heads = h.expand(2, 2, 5, 3) * torch.tensor([1.0, 2.0]).view(2, 1, 1)
    shared = heads[:, :1] if options.get("enable_gqa") else heads
    return F.scaled_dot_product_attention(heads, shared, shared.sin(), **options)


blind = torch.ones(5, 5, dtype=torch.bool).tril(-1)  # The first query sees nothing.
after_linear(family, "sdpa-causal", partial(sdpa, is_causal=True, scale=0.7))
after_linear(family, "sdpa-grouped", partial(sdpa, enable_gqa=True))
after_linear(family, "sdpa-empty-row", partial(sdpa, attn_mask=blind))
after_linear(family, "sdpa-learned-bias", lambda h, x: sdpa(h, x, attn_mask=h @ x.T))

family = "Custom autograd functions"


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


after_linear(family, "Function-with-vmap-rule", lambda h, x: Cube.apply(h))

family = "Code that cannot be batched"


class OldSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Adjoint(torch.autograd.Function):
    """Calls a layer again during backward, as ODE solvers and hand-written checkpoints do."""

    @staticmethod
    def forward(ctx, layer, x, *parameters):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        layer, graph = ctx.layer, torch.is_grad_enabled()
        with torch.enable_grad():
            output = layer(*ctx.saved_tensors)
        return (
            None,
            None,
            *torch.autograd.grad(output, list(layer.parameters()), grad, create_graph=graph),
        )


def assign(h, x):
    canvas = torch.zeros(5, 3)
    canvas[1:] = h[1:]
    return canvas


def fill_then_read(h, x):
    noise = torch.empty(5, 3)
    noise.normal_()
    return h * noise


def add_through_alias(h, x):
    total = x + 1
    row = total[0]
    total += h
    return row * total


def write_through_view(h, x):
    h.view(-1)[:2] *= 3
    return h


def recover_from_error(h, x):
    try:
        return h * (2.0 if h.sum().item() < 1e9 else 1.0)
    except RuntimeError:
        return h


def hook_gradient(h, x):
    if h.requires_grad:
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return h


# Under a vmap of the user's own, torch refuses to fill a new tensor with batched values.
writes = partial(after_linear, "Shared and aliased state", transforms=False)
writes("assignment", assign)
writes("index_add_", lambda h, x: torch.zeros(2, 3).index_add_(0, torch.tensor([0, 1, 0, 0, 1]), h))
writes("write-through-view", write_through_view)

unbatched = partial(after_linear, family, batches=False, transforms=False)
unbatched("branch", lambda h, x: h.exp() if h[0, 0] > h[1, 0] else h.sin())
unbatched("item", lambda h, x: h * h.argmax().item())
unbatched("boolean-index", lambda h, x: h[h > 0].square().sum())
unbatched("nonzero", lambda h, x: h * len(h.relu().nonzero()))
unbatched("numpy", lambda h, x: h * torch.from_numpy(h.detach().sign().numpy()))
unbatched("data", lambda h, x: h * h.data.sign())
unbatched("adds-through-an-alias", add_through_alias)
unbatched(
    "channels-last", lambda h, x: h.expand(2, 2, 5, 3).contiguous(memory_format=torch.channels_last)
)
unbatched("old-Function", lambda h, x: OldSquare.apply(h))
unbatched("fill-then-read", fill_then_read, random=True)
unbatched("caught-error", recover_from_error)
unbatched("gradient-hook", hook_gradient, smooth=False, linear=False)
add(family, "autograd.grad", mlp, call=autograd_residual, batches=False, transforms=False)
add(
    family,
    "adjoint",
    lambda: Lambda(lambda m, x: Adjoint.apply(m.net, x, *m.net.parameters()), net=mlp()),
    batches=False,
    transforms=False,
)
scripted = partial(add, family, batches=False, transforms=False, twice=False)
scripted("scripted-root", lambda: torch.jit.script(mlp(nn.BatchNorm1d(4))), train=False)
scripted(
    "scripted-embedding",
    lambda: torch.jit.script(nn.Embedding(3, 2, padding_idx=0)),
    lambda: (hl.PerSet(torch.randint(3, (K, 8))),),
    smooth=False,
    twice=True,
)
