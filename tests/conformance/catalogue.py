from importlib.util import find_spec

from tests.conformance import compositions, hazards, layers
from tests.helpers import CAN_SCRIPT

CASES = [*layers.CASES, *hazards.CASES, *compositions.CASES]
if find_spec("transformers"):  # The GPU report runs without it.
    from tests.conformance import hugging_face

    CASES += hugging_face.CASES
CASES = [case for case in CASES if CAN_SCRIPT or not case.name.startswith("scripted")]
