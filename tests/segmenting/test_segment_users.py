import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import homogeneity_score

import rerank


def make_interactions(groups, users=600):
    """User u mostly interacts with the 60 items of group u % groups."""
    random = np.random.default_rng(0)
    user = np.repeat(np.arange(users), 25)
    group = np.where(
        random.random(len(user)) < 0.9, user % groups, random.integers(groups, size=len(user))
    )
    return pd.DataFrame(
        {"user_id": user, "item_id": group * 60 + random.integers(60, size=len(user))}
    )


@pytest.mark.parametrize(("groups", "k"), [(15, 15), (3, "auto"), (7, "auto"), (12, "auto")])
def test_planted_clusters_are_recovered(groups, k):
    segments = rerank.segment_users(make_interactions(groups), k)
    assert segments.nunique() in ([k] if k != "auto" else [groups, groups + 1])
    assert homogeneity_score(segments.index % groups, segments) > 0.98


def test_segments_are_invariant_to_row_order_duplicates_and_id_type():
    interactions = make_interactions(4)
    shuffled = pd.concat([interactions, interactions[:500]]).sample(frac=1, random_state=0)
    expected = rerank.segment_users(interactions)
    assert rerank.segment_users(shuffled.astype(str)).tolist() == expected.tolist()
    assert (expected.name, expected.index.name) == ("segment", "user_id")
    assert expected.value_counts(sort=False).sort_index().is_monotonic_decreasing


def test_previous_users_keep_their_segment_and_new_users_get_the_nearest():
    names = np.array(["jazz", "rock", "folk"])
    previous = {str(user): names[user % 3] for user in [*range(300), 9000]} | {"0": "rock"}
    segments = rerank.segment_users(make_interactions(3), previous=previous)
    assert (segments[0], segments[9000]) == ("rock", "jazz")
    assert segments.loc[1:599].tolist() == names[np.arange(1, 600) % 3].tolist()


def test_memory_is_proportional_to_the_interactions():
    size = 40_000
    interactions = pd.DataFrame({"user_id": np.arange(size), "item_id": np.arange(size)})
    tracemalloc.start()
    rerank.segment_users(interactions, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * size / 10


def test_identical_users_share_a_segment():
    assert rerank.segment_users({"user_id": range(20), "item_id": [1] * 20}).nunique() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"k": 601}, "Lower k"), ({"k": "many"}, "'auto'"), ({"previous": {"x": 1}}, "same ids")],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(rerank.InputError, match=message):
        rerank.segment_users(make_interactions(3), **options)
