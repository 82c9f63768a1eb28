"""`wrap` with functions and factors. The libraries' adapters are tested in libraries/."""

import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import rerank
from tests.cases import to_lists

FACTORS = np.ones((2, 1)), np.array([[3.0], [2.0], [1.0]])
SEEN = sparse.csr_array([[1, 0, 0], [0, 0, 1]])


@given(
    arrays(float, (4, 50), elements=st.sampled_from([-np.inf, -1.0, 1.0, 2.0, 3.5])),
    arrays(bool, (4, 50)),
    st.sampled_from([1, 2, 3, 14, 60]),
    st.booleans(),
)
def test_candidates_are_the_best_unseen_items(scores, seen, depth, as_sparse):
    def score_users(users):
        return sparse.csr_array(scores[users]) if as_sparse else scores[users]

    wrapped = rerank.wrap(score_users, sparse.csr_array(seen), n=1, keep=0, depth=depth)
    expected = {
        user: [
            i for i in np.argsort(-row, kind="stable") if row[i] > -np.inf and not seen[user, i]
        ][:depth]
        for user, row in enumerate(scores)
    }
    assert to_lists(wrapped.candidates()) == {
        user: items for user, items in expected.items() if items
    }


@pytest.mark.parametrize("invalid_score", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("item", [0, 700, 1999])
def test_invalid_score_raises_unless_the_item_is_excluded(item, invalid_score):
    scores = np.random.default_rng(0).normal(size=(2, 2000))
    scores[1, item] = invalid_score
    unseen = sparse.csr_array(scores.shape)
    with pytest.raises(rerank.InputError, match=f"user 1, item {item} is"):
        rerank.wrap(scores.__getitem__, unseen).candidates()
    assert len(rerank.wrap(scores.__getitem__, unseen, exclude=[(1, item)]).candidates()) == 120


def test_peak_memory_is_below_a_dense_score_matrix():
    size, random = 20_000, np.random.default_rng(0)
    factors = random.normal(size=(2, size, 4)).astype(np.float32)
    rerank.wrap(tuple(factors[:, :9]), sparse.eye_array(9)).candidates()  # compiles
    tracemalloc.start()
    rerank.wrap(tuple(factors), sparse.eye_array(size)).candidates()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * size * 4 / 10


def test_stored_zero_counts_as_seen():
    seen = sparse.csr_array(([0.0, 5.0], ([0, 1], [0, 2])), (2, 3))
    assert rerank.wrap(FACTORS, seen).recommend(0).item_id.tolist() == [1, 2]


def test_exclude_accepts_a_list_of_pairs():
    assert to_lists(rerank.wrap(FACTORS, SEEN, exclude=[(0, 1)]).recommend()) == {0: [2], 1: [0, 1]}
    assert rerank.wrap(FACTORS, SEEN, exclude=[(0, 1), (0, 2)]).recommend(0).empty


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (object(), SEEN, {}, "Cannot wrap"),
        (FACTORS[::-1], SEEN, {}, "The factors have shapes"),
        (FACTORS, pd.DataFrame({"user_id": [1, 2], "item_id": [0, 1]}), {}, "Give user_ids="),
        (FACTORS, SEEN, {"item_ids": ["a", "b"]}, "has 2 ids where the data has 3"),
        (FACTORS, SEEN, {"user_ids": ["a", "a"]}, "repeats 'a'"),
        (FACTORS, SEEN, {"users": ["0"]}, "another type"),
        (FACTORS, SEEN, {"users": [True]}, "Unknown user"),
        (FACTORS, SEEN, {"items": ["1"]}, "No item in items="),
        (FACTORS, SEEN, {"exclude": [("x", 1)]}, "No user in the excluded pairs"),
        (
            FACTORS,
            {"user_id": [0, 1], "item_id": ["7", "10"]},
            {"item_ids": ["07", "10", "11"]},
            "leading zeros",
        ),
        (FACTORS, SEEN, {"split": "test"}, "does not apply"),
        (lambda users: np.ones((2, 4)), SEEN, {}, r"shape \(2, 4\)"),
        (lambda users: np.full((2, 3), np.nan), SEEN, {}, "user 0, item 1 is nan"),
        (lambda users: sparse.coo_matrix([[0, np.nan, 0]] * 2), SEEN, {}, "user 0, item 1 is nan"),
        (FACTORS, SEEN, {"users": [0], "items": [0]}, "No user has a candidate"),
        ((FACTORS[0], np.ones((3, 2))), SEEN, {}, "the same columns"),
        (
            lambda users: pd.DataFrame(np.eye(2, 3)),
            SEEN,
            {"item_ids": [2, 1, 0]},
            "ids or positions",
        ),
        (lambda users: pd.DataFrame(np.eye(2, 3)), SEEN, {"user_ids": [1, 0]}, "ids or positions"),
        (
            (pd.DataFrame(FACTORS[0], ["a", "b"]), FACTORS[1]),
            SEEN,
            {"user_ids": ["b", "a"]},
            "Omit user_ids",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(model, data, options, message):
    with pytest.raises(rerank.InputError, match=message):
        rerank.wrap(model, data, **options).recommend()


def test_missing_library_error_has_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "rerank.recbole.adapter", raising=False)
    for name in ("recbole", "recbole.model.abstract_recommender"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        rerank.wrap("model.pth")


def test_score_dataframe_is_aligned_by_label():
    scores = pd.DataFrame({2: [1.0, 5.0], 1: [2.0, 4.0], 0: [3.0, 9.0]}, index=[1, 0])
    assert to_lists(rerank.wrap(lambda _: scores, SEEN).recommend()) == {0: [2, 1], 1: [0, 1]}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ((np.int8([[100], [100]]), np.int8([[0], [1], [2]])), {2: 200, 1: 100}),
        ((np.ones((2, 2), bool), np.tri(3, 2, -1, bool)), {2: 2, 1: 1}),
        ((sparse.csr_matrix(FACTORS[0]), sparse.coo_array(FACTORS[1])), {1: 2, 2: 1}),
        (
            (
                pd.DataFrame({"p": [1, 1], "q": [0, 0]}),
                pd.DataFrame({"q": [0, 9, 0], "p": [0, 1, 2]}),
            ),
            {2: 2, 1: 1},
        ),
        (lambda _: np.ma.array([[1, 9, 2]] * 2, mask=[[0, 1, 0]] * 2), {2: 2}),
        (lambda _: sparse.csr_array(([2, 2, 3], [1, 1, 2], [0, 3, 3]), (2, 3)), {1: 4, 2: 3}),
        (lambda _: pd.DataFrame([[0, 1, 2]] * 2), {2: 2, 1: 1}),
    ],
)
def test_scores_follow_the_semantics_of_their_array_type(model, expected):
    actual = rerank.wrap(model, SEEN).candidates().query("user_id == 0")
    assert list(zip(actual.item_id, actual.score, strict=True)) == list(expected.items())


def test_training_after_wrap_does_not_change_lists():
    factors, seen = (FACTORS[0], FACTORS[1].copy()), SEEN.copy()
    wrapped = rerank.wrap(factors, seen)
    factors[1][:], seen.indices[:] = factors[1][::-1], 1
    assert to_lists(wrapped.recommend()) == {0: [1, 2], 1: [0, 1]}


def test_mutating_the_result_does_not_change_recommend():
    wrapped = rerank.wrap(FACTORS, SEEN)
    wrapped.result.lists.loc[:, "item_id"] = 9
    assert to_lists(wrapped.recommend(1)) == {1: [0, 1]}


@pytest.mark.parametrize("depth", [2, 3])  # with every list full, and without
def test_candidates_returns_a_copy(depth):
    wrapped = rerank.wrap(FACTORS, SEEN, n=2, keep=0, depth=depth)
    candidates = wrapped.candidates()
    expected = candidates.copy()
    candidates.iloc[:, :] = 9
    pd.testing.assert_frame_equal(wrapped.candidates(), expected)


def test_factors_score_users_without_history():
    wrapped = rerank.wrap(
        (np.ones((3, 1)), FACTORS[1]), sparse.csr_array([[1, 0, 0], [0] * 3, [0] * 3])
    )
    assert wrapped.segments.tolist() == [0, 1, 1]
    assert wrapped.recommend(2).item_id.tolist() == [0, 1, 2]


def test_recommend_skips_unknown_users_with_a_warning():
    wrapped = rerank.wrap(FACTORS, SEEN)
    with pytest.warns(UserWarning, match=r"Unknown users \(2\) 7, 8: no history") as warned:
        assert wrapped.recommend([7, 1, 8, 0]).user_id.tolist() == [1, 1, 0, 0]
    assert warned[0].filename == __file__
    for unknown in (7, [7, 8], "0"):
        with pytest.raises(rerank.InputError, match="Unknown user"):
            wrapped.recommend(unknown)
    assert wrapped.recommend([]).empty
