"""Perplexity of distilgpt2 on WikiText-2, after pruning by Wanda and by magnitude, and a refit.

python -m benchmarks.wanda --data-dir DIR

The folder holds WikiText-2's tokenised valid.txt and test.txt (Merity et al. 2016, CC BY-SA), as
in word_language_model/data/wikitext-2 of github.com/pytorch/examples.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import hyperloss as hl
from benchmarks import measure, pretrained

LENGTH, CALIBRATION = 512, 32
MASKS = {
    "magnitude, 50% of each layer": ("magnitude", "layer"),
    "magnitude, 50% of each row": ("magnitude", "row"),
    "wanda, 50% of each row": ("wanda", "row"),
    "magnitude, 2:4": ("magnitude", "2:4"),
    "wanda, 2:4": ("wanda", "2:4"),
}


def pieces(path, count, device, length=LENGTH, name=pretrained.DISTILGPT2):
    """`count` pieces of the text, spread evenly over it."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(path.read_text("utf-8"), verbose=False)["input_ids"])
    rows = tokens.unfold(0, length + 1, length)
    return rows[:: max(len(rows) // count, 1)][:count].to(device)


@torch.no_grad()
def perplexity(model, test):
    losses = [pretrained.next_token_loss(model, tokens) for tokens in test.split(1)]
    return torch.stack(losses).mean().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--pieces", type=int, default=48, help=f"of {LENGTH} test tokens each")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    calibration = pieces(options.data_dir / "valid.txt", CALIBRATION, options.device)[:, :-1]
    test = pieces(options.data_dir / "test.txt", options.pieces, options.device)

    model = pretrained.load(options.device)
    rows = [["dense", f"{perplexity(model, test):.1f}", ""]]
    for label, (method, pattern) in MASKS.items():
        start = time.perf_counter()
        mask = hl.pruning.find_mask(
            model, lambda m, x: m.transformer(x), calibration.split(1), 0.5, method, pattern=pattern
        )
        seconds = time.perf_counter() - start
        pruned = hl.pruning.make_permanent(hl.pruning.apply_mask(copy.deepcopy(model), mask))
        rows.append([label, f"{perplexity(pruned, test):.1f}", f"{seconds:.0f}"])
        if method == "wanda":
            start = time.perf_counter()
            pruned = hl.pruning.refit(copy.deepcopy(model), mask, calibration.split(1), seed=0)
            seconds += time.perf_counter() - start
            rows.append([f"{label}, refitted", f"{perplexity(pruned, test):.1f}", f"{seconds:.0f}"])
    measure.print_table("distilgpt2 on WikiText-2", ["mask", "perplexity", "seconds"], rows)


if __name__ == "__main__":
    main()
