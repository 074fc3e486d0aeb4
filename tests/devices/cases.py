"""Further passes over the conformance cases, of which the quick tests run a few of each family."""

import re
from collections import Counter

import pytest

from tests.conformance.catalogue import CASES


def batched_cases(without, quick_every):
    """`without` is a pattern for the cases whose plain module cannot run in this pass."""
    seen = Counter()
    for case in CASES:
        if case.batches and not re.fullmatch(without, str(case), re.VERBOSE):
            marks = [pytest.mark.slow] if seen[case.family] % quick_every else []
            seen[case.family] += 1
            yield pytest.param(case, id=str(case), marks=marks)
