"""The contract of every adapter, tested against the real library."""

import pandas as pd
import pytest

import rerank
from tests import oracle
from tests.adapters.checks import assert_is_top
from tests.adapters.libraries.trained_models import HEAVY_USER, MODELS, OTHER_MODELS, get_ratings
from tests.cases import rank_candidates, to_lists

SEEN = {user: set(items) for user, items in to_lists(get_ratings()).items()}
SAMPLE_USERS = [*list(SEEN)[:25], HEAVY_USER]


@pytest.fixture(scope="module", params=MODELS)
def trained(request):
    return (MODELS | OTHER_MODELS)[request.param]()


def get_library_ranking(trained, user, is_allowed=lambda item: True):
    scores = trained.get_library_scores(user)
    scores = {i: s for i, s in scores.items() if i not in SEEN[user] and is_allowed(i)}
    return dict(sorted(scores.items(), key=lambda pair: -pair[1]))


@pytest.mark.parametrize("trained", MODELS | OTHER_MODELS, indirect=True)
def test_zero_loss_reproduces_the_library_ranking(trained):
    wrapped = trained.wrap(loss=0)
    lists, candidates = rank_candidates(wrapped.recommend()), rank_candidates(wrapped.candidates())
    for user in SAMPLE_USERS:
        ranking = get_library_ranking(trained, user)
        assert_is_top(candidates.get(user, {}), ranking, 60)
        assert_is_top(lists.get(user, {}), ranking, 10)


def test_lists_are_unseen_unpadded_and_satisfy_invariants(trained):
    wrapped = trained.wrap()
    candidates = wrapped.candidates()
    assert candidates.merge(get_ratings(), on=["user_id", "item_id"]).empty
    assert set(candidates.item_id) <= set(get_ratings().item_id)
    assert all(user in SEEN for user in candidates.user_id)
    assert not any(
        get_library_ranking(trained, user) for user in set(SEEN) - set(candidates.user_id)
    )
    assert len(wrapped.recommend(HEAVY_USER)) <= 4
    lists = wrapped.result.lists
    assert (
        lists.score.tolist() == lists.merge(candidates, on=["user_id", "item_id"]).score_y.tolist()
    )
    # In the order of the model's rank, which decides ties.
    pools = {
        user: dict(zip(rows.item_id, rows.score, strict=True))
        for user, rows in candidates.groupby("user_id")
    }
    oracle.check_invariants(pools, dict(wrapped.segments), to_lists(lists), wrapped.settings)
    assert wrapped.result.summary.total_after > wrapped.result.summary.total_before


def test_items_and_exclude_apply_before_truncation(trained):
    available_items = set(get_ratings().item_id.unique()[::2])
    excluded = (
        trained.wrap(items=available_items)
        .candidates()
        .groupby("user_id")
        .head(3)[["user_id", "item_id"]]
    )
    wrapped = trained.wrap(
        users=SAMPLE_USERS, items=[*available_items, "unreleased"], exclude=excluded, depth=12
    )
    pools = rank_candidates(wrapped.candidates())
    assert set(pools) <= set(SAMPLE_USERS)
    for user in SAMPLE_USERS:
        allowed_items = available_items - set(excluded.item_id[excluded.user_id == user])
        assert_is_top(
            pools.get(user, {}), get_library_ranking(trained, user, allowed_items.__contains__), 12
        )


def test_recommend_looks_up_rows_of_the_result(trained):
    wrapped = trained.wrap(n=4)
    first, second = SAMPLE_USERS[:2]
    actual = wrapped.recommend([second, first])
    all_lists = wrapped.result.lists.set_index("user_id")
    pd.testing.assert_frame_equal(actual, all_lists.loc[[second, first]].reset_index())


@pytest.mark.parametrize("user", ["cold", "[PAD]", 1, None])
def test_unknown_users_get_no_list(trained, user):
    wrapped, known = trained.wrap(users=SAMPLE_USERS[:9]), SAMPLE_USERS[0]
    with pytest.warns(UserWarning, match="Unknown user"):
        actual = wrapped.recommend([user, known])
    pd.testing.assert_frame_equal(actual, wrapped.recommend(known))
    with pytest.raises(rerank.InputError, match="Unknown user"):
        trained.wrap(users=[user, known])


def test_data_of_another_type_is_rejected(trained):
    with pytest.raises(rerank.InputError):
        rerank.wrap(trained.model, [1, 2, 3], **trained.options)
