import json

import pytest

from tests import api

RECORDED = json.loads(api.RECORD.read_text())


def test_no_call_breaks_unnoticed():
    remedy = "Put an upgrade step in CHANGELOG.md, and run `python -m tests.api`."
    assert not api.breaks(RECORDED, api.signatures()), remedy


def test_the_record_is_current():
    assert api.signatures() == RECORDED, "Run `python -m tests.api`."


A, B, C = "positional_or_keyword a", "positional_or_keyword b=1", "keyword_only c=2"


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ([A, B, "positional_or_keyword d=0", "keyword_only e=0", C], False),
        ([f"{A}=None", B, C], False),
        ([A, B, "keyword_only c=None"], False),
        ([A, "positional_or_keyword b", C], True),
        ([A, B], True),
        ([B, A, C], True),
        ([A, "positional_or_keyword b=5", C], True),
        ([A, "keyword_only b=1", C], True),
        ([A, B, C, "keyword_only d"], True),
    ],
)
def test_what_counts_as_a_break(new, breaks):
    assert bool(api.breaks({"f": [A, B, C]}, {"f": new})) == breaks
