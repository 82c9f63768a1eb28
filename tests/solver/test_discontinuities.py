import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rerank
from rerank.solver.candidates import CandidateRows, RankedCandidates
from tests import oracle, strategies


@pytest.mark.parametrize("mask", [-9999, -1e9, -3e38])
def test_masking_the_lowest_scores_equals_removing_them(candidates, segments, mask):
    unmasked_counts = np.random.default_rng(0).integers(10, 31, 200)[candidates.user_id]
    is_unmasked = candidates.groupby("user_id").cumcount() < unmasked_counts
    masked = rerank.diversify(
        candidates.assign(score=candidates.score.where(is_unmasked, mask)), segments
    )
    pd.testing.assert_frame_equal(
        masked.lists, rerank.diversify(candidates[is_unmasked], segments).lists
    )
    assert masked.summary.users_with_wall == candidates[~is_unmasked].user_id.nunique()
    assert "discontinuity" in str(masked.summary)


def test_boosted_candidates_are_kept_and_do_not_relax_the_loss_limit(candidates, segments):
    is_boosted = candidates.groupby("user_id").cumcount() >= 23
    table = candidates.assign(score=candidates.score + 1e9 * is_boosted)
    result = rerank.diversify(table, segments, keep=0)
    assert len(result.lists.merge(table[is_boosted])) == is_boosted.sum()
    assert 0 < result.summary.score_loss < 0.1


def test_score_units_disable_discontinuity_detection():
    items, scores = [[0, 1]] * 5, [[1000, 0]] * 5
    settings = {"n": 1, "keep": 0, "loss": 400}
    assert rerank.diversify_arrays(items, scores, [0] * 5, **settings).summary.slots_changed == 0
    score_unit_summary = rerank.diversify_arrays(
        items, scores, [0] * 5, units="score", **settings
    ).summary
    assert (score_unit_summary.slots_changed, score_unit_summary.users_with_wall) == (0.2, 0)


def test_masked_scores_are_ineligible_below_two_boost_levels():
    scores = [19998.9, 9999.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, -9999.0, -9999.0]
    result = rerank.diversify_arrays([range(12)] * 40, [scores] * 40, np.arange(40) % 2)
    assert result.scores.min() == 0.05


def make_scores_with_levels(seed, jump_count):
    """Return 60 scores with `jump_count` gaps of about 10 times the sum of the others."""
    random = np.random.default_rng(seed)
    gaps = random.exponential(size=60) * (random.random(60) < 0.95)
    jumps = gaps[jump_count:].sum() * random.uniform(9.9, 10 + 30 * random.random(), jump_count)
    return -np.cumsum(random.permutation(np.r_[jumps, gaps[jump_count:]]))


@given(
    st.lists(
        st.sampled_from([0, 0, 1, 1, 2, 3, 10, 11, 21, 35, 500, 1e9]), min_size=1, max_size=14
    ).map(lambda steps: -np.cumsum(steps, dtype=float))
    | st.builds(make_scores_with_levels, st.integers(0, 10**6), st.integers(0, 30))
    | st.lists(strategies.SCORES.filter(lambda score: score > -1e38), min_size=1, max_size=14),
    st.integers(1, 8),
)
def test_eligible_candidates_and_spreads_match_the_oracle(scores, n):
    scores = np.sort(scores)[::-1]
    rows = CandidateRows(np.array([0, len(scores)]), np.arange(len(scores)), scores, len(scores))
    ranked = RankedCandidates(rows, rerank.Settings(n=n, keep=0)).ranked
    expected = oracle.find_eligible(dict(enumerate(scores.tolist())), n)
    assert np.flatnonzero(ranked.costs[: ranked.sizes[0]] > -np.inf).tolist() == list(expected)
    assert ranked.spreads[0] == oracle.compute_spread(expected)
