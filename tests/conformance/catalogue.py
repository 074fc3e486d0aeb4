from tests.conformance import compositions, hazards, hugging_face, layers
from tests.helpers import CAN_SCRIPT

CASES = [*layers.CASES, *hazards.CASES, *compositions.CASES, *hugging_face.CASES]
CASES = [case for case in CASES if CAN_SCRIPT or not case.name.startswith("scripted")]
