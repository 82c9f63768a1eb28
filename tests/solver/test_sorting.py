import numpy as np
import pytest

import rerank
from rerank.solver.candidates import CandidateRows, RankedCandidates
from rerank.solver.flags import PINNED


# Ranking by counting handles up to 4 * depth = 240 rows.
@pytest.mark.parametrize("row_count", [9, 60, 240, 241])
@pytest.mark.parametrize("distinct_count", [1, 5, 10**6])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("has_pins", [False, True])
def test_ranking_of_shuffled_rows_matches_a_stable_sort(
    row_count, distinct_count, has_ties, has_pins
):
    random, user_count, n = np.random.default_rng(row_count), 30, 10
    items = random.permuted(np.tile(np.arange(row_count), (user_count, 1)), axis=1)
    scores = random.integers(distinct_count, size=items.shape).astype(float)
    pinned = has_pins & (items == 0)
    candidate_rows = CandidateRows(
        np.arange(user_count + 1) * row_count,
        items.ravel(),
        scores.ravel(),
        row_count,
        tie_breakers=items.ravel() if has_ties else None,
        flags=(PINNED * pinned).astype(np.uint8).ravel() if has_pins else None,
    )
    ranked_candidates = RankedCandidates(
        candidate_rows, rerank.Settings(n=n, units="score", loss=1)
    )
    actual = (
        ranked_candidates.find_rows(np.arange(user_count)[:, None], np.arange(min(row_count, 60)))
        % row_count
    )

    expected = np.lexsort((items * has_ties, -scores, ~pinned))[:, :60]
    # A pinned row is ranked first, and then the top n is sorted by score.
    exact = slice(n * has_pins, None)
    assert (actual[:, exact] == expected[:, exact]).all()
    assert (np.sort(actual[:, :n]) == np.sort(expected[:, :n])).all()
    assert (np.diff(np.take_along_axis(scores, actual[:, :n], 1)) <= 0).all()
