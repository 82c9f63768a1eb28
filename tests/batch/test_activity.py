from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import rerank
from tests.cases import make_arrays

START = pd.Timestamp("2024-01-01")


def simulate_visits(day_count=70, user_count=2000):
    """Return a row per visit, and each user's daily rate. A third of the users stop on day 20."""
    random = np.random.default_rng(0)
    rates = np.outer(random.beta(0.6, 6, user_count), np.ones(day_count))
    rates[::3, 20:] = 0
    users, days = np.nonzero(random.random(rates.shape) < rates)
    times = START + pd.to_timedelta(days * 24 + 12, "h")
    return pd.DataFrame({"user_id": users, "item_id": days % 7, "timestamp": times}), rates[:, -1]


VISITS, RATES = simulate_visits()


@pytest.mark.parametrize("days", [1, 7, 14])
def test_estimate_tracks_true_visit_probability(days):
    activity = rerank.estimate_activity(VISITS, f"{days}D")
    expected = 1 - (1 - RATES[activity.index]) ** days
    assert activity.sum() == pytest.approx(expected.sum(), rel=0.2)
    assert np.corrcoef(activity, expected)[0, 1] > 0.85
    assert activity.index.tolist() == sorted(set(VISITS.user_id))


@pytest.mark.parametrize(
    "interactions",
    [
        pd.concat([VISITS, VISITS.assign(item_id=9)]).sample(frac=1, random_state=0),
        VISITS.drop(columns="item_id"),
        VISITS.assign(timestamp=VISITS.timestamp.astype(str)),
        VISITS.assign(timestamp=VISITS.timestamp.dt.as_unit("ms").astype("int64")),
    ],
    ids=["shuffled with repeats", "no items", "ISO text", "Unix milliseconds"],
)
def test_estimate_depends_only_on_visit_days(interactions):
    actual = rerank.estimate_activity(interactions, timedelta(weeks=2))
    pd.testing.assert_series_equal(actual, rerank.estimate_activity(VISITS))


def test_activity_is_one_if_every_user_returns():
    table = pd.DataFrame({"user_id": [1, 2] * 10, "timestamp": pd.date_range(START, periods=20)})
    assert rerank.estimate_activity(table, "7D").tolist() == [1, 1]


@pytest.mark.parametrize(
    ("interactions", "horizon", "message"),
    [
        (VISITS.drop(columns="timestamp"), "14D", "No timestamp column"),
        (VISITS, "40D", "too short: it spans 69 days"),
        (VISITS.assign(user_id=VISITS.index), "14D", "no user returns"),
        (VISITS.assign(timestamp=VISITS.timestamp.mask(VISITS.index == 0, "2099")), "14D", "2099"),
        *((VISITS, horizon, "horizon is") for horizon in (14, "14", "-1D", "soon", None, 10**14)),
    ],
)
def test_invalid_history_or_horizon_raises_input_error(interactions, horizon, message):
    with pytest.raises(rerank.InputError, match=message):
        rerank.estimate_activity(interactions, horizon)


def make_activity(user_count=200):
    values = np.random.default_rng(0).beta(0.5, 1, user_count) * (np.arange(user_count) % 9 > 0)
    return pd.Series(values, name="activity").rename_axis("user_id")


def test_summary_is_weighted_by_activity(candidates, segments):
    activity = make_activity()
    result = rerank.diversify(candidates, segments, activity=activity, units="score", loss=0.05)
    lists, top = result.lists, candidates.groupby("user_id").head(10)
    losses = top.groupby("user_id").score.mean() - lists.groupby("user_id").score.mean()
    rows = lists.join(segments, "user_id").join(activity, "user_id").query("activity > 0")
    counts = rows.groupby(["item_id", "segment"]).activity.sum()
    sizes = counts.groupby("item_id").sum()
    diversity = sizes * np.exp(-(counts * np.log(counts.clip(1))).groupby("item_id").sum() / sizes)
    summary = result.summary
    assert summary.per_impression_after == pytest.approx(np.average(diversity, weights=sizes))
    assert summary.mean_loss == pytest.approx(np.average(losses, weights=activity))
    assert summary.score_loss == pytest.approx(summary.mean_loss)
    assert 0.04 < summary.mean_loss <= 0.05
    assert not lists.promoted[lists.user_id % 9 == 0].any()
    assert "sees their list once" not in str(summary)


def test_activity_of_ones_gives_unweighted_lists(candidates, segments):
    actual = rerank.diversify(candidates, segments, activity=dict.fromkeys(range(200), 1))
    pd.testing.assert_frame_equal(actual.lists, rerank.diversify(candidates, segments).lists)


def test_arrays_and_tables_give_same_weighted_lists(candidates, segments):
    actual = rerank.diversify_arrays(*make_arrays(), activity=make_activity())
    expected = rerank.diversify(candidates, segments, activity=make_activity())
    assert actual.item_ids.ravel().tolist() == expected.lists.item_id.tolist()
    assert actual.summary.mean_loss == expected.summary.mean_loss


def test_unmet_rules_weight_only_min_audience(candidates, segments):
    top_item = candidates.groupby("user_id").head(1).item_id.mode()[0]
    launch_item = candidates.item_id.iloc[15]
    catalogue = [
        {"item_id": launch_item, "min_audience": 150},
        {"item_id": top_item, "max_audience": 1},
    ]
    result = rerank.diversify(candidates, segments, activity=make_activity(), catalogue=catalogue)
    users = result.lists.groupby("item_id").user_id.unique()
    expected = {
        "min_audience": make_activity()[users[launch_item]].sum(),
        "max_audience": len(users[top_item]),
    }
    assert result.unmet.set_index("rule").audience.to_dict() == pytest.approx(expected)


def test_report_uses_the_weights_of_the_summary(candidates, segments, tmp_path):
    result = rerank.diversify(candidates, segments, activity=make_activity())
    result.report(tmp_path / "report.html")
    change = result.summary.per_impression_after / result.summary.per_impression_before - 1
    assert f"{change:+.1%}" in (tmp_path / "report.html").read_text(encoding="utf-8")
