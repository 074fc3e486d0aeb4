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
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT = 1000  # Sentences of SST-2's training file.
LENGTH = 128  # Tokens in each piece of WikiText-2 that pruning reads.


class Task(NamedTuple):
    model: nn.Module
    loss_fn: Callable  # For the methods that need one.
    loader: Any
    select: str | None
    quality: Callable[[nn.Module], float]
    share: float  # Of the FLOPs to keep.
    shrink_takes_loss: bool = False

    @property
    def inputs(self):
        """The loader, without targets that take time to make."""
        return getattr(self.loader, "inputs", self.loader)

    @property
    def example(self):
        return next(iter(self.inputs))[0]


def sentences(name, options):
    """Batches of SST-2 to prune on, and to judge by."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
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
    return loader, batches(train[:HELD_OUT] if options.validation else read("dev.tsv"), 32)


def distilbert(options):
    from transformers import AutoModelForSequenceClassification

    loader, test = sentences(SST2, options)

    def accuracy(model):
        right = torch.cat([model(**x).logits.argmax(1) == y for x, y in test])
        return 100 * right.float().mean().item()

    def loss_fn(model, x, y):
        return F.cross_entropy(model(**x).logits, y)

    model = AutoModelForSequenceClassification.from_pretrained(SST2).eval().to(options.device)
    return Task(model, loss_fn, loader, "distilbert.transformer", accuracy, 0.15)


class SentenceEncoder(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask):
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1))


def minilm(options):
    from transformers import AutoModel

    bert = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    model = SentenceEncoder(bert).eval().requires_grad_(False).to(options.device)
    loader, test = sentences(MINILM, options)

    def neighbours(model):
        embeddings = torch.cat([model(**x) for x, _ in test])
        return (embeddings @ embeddings.T).fill_diagonal_(-1).topk(10).indices

    def recall(pruned):
        found = neighbours(pruned)[:, :, None] == neighbours(model)[:, None]
        return 100 * found.any(2).float().mean().item()

    def loss_fn(model, x, dense):
        return (model(**x) - dense).square().sum(1).mean()

    # Without some noise, the dense model would have no gradient to rank its units by.
    torch.manual_seed(0)
    loader = [(x, (y := model(**x)) + 1e-3 * torch.randn_like(y)) for x, _ in loader[:128]]
    return Task(model, loss_fn, loader, "bert.encoder", recall, 0.5)


def language_model(name, select, share, on_text, options):
    folder, model = options.data_dir / "wikitext-2", pretrained.load(options.device, name)
    valid = wanda.pieces(folder / "valid.txt", 10_000, options.device, LENGTH, name)
    calibration, test = valid[:-200], valid[-200::6]
    if not options.validation:
        test = wanda.pieces(folder / "test.txt", 48, options.device, LENGTH, name)
    order = torch.randperm(len(calibration), generator=torch.Generator().manual_seed(options.seed))
    loader = [(tokens[:, :-1], tokens[:, 1:]) for tokens in calibration[order].split(2)]

    def loss_fn(model, tokens, wanted):
        logits = model(tokens, use_cache=False).logits.flatten(0, 1)
        return F.cross_entropy(logits, wanted.flatten(0, 1))

    loader = loader if on_text else Predictions(model, loader)
    return Task(
        model, loss_fn, loader, select, partial(wanda.perplexity, test=test), share, on_text
    )


class Predictions:
    """Batches whose targets are the dense model's probabilities, with a hundredth of a sample."""

    def __init__(self, model, loader):
        self.model, self.inputs = model, [(tokens,) for tokens, _ in loader]

    def __iter__(self):
        for (tokens,) in self.inputs:
            with torch.no_grad():
                shares = self.model(tokens, use_cache=False).logits.softmax(-1)
                drawn = torch.searchsorted(shares.cumsum(-1), torch.rand_like(shares[..., :1]))
                drawn = drawn.clamp(max=shares.shape[-1] - 1)
                shares.mul_(0.99).scatter_add_(-1, drawn, torch.full_like(shares[..., :1], 0.01))
            yield tokens, shares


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
    return Task(model.eval(), fashion.LOSS, loader, None, accuracy, 0.35)


TASKS = {
    "distilgpt2": partial(language_model, pretrained.DISTILGPT2, "transformer.h", 0.5, False),
    "distilgpt2 on the text": partial(
        language_model, pretrained.DISTILGPT2, "transformer.h", 0.5, True
    ),
    "SmolLM2": partial(language_model, pretrained.SMOLLM2, "model.layers", 0.75, False),
    "DistilBERT": distilbert,
    "MiniLM": minilm,
    "ResNet-8": resnet,
}
