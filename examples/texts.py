"""Four kinds of real text that come with Python and PyTorch, so that nothing is downloaded."""

import importlib.metadata
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch


def documents():
    """For each kind, a list of documents."""
    library, headers = Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parent / "include"
    package = importlib.metadata.distribution("torch")
    licences = [file for file in package.files if "licen" in str(file).lower()]
    return {
        "Python": [path.read_text("utf-8") for path in sorted(library.glob("*.py"))],
        "C++": [path.read_text("utf-8") for path in sorted(headers.glob("c10/*/*.h"))],
        "manual": _paragraphs(topics.values()),
        "licences": _paragraphs(file.read_text("latin-1") for file in licences),
    }


def _paragraphs(texts):
    """Each once, because these texts repeat each other."""
    found = (" ".join(part.split()) for text in texts for part in text.split("\n\n"))
    return [paragraph + "\n" for paragraph in dict.fromkeys(found) if len(paragraph) > 100]


def load(tokenizer, length):
    """The kinds, and for training and testing, a `[pieces, length]` tensor of tokens for each.

    The two come from different documents.
    """
    kinds, train, test = documents(), [], []
    for texts in kinds.values():
        random.Random(0).shuffle(texts)
        for split, chosen in (train, texts[len(texts) // 5 :]), (test, texts[: len(texts) // 5]):
            # The middle of a file, past its licence and imports.
            middles = [text[max(len(text) // 2 - 1500, 0) :][:3000] for text in chosen]
            tokens = torch.tensor(tokenizer("".join(middles), verbose=False)["input_ids"])
            split.append(tokens.unfold(0, length, length))
    return list(kinds), train, test
