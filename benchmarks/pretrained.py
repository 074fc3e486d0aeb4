"""Sets that share distilgpt2's weights, beside what one would run instead."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyperloss as hl
from benchmarks import measure

LENGTH, RANK, LR = 64, 8, 1e-3
WEIGHTS = ["*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"]


def load(device: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model.eval().requires_grad_(False).to(device)


def _texts(model: nn.Module, *counts: int, length: int = LENGTH) -> Tensor:
    return torch.randint(model.config.vocab_size, (*counts, length + 1), device=model.device)


def token_losses(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return token_losses(model, tokens).mean()


def masks(
    model: nn.Module, texts: int, first: int = 0, count: int = 16
) -> dict[str, measure.Contender]:
    """Losses under masks of the heads and the feed-forward units, from block `first` on."""
    tokens, sizes = _texts(model, texts), {"attn": model.config.n_head, "mlp": 3072}
    gates = {
        f"transformer.h.{block}.{kind}.c_proj": torch.rand(count, size, device=model.device) < 0.8
        for block in range(first, model.config.n_layer)
        for kind, size in sizes.items()
    }

    def with_hooks(k: int) -> Tensor:
        with ExitStack() as hooks:
            for name, gate in gates.items():
                layer = model.get_submodule(name)
                wide = gate[k].repeat_interleave(len(layer.weight) // len(gate[k]))
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, g=wide: x[0] * g))
            return next_token_loss(model, tokens)

    def ours() -> list[Tensor]:
        named = {f"{name}.weight": gate[..., None] for name, gate in gates.items()}
        options = {"gradients": False, "progress": False}
        return [hl.pruning.score_masks(model, named, next_token_loss, [tokens], **options).losses]

    loop = torch.no_grad()(lambda: [torch.stack([with_hooks(k) for k in range(count)])])
    return {"loop": loop, "hyperloss": ours}


def adapters(model: nn.Module, count: int = 16) -> dict[str, measure.Contender]:
    """One Adam step on `count` texts, with an adapter for each text or one for all."""
    import peft

    tokens, target = _texts(model, count, 1), hl.Target(model, WEIGHTS)
    layers = ["c_attn", "c_proj", "c_fc"]
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers, fan_in_fan_out=True)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config, "all")
    optimizers = {}
    for name in ("all", *(f"text {k}" for k in range(count))):
        if name != "all":
            wrapped.add_adapter(name, config)
        own = [p for path, p in wrapped.named_parameters() if f".{name}." in path]
        optimizers[name] = torch.optim.Adam(own, LR, fused=True)
    wrapped.eval()

    def step(name: str, tokens: Tensor) -> Tensor:
        wrapped.set_adapter(name)
        optimizers[name].zero_grad()
        (losses := token_losses(wrapped, tokens)).mean().backward()
        optimizers[name].step()
        return losses.detach().view(len(tokens), -1).mean(1)

    sets = {}
    for name in target.layout.shapes:
        layer = name.removesuffix(".weight")
        lora = wrapped.base_model.model.get_submodule(layer)
        left, right = (
            torch.stack([side[f"text {k}"].weight.detach().T for k in range(count)])
            for side in (lora.lora_A, lora.lora_B)
        )
        sets[name] = hl.low_rank(model.get_parameter(name), left, right)
    run = hl.Trainer(target, sets, next_token_loss, hl.optim.Adam(LR))
    return {
        "one adapter": lambda: [step("all", tokens[:, 0])],
        "loop": lambda: [torch.cat([step(f"text {k}", tokens[k]) for k in range(count)])],
        "hyperloss": torch.no_grad()(lambda: [run.step(hl.PerSet(tokens))]),
    }


def perturbations(model: nn.Module, length: int, count: int = 64) -> dict[str, measure.Contender]:
    """Each of `count` texts under its own rank-1 noise, which is drawn anew in every call."""
    tokens, target = _texts(model, count, 1, length=length), hl.Target(model, WEIGHTS)

    def ours() -> list[Tensor]:
        sets = {}
        for name, (rows, columns) in target.layout.shapes.items():
            left = 1e-4 * torch.randn(count, rows, 1, device=model.device)
            right = torch.randn(count, 1, columns, device=model.device)
            sets[name] = hl.low_rank(model.get_parameter(name), left, right)
        return [target.loss(sets, next_token_loss, hl.PerSet(tokens))]

    def plain() -> list[Tensor]:
        return [token_losses(model, tokens[:, 0]).view(count, -1).mean(1)]

    return {"plain": torch.no_grad()(plain), "hyperloss": torch.no_grad()(ours)}


def speed(device: str, seconds: float) -> None:
    model = load(device)

    def rows() -> Iterator[list[object]]:
        jobs = {
            "16 masks, 1 text": lambda: masks(model, 1),
            "16 masks, 4 texts": lambda: masks(model, 4),
            "16 masks of the last block, 4 texts": lambda: masks(model, 4, first=5),
            "16 adapters": lambda: adapters(model),
            "64 perturbations, 16 tokens": lambda: perturbations(model, 16),
            "64 perturbations, 64 tokens": lambda: perturbations(model, 64),
        }
        for job, make in jobs.items():
            contenders = make()
            # The adapters agree here since none has been trained, and the noise is small.
            measure.check_equal(contenders)
            ms = measure.times(contenders, device, seconds)
            mb = {name: measure.peak_bytes(run, device) / 1e6 for name, run in contenders.items()}
            for name in list(contenders)[:-1]:
                ratio = f"{ms[name] / ms['hyperloss']:.2f}x"
                yield [job, name, ms[name], ms["hyperloss"], ratio, mb[name], mb["hyperloss"]]

    header = ["job", "beside", "its ms", "hyperloss ms", "speed", "its MB", "hyperloss MB"]
    measure.print_table("Sets that share distilgpt2's weights", header, rows())
