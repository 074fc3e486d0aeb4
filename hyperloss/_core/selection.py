"""The `select` argument: which of a module's parameters make up a set."""

import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from hyperloss._core.errors import suggestion
from hyperloss._core.inventory import Inventory

Term = str | type[nn.Module] | nn.Module | Tensor | Callable[..., Any]
Selection = Term | Iterable[Term] | None


def select_names(inventory: Inventory, select: Selection, argument: str = "select") -> list[str]:
    """The names that any term of `select` matches, in the order of `named_parameters()`."""
    if select is None:
        return list(inventory.parameters)
    chosen = {name for term in terms_of(select) for name in _match(inventory, term, argument)}
    return [name for name in inventory.parameters if name in chosen]


def terms_of(select: Any) -> list[Any]:
    several = isinstance(select, Iterable) and not isinstance(select, str | Tensor | nn.Module)
    return list(select) if several else [select]


def _match(inventory: Inventory, term: Any, argument: str) -> Iterable[str]:
    if isinstance(term, str):
        if not (names := matching(inventory, term)):
            known = [a for a, name in inventory.aliases.items() if name in inventory.parameters]
            raise ValueError(f"{argument}={term!r} matches no parameter. {suggestion(term, known)}")
        return names
    if isinstance(term, type) and issubclass(term, nn.Module):
        owners = [m for m in inventory.modules.values() if isinstance(m, term)]
        return [inventory.names[id(p)] for owner in owners for p in owner.parameters()]
    if isinstance(term, nn.Module | Tensor):
        tensors = [term] if isinstance(term, Tensor) else list(term.parameters())
        names = [inventory.names.get(id(tensor), "") for tensor in tensors]
        if not all(name in inventory.parameters for name in names):
            raise ValueError(
                f"{argument} holds a {type(term).__name__} that is not among the module's "
                "submodules or parameters."
            )
        return names
    if callable(term):
        both = _takes_two_arguments(term)
        return [n for n, p in inventory.parameters.items() if (term(n, p) if both else term(n))]
    raise TypeError(
        f"{argument} takes name globs, module types, submodules, parameters or a "
        f"predicate(name, parameter), but got {term!r}."
    )


def matches(name: str, glob: str) -> bool:
    """Whether a parameter has this name, matches this glob, or lies in a submodule that does."""
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def matching(inventory: Inventory, glob: str) -> list[str]:
    """The parameters that `matches` accepts under any of their aliases."""
    return [
        name
        for alias, name in inventory.aliases.items()
        if name in inventory.parameters and matches(alias, glob)
    ]


def _takes_two_arguments(predicate: Callable[..., Any]) -> bool:
    try:
        inspect.signature(predicate).bind("name")
    except TypeError:
        return True
    except ValueError:  # A builtin with no signature, such as `{"a", "b"}.__contains__`.
        pass
    return False
