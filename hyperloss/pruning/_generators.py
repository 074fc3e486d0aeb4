"""The global random generators of torch, NumPy and Python, from which users' code may draw."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def python_states() -> str:
    """The states of `random` and `numpy.random`, as JSON."""
    states = random.getstate(), np.random.get_state(legacy=False)
    return json.dumps(states, default=np.ndarray.tolist)


def set_python_states(states: str) -> None:
    (version, numbers, gaussian), of_numpy = json.loads(states)
    random.setstate((version, tuple(numbers), gaussian))
    np.random.set_state(of_numpy)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Undo the block's draws on the CPU, so that a trial run does not change any later result."""
    of_torch, others = torch.get_rng_state(), python_states()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        set_python_states(others)
