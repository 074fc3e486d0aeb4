"""The public signatures. `python -m tests.api` records them, and names any break of a call."""

import dataclasses
import inspect
import json
from functools import cached_property
from pathlib import Path

import hyperloss as hl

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


if __name__ == "__main__":
    if broken := breaks(json.loads(RECORD.read_text()), signatures()):
        print(f"These break calls, so each needs an upgrade step in CHANGELOG.md: {broken}")
    RECORD.write_text(json.dumps(signatures(), indent=1) + "\n")
