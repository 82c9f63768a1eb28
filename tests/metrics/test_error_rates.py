"""The error rates of the tests and bounds in `metrics.intervals`, by simulation."""

import numpy as np
import pytest
from scipy import stats

from rerank.metrics.intervals import compare_means, estimate_changes

TRIAL_COUNT = 4000


@pytest.mark.parametrize("sizes", [(4, 4), (30, 30), (50, 50), (5, 45), (20, 180)])
def test_false_positive_rate_is_at_most_5_percent_for_any_click_rate(sizes):
    """The rate is exact: every pair of click counts is tested and weighted by its probability."""
    counts = np.indices(np.add(sizes, 1))
    arms = (
        1.0 * (np.arange(size) < clicks[..., None])
        for size, clicks in zip(sizes, counts, strict=True)
    )
    result = compare_means(*arms, 0.05).p_value < 0.05
    for rate in (0.001, 0.01, 0.05, 0.2, 0.5):
        small, large = (stats.binom.pmf(range(size + 1), size, rate) for size in sizes)
        assert small @ result @ large <= 0.05


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (stats.lognorm(2), stats.lognorm(2)),
        (stats.poisson(0.02), stats.poisson(0.02)),
        (stats.norm(0, 2), stats.norm(0, 1)),
        (stats.norm(0, 1), stats.norm(0, 2)),
    ],
)
def test_unequal_arms_with_equal_means_differ_at_most_5_percent_of_the_time(small, large):
    random = np.random.default_rng(0)
    result = compare_means(
        small.rvs((TRIAL_COUNT, 50), random), large.rvs((TRIAL_COUNT, 450), random), 0.05
    )
    significant = result.p_value < 0.05
    assert significant.mean() <= 0.05 + 2.5 * np.sqrt(0.05 * 0.95 / TRIAL_COUNT)
    np.testing.assert_array_equal(significant, (result.low > 0) | (result.high < 0))


def test_equal_arms_have_the_power_of_students_t():
    sample, control = np.random.default_rng(0).normal(size=(2, TRIAL_COUNT, 64))
    result = compare_means(sample + 0.5, control, 0.05)
    assert (result.p_value < 0.05).mean() == pytest.approx(0.8, abs=0.02)  # as for Student's t
    assert ((result.low < 0.5) & (result.high > 0.5)).mean() == pytest.approx(0.95, abs=0.01)


def simulate_changes(user_count, hit_rate, true_drop, trial_count=2000):
    """Return the change, its error and its lower bound in samples of users with at most one hit."""
    random, shape = np.random.default_rng(0), (trial_count, user_count)
    before = random.uniform(0.3, 1, shape) * (random.random(shape) < hit_rate)
    after = before * (random.random(shape) >= true_drop)
    trials = np.repeat(range(trial_count), user_count)
    changes = estimate_changes(before.ravel(), after.ravel(), trials, trial_count)
    return np.transpose(
        [
            (change.change, change.error, change.compute_lower_bound(hit_count))
            for change, hit_count in zip(changes, np.count_nonzero(before, axis=1), strict=True)
        ]
    )


def test_standard_error_matches_the_deviation_across_samples():
    changes, errors, _ = simulate_changes(400, 0.4, 0.1)
    assert (changes.mean(), errors.mean()) == pytest.approx((-0.1, changes.std()), rel=0.05)


@pytest.mark.parametrize("user_count", [5, 60, 300, 1000])
@pytest.mark.parametrize("true_drop", [0.03, 0.2])
def test_lower_bound_covers_the_true_change(user_count, true_drop):
    *_, bounds = simulate_changes(user_count, 0.4, true_drop)
    assert (bounds > -true_drop).mean() <= 0.05


def test_lower_bound_is_tight_with_many_hits():
    changes, _, bounds = simulate_changes(2000, 0.9, 0.2)
    assert (changes - bounds).mean() == pytest.approx(2.4 * changes.std(), rel=0.1)
