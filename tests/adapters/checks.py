import pytest


def assert_is_top(actual, ranking, length):
    """Assert that `actual` holds the top `length` of `ranking`, in any order of tied items."""
    tolerance = {"rel": 1e-4, "abs": 1e-5}
    assert list(actual.values()) == pytest.approx(list(ranking.values())[:length], **tolerance)
    assert list(actual.values()) == pytest.approx([ranking[item] for item in actual], **tolerance)
