"""Writing the Python function that is the guards of one call."""

from collections.abc import Callable
from itertools import count
from typing import Any

from hyperloss._engine.guards.kinds import same


class Source:
    """The lines of `guards(module, fn, args, kwargs)`, which returns None once a check fails.

    The function refers to the user's data only through its arguments and through variables, so it
    keeps none alive, and holds for any other objects of the same structure.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        # For each object that has a name in the function, by id: that name and the object.
        self.known: dict[int, tuple[str, Any]] = {}
        self._constants: dict[str, Any] = {"same": same}
        self._numbers = count()
        self.on_failure = "None"  # What a check from here on returns if it fails.

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{next(self._numbers)}"] = value
        return name

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def variable(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{next(self._numbers)}')} = {expression}")
        return name

    def unpack(self, expression: str, length: int) -> list[str]:
        """Variables for the items of an iterable. With another length, the guards fail."""
        names = [f"v{next(self._numbers)}" for _ in range(length)]
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        return names

    def fail_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return {self.on_failure}")

    def expect(self, expression: str, constant: Any) -> None:
        if constant is None or type(constant) is bool:
            self.fail_if(f"{expression} is not {constant}")
        else:
            name = self.constant(constant)
            self.fail_if(f"{expression} is not {name} and not same({expression}, {name})")

    def compiled(self, result: str) -> Callable[..., Any]:
        """The function that returns `result`. An error in it counts as a failed check."""
        body = "".join(f"        {line}\n" for line in (*self.lines, f"return {result}"))
        text = "def guards(module, fn, args, kwargs):\n    try:\n"
        text += f"{body}    except Exception:\n        return None\n"
        exec(compile(text, "<hyperloss guards>", "exec"), self._constants)
        return self._constants.pop("guards")
