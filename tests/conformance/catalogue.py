from tests.conformance import compositions, hazards, hugging_face, layers

CASES = [*layers.CASES, *hazards.CASES, *compositions.CASES, *hugging_face.CASES]
