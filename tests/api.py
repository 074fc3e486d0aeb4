"""The public API, as the code has it now. `python -m tests.api` rewrites docs/api.md from it, and
the record of signatures, and names each change that breaks a call.
"""

import dataclasses
import inspect
import json
import re
from functools import cached_property
from pathlib import Path

import hyperloss as hl

REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"
RECORD = Path(__file__).with_name("api.json")
PACKAGES = {"hl": hl, "hl.heads": hl.heads, "hl.optim": hl.optim, "hl.pruning": hl.pruning}
RETURNED = (hl.pruning.Scores, hl.pruning.Summary, hl.optim.Optimizer)  # Users do not make these.


def exported(prefix):
    values = {name: getattr(PACKAGES[prefix], name) for name in PACKAGES[prefix].__all__}
    return {f"{prefix}.{name}": v for name, v in values.items() if not inspect.ismodule(v)}


def members(cls):
    """The public methods and properties that the class itself defines, and a module's forward."""
    own = dict(vars(cls)) if inspect.isclass(cls) else {}
    if inspect.isclass(cls) and hasattr(cls, "forward"):
        own["forward"] = cls.forward
    kinds = (property, cached_property, type(members))
    hidden = ("_", "extra_repr")
    return {n: v for n, v in own.items() if isinstance(v, kinds) and not n.startswith(hidden)}


def signature(value):
    """Without `self` and annotations. None for what users do not call."""
    if not callable(value) or value in RETURNED or Exception in getattr(value, "__mro__", ()):
        return None
    found = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return inspect.Signature([p.replace(annotation=p.empty) for p in found])


def signatures():
    """name -> each parameter as "kind name=default"."""
    values = {}
    for prefix in PACKAGES:
        for name, value in exported(prefix).items():
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            declared = inspect.get_annotations(value) if value is hl.optim.Optimizer else ()
            parts = dict.fromkeys([*declared, *(field.name for field in fields)]) | members(value)
            values |= {name: value} | {f"{name}.{key}": part for key, part in parts.items()}
    found = {name: signature(value) for name, value in values.items()}
    return {
        name: [f"{p.kind.name.lower()} {p}" for p in own.parameters.values()] if own else []
        for name, own in found.items()
    }


def breaks(recorded, now):
    """The names for which some call that used to work would not."""

    def keeps(old, new):
        # A required parameter may gain a default.
        new = [required if (required := p.partition("=")[0]) in old else p for p in new]
        # A default may become None, where the value depends on other arguments.
        before = {p.partition("=")[0] + "=None": p for p in old if "=" in p}
        new = [before.get(p, p) for p in new]
        positional = [p for p in old if p.startswith("positional")]
        optional = all("=" in p or "*" in p for p in new if p not in old)
        shifted = any(p.startswith("var_positional") for p in old) and any(
            p.startswith("positional") for p in new[len(positional) :]
        )
        kept = new[: len(positional)] == positional and set(old) <= set(new)
        return kept and optional and not shifted

    return [name for name, old in recorded.items() if name not in now or not keeps(old, now[name])]


def _markdown(docstring):
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        head, *lines = block.split("\n")
        if head.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif head in ("Args:", "Attributes:"):
            block = "\n".join(re.sub(r"^    (\w+):|^ {8}", _bullet, line) for line in lines)
        elif head == "Returns:":
            block = "Returns: " + "\n".join(line.strip() for line in lines)
        blocks.append(block)
    return "\n\n".join(blocks)


def _bullet(match):
    return f"- `{match[1]}`:" if match[1] else "  "


def _entry(level, name, value):
    call = signature(value)
    heading = f"{'#' * level} {name}" + ("" if call is None else f"\n\n`{name}{call}`")
    return f"{heading}\n\n{_markdown(value.__doc__)}"


def reference():
    parts = [
        "# API reference",
        "Made from the docstrings by `python -m tests.api`. The examples assume these imports:",
        "```python\nimport torch, torch.nn.functional as F, hyperloss as hl\n"
        "from torch import nn\n```",
    ]
    for prefix, package in PACKAGES.items():
        parts.append(f"## {prefix}\n\n{_markdown(package.__doc__)}")
        for name, value in exported(prefix).items():
            parts.append(_entry(3, name, value))
            for key, member in members(value).items():
                parts.append(_entry(4, f"{value.__name__}.{key}", member))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if broken := breaks(json.loads(RECORD.read_text()), signatures()):
        print(f"These break calls, so each needs an upgrade step in CHANGELOG.md: {broken}")
    RECORD.write_text(json.dumps(signatures(), indent=1) + "\n")
    REFERENCE.write_text(reference(), encoding="utf-8")
