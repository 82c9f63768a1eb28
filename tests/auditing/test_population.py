import numpy as np
import pandas as pd
import pytest

import rerank
from tests.cases import make_tables


@pytest.mark.parametrize("columns", [["gender", "age"], ["age"]])
def test_gaps_agree_with_a_cross_table(columns):
    candidates, segments = make_tables(users=600)
    users = pd.DataFrame({"user_id": segments.index, "gender": np.where(segments < 2, "F", "M")})
    users["age"] = np.random.default_rng(0).choice([18, 25, 35, 50], 600, p=[0.1, 0.5, 0.3, 0.1])
    lists = candidates.groupby("user_id").head(5)
    summary = rerank.audit(lists, users, segment_col=columns, target="population").summary
    shown, gaps = lists.merge(users), summary.lists.population_gaps
    assert [(gap.column, gap.min_audience) for gap in gaps] == [
        (column, least) for column in columns for least in (1, 100)
    ]
    for gap in gaps:
        shares = pd.crosstab(shown.item_id, shown[gap.column], normalize="index")
        expected = (shares - users[gap.column].value_counts(normalize=True)).abs().max(axis=1)
        expected = expected[shown.item_id.value_counts() >= gap.min_audience]
        assert (gap.items, gap.mean_gap, gap.within_10_points) == pytest.approx(
            (len(expected), expected.mean(), (expected.round(9) <= 0.1).mean())
        )
    assert "age, items of 100+ users: within 10 points" in str(summary)


def test_an_audience_like_the_population_spans_every_segment():
    lists, segments = {"user_id": range(4), "item_id": [1] * 4}, dict(enumerate("aaab"))
    assert rerank.audit(lists, segments, target="population").summary.lists.total == pytest.approx(
        2
    )
    assert rerank.audit(lists, segments).summary.lists.total < 1.8
