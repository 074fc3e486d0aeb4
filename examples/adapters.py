"""Give each text in a batch its own generated adapter on distilgpt2, chosen by the kind of text."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import texts
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import hyperloss as hl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only check that it runs")
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps, length, judged = (1, 8, 1) if options.quick else (300, 64, 64)

model = AutoModelForCausalLM.from_pretrained(options.model).eval().requires_grad_(False)
kinds, train, test = texts.load(AutoTokenizer.from_pretrained(options.model), length)
test = [pieces[torch.linspace(0, len(pieces) - 1, judged).long()] for pieces in test]
train, test = ([pieces.to(options.device) for pieces in split] for split in (train, test))
target = hl.Target(model, "*.h.*").to(options.device)  # The transformer's blocks.


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def fit(name, conditions):
    """`conditions` has, for each kind of text, which adapter it gets."""
    torch.manual_seed(0)
    hypernetwork = nn.Sequential(nn.Embedding(len(kinds), 8), hl.heads.LowRank(target, 8, rank=4))
    hypernetwork, conditions = hypernetwork.to(options.device), conditions.to(options.device)
    optimizer = torch.optim.Adam(hypernetwork.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=name):
        batch = torch.randint(len(kinds), (8,))
        tokens = torch.stack([train[kind][torch.randint(len(train[kind]), (1,))] for kind in batch])
        losses = target.loss(hypernetwork(conditions[batch]), next_token_loss, hl.PerSet(tokens))
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return hypernetwork(conditions)


adapters = {
    "one shared adapter": fit("shared", torch.zeros(len(kinds), dtype=torch.long)),
    "generated adapters": fit("generated", torch.arange(len(kinds))),
}
with torch.no_grad():
    results = {"frozen model": torch.stack([next_token_loss(model, tokens) for tokens in test])}
    for name, sets in adapters.items():
        results[name] = target.loss(sets, next_token_loss, hl.PerSet(torch.stack(test)))
hl.heads.save_adapter(target, adapters["generated adapters"], options.output_dir / "adapter", 0)

figure, axis = plt.subplots(figsize=(7, 3.5), layout="constrained")
for place, (name, losses) in enumerate(results.items()):
    each = ", ".join(f"{kind} {loss:.2f}" for kind, loss in zip(kinds, losses, strict=True))
    print(f"{name}: held-out loss {losses.mean():.3f} ({each})")
    axis.bar(torch.arange(len(kinds)) + 0.27 * (place - 1), losses.cpu(), 0.27, label=name)
axis.set_xticks(range(len(kinds)), kinds)
axis.set_ylabel("held-out loss, nats a token")
figure.legend(loc="outside upper center", ncols=3)
figure.savefig(options.output_dir / "adapters.png")
print(
    f"Saved adapters.png, and the adapter for {kinds[0]} in PEFT's format, in {options.output_dir}"
)
