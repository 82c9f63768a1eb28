import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

import rerank
from tests.ab.test_compare import simulate_feedback
from tests.cases import make_tables

USER_COUNT = 400


@cache
def make_impressions():
    """Return the top n's and the re-ranked impressions of the same visits, and the segments."""
    candidates, segments = make_tables(users=USER_COUNT)
    visit_counts = np.random.default_rng(0).geometric(0.5, USER_COUNT)
    lists = candidates.groupby("user_id").head(10), rerank.diversify(candidates, segments).lists
    logs = [
        rows[["user_id", "item_id"]].assign(impressions=visit_counts[rows.user_id])
        for rows in lists
    ]
    return *logs, segments


def compare_random_split(control, treatment, segments, share, seed):
    is_treated = np.random.default_rng(seed).random(USER_COUNT) < share
    arms = {
        "control": control[~is_treated[control.user_id]],
        "treatment": treatment[is_treated[treatment.user_id]],
    }
    log = pd.concat([rows.assign(arm=name) for name, rows in arms.items()])
    return rerank.compare_arms(log, segments).diversity_effects.set_index("outcome")


@pytest.mark.parametrize("share", [0.5, 0.15])
def test_identical_arms_have_no_bias_and_a_calibrated_interval(share):
    top, _, segments = make_impressions()
    effects = pd.concat(compare_random_split(top, top, segments, share, seed) for seed in range(60))
    assert effects.significant.sum() <= 6
    for _, rows in effects.groupby("outcome"):
        assert abs(rows.difference.mean()) < 3 * rows.difference.sem()
        standard_error = (rows.high - rows.low).mean() / (2 * 2.24)  # Bonferroni, for two metrics
        assert 0.8 < standard_error / rows.difference.std() < 1.5


def test_reranked_arm_is_significantly_more_diverse():
    effects = compare_random_split(*make_impressions(), share=0.5, seed=0)
    assert effects.index.tolist() == ["per_impression", "total_diversity"]
    assert effects.significant.all()
    assert (effects.low > 0).all()


def test_larger_arm_is_subsampled_to_the_smallest():
    log = simulate_feedback(0, users=200, arms=("top_n", "top_n", "top_n", "rerank"))
    # Each user has an item of their own, so total diversity is the number of users.
    result = rerank.compare_arms(log.assign(item_id=log.user_id, segment=log.user_id % 3))
    assert result.diversity.total_diversity.tolist() == pytest.approx([50, 50])
    assert not result.diversity_effects.significant.any()


def test_diversity_tests_are_invariant_to_row_order():
    log = simulate_feedback(0, users=120, arms=("top_n", "top_n", "new", "new", "small"))
    log = log.assign(segment=log.user_id % 3)
    forward, backward = (
        rerank.compare_arms(rows).diversity_effects.set_index(["outcome", "arm"]).sort_index()
        for rows in (log, log[::-1])
    )
    pd.testing.assert_frame_equal(forward, backward)


def test_every_impression_counts():
    log = pd.DataFrame({"user_id": range(4), "item_id": 1, "arm": ["a", "a", "b", "b"]})
    log = log.assign(segment=[0, 1, 0, 1], impressions=[999, 1, 5, 5])
    result = rerank.compare_arms(log)
    assert result.diversity.per_impression.tolist() == pytest.approx([1.008, 2], abs=0.001)
    assert result.effects.empty
    assert "Diversity per impression: b" in str(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_impressions_column_equals_repeated_rows():
    log = simulate_feedback(0, users=100)
    log = log.assign(segment=log.user_id % 4, impressions=log.index % 4 + 1)
    repeated = log.loc[log.index.repeat(log.impressions)].drop(columns="impressions")
    actual, expected = map(rerank.compare_arms, (log, repeated))
    for name in ("effects", "promoted", "diversity", "diversity_effects"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))


def test_impressions_column_can_be_requested_as_an_outcome():
    log = simulate_feedback(0).rename(columns={"views": "impressions"})
    actual = rerank.compare_arms(log, outcomes=["impressions"]).effects
    expected = rerank.compare_arms(simulate_feedback(0), outcomes=["views"]).effects
    assert actual["mean"].equals(expected["mean"])


def test_single_user_arm_has_diversity_but_no_test():
    log = {"user_id": [1, 2, 3], "item_id": [7, 7, 7], "arm": list("aab"), "segment": [0, 1, 0]}
    result = rerank.compare_arms(log)
    assert result.diversity.per_impression.tolist() == [1, 1]
    assert "fewer than 2 users" in " ".join(str(result).split())
