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
parser.add_argument("--quick", action="store_true", help="a short run, with weaker results")
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--head", choices=["SharedLowRank", "LowRank"], default="SharedLowRank")
parser.add_argument("--lr", type=float, default=1e-2, help="LowRank does best at 3e-3")
parser.add_argument("--one-adapter", action="store_true", help="give all kinds the same adapter")
parser.add_argument("--device", default="cpu")
parser.add_argument("--output-dir", type=Path, default=Path("outputs"))
options = parser.parse_args()
options.output_dir.mkdir(parents=True, exist_ok=True)
steps, length, judged = (6, 16, 16) if options.quick else (80, 64, 32)

model = AutoModelForCausalLM.from_pretrained(options.model).eval().requires_grad_(False)
kinds, train, test = texts.load(AutoTokenizer.from_pretrained(options.model), length)
test = [pieces[torch.linspace(0, len(pieces) - 1, judged).long()] for pieces in test]
train, test = ([pieces.to(options.device) for pieces in split] for split in (train, test))
target = hl.Target(model, "*.h.*").to(options.device)  # The transformer's blocks.


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


torch.manual_seed(0)
head = getattr(hl.heads, options.head)(target, 8, rank=4)
hypernetwork = nn.Sequential(nn.Embedding(len(kinds), 8), head).to(options.device)
conditions = torch.arange(len(kinds), device=options.device) * (not options.one_adapter)
optimizer = torch.optim.Adam(hypernetwork.parameters(), options.lr)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

torch.manual_seed(0)  # Every head gets the same batches.
history = []
for _ in trange(steps, desc=options.head, disable=None):
    batch = torch.randint(len(kinds), (8,))
    tokens = torch.stack([train[kind][torch.randint(len(train[kind]), (1,))] for kind in batch])
    loss = target.loss(hypernetwork(conditions[batch]), next_token_loss, hl.PerSet(tokens)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    history.append(loss.item())
size, late = sum(p.numel() for p in head.parameters()), torch.tensor(history[steps // 2 :]).mean()
print(f"The head has {size:,} parameters. Its training loss in the second half was {late:.3f}.")

with torch.no_grad():
    adapters = hypernetwork(conditions)
    results = {
        "frozen model": torch.stack([next_token_loss(model, tokens) for tokens in test]),
        "with adapters": target.loss(adapters, next_token_loss, hl.PerSet(torch.stack(test))),
    }
hl.heads.save_adapter(target, adapters, options.output_dir / "adapter", 0)

figure, axis = plt.subplots(figsize=(7, 3.5), layout="constrained")
for place, (name, losses) in enumerate(results.items()):
    each = ", ".join(f"{kind} {loss:.2f}" for kind, loss in zip(kinds, losses, strict=True))
    print(f"{name}: held-out loss {losses.mean():.3f} ({each})")
    axis.bar(torch.arange(len(kinds)) + 0.4 * (place - 0.5), losses.cpu(), 0.4, label=name)
axis.set_xticks(range(len(kinds)), kinds)
axis.set_ylabel("held-out loss, nats a token")
figure.legend(loc="outside upper center", ncols=2)
figure.savefig(options.output_dir / "adapters.png")
print(
    f"Saved adapters.png, and the adapter for {kinds[0]} in PEFT's format, in {options.output_dir}"
)
