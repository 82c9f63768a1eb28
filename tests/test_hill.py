import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rerank


@given(st.lists(st.integers(0, 10**6), min_size=1).filter(any), st.sampled_from([0, 0.3, 1, 2, 20]))
def test_hill_number_matches_scikit_bio(counts, q):
    hill = pytest.importorskip("skbio.diversity.alpha").hill
    assert rerank.hill_number(counts, q) == pytest.approx(hill(counts, order=q), rel=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 0.1, 1e200])
def test_hill_number_is_scale_invariant(scale):
    expected = (0.75**20 + 0.25**20) ** (-1 / 19)
    assert rerank.hill_number(np.array([3, 1]) * scale, 20) == pytest.approx(expected)


def test_empty_audiences_and_orders_near_one():
    assert rerank.hill_number([]) == rerank.hill_number([0, 0], 2) == 0
    assert rerank.hill_number([3, 1], 1 + 1e-9) == rerank.hill_number([3, 1])


@pytest.mark.parametrize(
    ("counts", "q"), [([-1, 2], 1), ([np.nan], 1), (3, 1), (["a"], 1), ([1], 21)]
)
def test_invalid_input_raises_input_error(counts, q):
    with pytest.raises(rerank.InputError):
        rerank.hill_number(counts, q)
