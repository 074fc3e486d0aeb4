import pytest


def slow(*values):
    """Parameters of a test that run only in the full suite."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
