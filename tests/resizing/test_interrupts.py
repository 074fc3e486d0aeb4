"""Ctrl-C in the middle of an edit leaves the module wholly edited."""

import copy
import signal

import pytest
import torch
from torch import nn

import hyperloss as hl
from tests.helpers import close, mlp

MASK = {"0.weight": torch.eye(4, 3), "2.weight": torch.eye(2, 4)}
NARROW = {"0.weight": (2, 3), "0.bias": (2,), "2.weight": (2, 2), "2.bias": (2,)}
EDITS = {
    "freeze": lambda m: hl.freeze(m, {"0.weight": 0, "2.weight": 0}),
    "resize": lambda m: hl.resize(m, torch.ones(1, 3), keep={"0": [0, 2]}),
    "load_resized": lambda m: hl.load_resized(m, {n: torch.ones(s) for n, s in NARROW.items()}),
    "apply_mask": lambda m: hl.pruning.apply_mask(m, MASK),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_interrupt_waits_for_the_end(edit, monkeypatch):
    module, x = mlp(), torch.randn(3)
    EDITS[edit](expected := copy.deepcopy(module))

    def interrupting(method):
        def run(self, *args, **kwargs):
            if self is module[0]:
                signal.raise_signal(signal.SIGINT)
            return method(self, *args, **kwargs)

        return run

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for name in "__setattr__", "register_buffer":
                patch.setattr(nn.Module, name, interrupting(getattr(nn.Module, name)))
            EDITS[edit](module)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert repr(module) == repr(expected)
    close([module.state_dict(), module(x)], [expected.state_dict(), expected(x)])
