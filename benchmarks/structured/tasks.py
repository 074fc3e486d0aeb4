"""The trained models, the data that pruning may read, and the data that judges the result."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import hyperloss as hl
from benchmarks import models, pretrained, wanda
from benchmarks.accuracy import tasks as fashion
from examples import fashion_mnist

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HELD_OUT = 1000  # Sentences of SST-2's training file.
LENGTH = 128  # Tokens in each piece of WikiText-2 that pruning reads.


class Task(NamedTuple):
    model: nn.Module
    loss_fn: Callable
    loader: Any
    example: Any
    select: str | None
    quality: Callable[[nn.Module], float]
    label: str
    lower_is_better: bool = False


def distilbert(options):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SST2)
    encode = partial(tokenizer, padding=True, return_tensors="pt", return_token_type_ids=False)

    def read(name):
        lines = (options.data_dir / "sst2" / name).read_text("utf-8").splitlines()
        return random.Random(0).sample([line.split("\t") for line in lines], len(lines))

    def batches(rows, size):
        """Sentences of like length go together, so that little of a batch is padding."""
        rows = sorted(rows, key=lambda row: len(tokenizer.tokenize(row[0])))
        parts = [zip(*rows[i : i + size], strict=True) for i in range(0, len(rows), size)]
        return [
            (
                dict(encode(list(texts)).to(options.device)),
                torch.tensor([*map(int, labels)], device=options.device),
            )
            for texts, labels in parts
        ]

    train = read("train.tsv")
    loader = batches(train[HELD_OUT:], 32)
    typical = loader.pop(len(loader) // 2)  # FLOPs are counted on the first batch.
    loader = [typical, *random.Random(options.seed).sample(loader[:-1], len(loader) - 1)]
    test = batches(train[:HELD_OUT] if options.validation else read("dev.tsv"), 32)

    def accuracy(model):
        right = torch.cat([model(**x).logits.argmax(1) == y for x, y in test])
        return 100 * right.float().mean().item()

    def loss_fn(model, x, y):
        return F.cross_entropy(model(**x).logits, y)

    model = AutoModelForSequenceClassification.from_pretrained(SST2).eval().to(options.device)
    return Task(
        model, loss_fn, loader, typical[0], "distilbert.transformer", accuracy, "accuracy (%)"
    )


def distilgpt2(options):
    folder = options.data_dir / "wikitext-2"
    valid = wanda.pieces(folder / "valid.txt", 10_000, options.device, LENGTH)
    calibration, test = valid[:-200], valid[-200::3]
    if not options.validation:
        test = wanda.pieces(folder / "test.txt", 96, options.device, LENGTH)
    order = torch.randperm(len(calibration), generator=torch.Generator().manual_seed(options.seed))
    loader = calibration[order].split(2)
    example = {"input_ids": loader[0][:, :-1], "use_cache": False}
    quality = partial(wanda.perplexity, test=test)
    model = pretrained.load(options.device)
    return Task(
        model,
        pretrained.next_token_loss,
        loader,
        example,
        "transformer.h",
        quality,
        "perplexity",
        True,
    )


def resnet(options):
    train, test = fashion_mnist.load(None, options.device)
    train, held_out = ([t[part] for t in train] for part in (slice(50_000), slice(50_000, None)))
    test = held_out if options.validation else test
    test = [t[:128] for t in test] if options.quick else test
    task = fashion.Task(
        partial(models.resnet, 1, 2, nn.BatchNorm2d), 0, 64, 2 if options.quick else 3900
    )
    model = fashion.initialised(task, 0, options.device)
    if not (path := options.output_dir / f"resnet-{task.steps}.safetensors").exists():
        dense = hl.pruning.find_mask(model, None, None, 0, "magnitude")
        sets = fashion.trained(task, model, dense, train, 0)
        hl.pruning.save_pruned(hl.to_module(hl.Target(model), sets, 0), path)
    model.load_state_dict(hl.pruning.load_pruned(path))

    def accuracy(model):
        predictions = torch.cat([model(x).argmax(1) for x in test[0].split(250)])
        return 100 * (predictions == test[1]).float().mean().item()

    loader = fashion.Shuffled(train, 128)
    return Task(model.eval(), fashion.LOSS, loader, test[0][:128], None, accuracy, "accuracy (%)")


TASKS = {"DistilBERT": distilbert, "distilgpt2": distilgpt2, "ResNet-8": resnet}
