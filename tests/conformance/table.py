"""How plain vmap and hyperloss do on each family of cases: `python -m tests.conformance.table`."""

import warnings
from collections import Counter, defaultdict

import torch
from torch.func import functional_call, vmap

import hyperloss as hl
from benchmarks.measure import print_table
from tests.conformance import checks, executors
from tests.conformance.case import Trial, takes_inner_steps
from tests.conformance.catalogue import CASES
from tests.helpers import Lambda, snapshot

OUTCOMES = ["right", "set by set", "slow", "changes the module or input", "wrong", "raises"]


class PlainVmap:
    """The five lines that a user would write, behind the interface of a Target."""

    def __init__(self, module):
        self.caller = Lambda(lambda m, fn, *args: fn(m.model, *args), model=module)

    def map(self, sets, fn, *args):
        marked = {i: arg.value for i, arg in enumerate(args) if isinstance(arg, hl.PerSet)}

        def one(state, own):
            state = {f"model.{name}": value for name, value in state.items()}
            return functional_call(
                self.caller, state, (fn, *(dict(enumerate(args)) | own).values())
            )

        # Each set gets real copies of the buffers, as `stack_module_state` would give it.
        count = len(next(iter(sets.values())))
        buffers = {n: torch.stack([b] * count) for n, b in self.caller.model.named_buffers()}
        return vmap(one, randomness="different")(buffers | sets, marked)

    loss = map


def outcome(case, make_target):
    trial = Trial(case)
    before = snapshot(trial.module), repr(trial.args)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            checks.check_contract(trial, make_target(trial.module))
            if takes_inner_steps(trial):
                checks.check_inner_step(trial, make_target(trial.module))
        except AssertionError as error:
            return "wrong" if "not close" in str(error) else "raises"
        except Exception:
            return "raises"
    try:
        unchanged = (snapshot(trial.module), repr(trial.args)) == before
    except RuntimeError:  # A batched tensor has escaped into it.
        unchanged = False
    if not unchanged:
        return "changes the module or input"
    if any(warning.category is hl.BatchingWarning for warning in caught):
        return "set by set"
    return "slow" if any("performance drop" in str(w.message) for w in caught) else "right"


def main():
    torch.set_default_dtype(torch.float64)
    counts = defaultdict(lambda: (Counter(), Counter()))
    native = Counter(case.family for case in CASES if executors.by_default(case) == "native")
    for case in CASES:
        for counter, make_target in zip(counts[case.family], (PlainVmap, hl.Target), strict=True):
            counter[outcome(case, make_target)] += 1
    print_table(
        f"{len(CASES)} cases, torch {torch.__version__}",
        ["family", "plain vmap", "hyperloss", "of those, natively"],
        (
            [
                family,
                *(", ".join(f"{c[o]} {o}" for o in OUTCOMES if c[o]) for c in counters),
                native[family],
            ]
            for family, counters in counts.items()
        ),
    )


if __name__ == "__main__":
    main()
