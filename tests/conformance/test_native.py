"""Which cases run natively. `test_conformance` checks their results, under the "auto" way."""

import pytest

from tests.conformance import checks
from tests.conformance.case import Trial, takes_inner_steps, why_declined
from tests.conformance.catalogue import CASES
from tests.helpers import native_target, needs_native

pytestmark = needs_native

# The only causes for which a case may take the general path.
CAUSES = (
    *("fractional_max_pool", "searchsorted", "cholesky", "ctc_loss", "nonzero", "mixes float32"),
    *("embedding.default with", "TorchScript", "set by set", "in Python", "a backward of its own"),
    *("_pack_padded_sequence", "depends on values", "branches on"),
)
DECLINED = {
    "TripletMarginWithDistanceLoss",
    "MultiLabelMarginLoss",
    "caches-on-self",
    "CrossMapLRN2d-0.5",
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_runs_natively_unless_there_is_a_known_cause(case):
    trial = Trial(case)
    if reason := why_declined(trial):
        is_3d_convolution = "convolution" in reason and "3d" in case.name
        assert any(c in reason for c in CAUSES) or is_3d_convolution or case.name in DECLINED
    elif takes_inner_steps(case):
        checks.check_inner_step(trial, native_target(trial.module))
