import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rerank
from tests.cases import make_arrays, make_held_out, make_tables, to_lists


def test_diversify_matches_hand_computed_example():
    # Each list is one item. Swapping b to "niche" loses 0.1 and adds an item of diversity 1.
    candidates = {
        "user_id": ["a", "a", "b", "b", "c", "c"],
        "item_id": ["hit", "niche"] * 3,
        "score": [5.0, 3.0, 5.0, 4.9, 4.0, 2.0],
    }
    segments = {"a": "north", "b": "north", "c": "south"}
    result = rerank.diversify(
        candidates, segments, n=1, keep=0, loss=0.06, units="score", min_reach=0.5
    )
    assert result.lists.to_dict("list") == {
        "user_id": ["a", "b", "c"],
        "item_id": ["hit", "niche", "hit"],
        "score": [5.0, 4.9, 4.0],
        "rank": [1, 1, 1],
        "base_rank": [1, 2, 1],
        "promoted": [False, True, False],
    }
    summary = result.summary
    assert summary.total_before == pytest.approx(3 / 2 ** (2 / 3))
    assert (summary.total_after, summary.items_before, summary.items_after) == (3, 1, 2)
    assert (summary.score_loss, summary.relative_loss) == pytest.approx((0.1 / 3, 1 / 3))
    assert (summary.worst_loss, summary.slots_changed) == pytest.approx((0.1, 1 / 3))
    assert summary.costliest_segment == "north"
    assert summary.costliest_segment_loss == pytest.approx(0.05)
    assert summary.per_impression_after == pytest.approx((2 + 2 + 1) / 3)
    assert summary.objective_after == pytest.approx(1 * 2 + 0.2 * 1)
    assert (summary.items_shrunk, summary.items_narrowed) == (1, 0)
    assert result.swaps.to_dict("records") == [
        {
            "user_id": "b",
            "segment": "north",
            "item_id": "niche",
            "replaced_item_id": "hit",
            "score_lost": pytest.approx(0.1),
            "reason": "reached 0 of this segment before",
        }
    ]


def test_result_supports_text_html_json_and_pickle(candidates, segments):
    result = rerank.diversify(candidates, segments.map("<i>{}".format))
    assert str(result.summary).splitlines()[1].startswith("Diversity per impression")
    assert "each user sees their list once" in str(result.summary)
    assert "<i>" not in result._repr_html_()
    assert json.loads(json.dumps(result.summary.to_dict()))["settings"]["loss"] == 0.05
    copy = pickle.loads(pickle.dumps(result))
    assert copy.summary == result.summary
    assert copy.swaps.equals(result.swaps)


@pytest.mark.parametrize(
    "recode",
    [
        lambda items: items.astype(np.int16),
        lambda items: items.astype(np.uint8),
        lambda items: (items * 256).astype(">i4"),
        lambda items: items * 10**15 + 3,
        lambda items: -2 - items,
        lambda items: items.astype(np.uint64) + np.uint64(2**63),
        np.asfortranarray,
    ],
)
def test_array_ids_can_be_any_integers(recode):
    items, scores, segments = make_arrays()
    expected = recode(rerank.diversify_arrays(items, scores, segments).item_ids)
    actual = rerank.diversify_arrays(recode(items), scores, segments * 10**12).item_ids
    assert actual.tolist() == expected.tolist()
    assert actual.dtype == expected.dtype


def test_padding_is_excluded_from_candidates_and_spread():
    items, scores, segments = make_arrays()
    scores = scores.astype(np.float32)
    more_items = np.tile([-1, 5, 6, 7, -1], (200, 1))
    more_scores = np.tile(np.float32([9, -np.inf, np.finfo("f4").min, -np.inf, np.nan]), (200, 1))
    padded = rerank.diversify_arrays(np.c_[more_items, items], np.c_[more_scores, scores], segments)
    assert np.array_equal(
        padded.item_ids, rerank.diversify_arrays(items, scores, segments).item_ids
    )


def test_short_and_empty_rows_are_padded():
    items = np.array([[4, 3], [1, 2]], np.uint32)
    result = rerank.diversify_arrays(items, [[1, 2], [-np.inf, -np.inf]], [0, 0], n=4)
    assert result.item_ids.tolist() == [[3, 4, -1, -1], [-1] * 4]
    assert result.scores[0].tolist() == [2, 1, -np.inf, -np.inf]
    assert result.summary.users == 1


def test_dense_score_matrix_is_truncated_to_depth():
    scores = np.random.default_rng(0).random((3, 70_000))
    items, best = np.tile(np.arange(70_000), (3, 1)), np.argsort(-scores)[:, :60]
    cut = rerank.diversify_arrays(best, np.take_along_axis(scores, best, 1), [0, 1, 1])
    assert np.array_equal(rerank.diversify_arrays(items, scores, [0, 1, 1]).item_ids, cut.item_ids)


@pytest.mark.parametrize(
    ("items", "scores", "segments", "message"),
    [
        ([[1, 2]], [[1, np.nan]], [0], "row 0, item 2 is nan"),
        ([[1, 2], [1, 2]], [[1, 0], [np.inf, 0]], [0, 0], "row 1, item 1 is inf"),
        ([[1, 1]], [[2, 1]], [0], "two scores, 2.0 and 1.0"),
        ([[1, 2]], [[1]], [0], "same shape"),
        ([[1, 2], [1]], [[1, 2], [1]], [0, 0], "differ in length"),
        ([[1.5, 2]], [[1, 2]], [0], "integers"),
        ([1, 2], [1, 2], [0], "2-D"),
        ([[1, 2]], [[1, 2]], [0, 1], "2 entries for 1 users"),
        ([[1, 2]], [[1, 2]], [-2], "-1 for none"),
        ([[1, 2]], [[1, 2]], [-1], "no segment"),
        ([range(11)], [[1] * 11], [0], "all equal"),
        ([[-1, -1]], [[1, 2]], [0], "Every candidate is padding"),
        ([[1]] * 1001, [[1]] * 1001, range(1001), "limit is 1,000"),
    ],
)
def test_invalid_arrays_raise_input_error(items, scores, segments, message):
    with pytest.raises(rerank.InputError, match=message):
        rerank.diversify_arrays(items, scores, segments)


def test_random_slots_keeps_top_items_and_samples_uniformly():
    candidates, _ = make_tables(users=4000, depth=12)
    lists = rerank.random_slots(candidates)
    ranks = lists.base_rank.to_numpy().reshape(-1, 5)
    assert (ranks[:, :3] == [1, 2, 3]).all()
    assert (np.diff(ranks) > 0).all()
    assert stats.chisquare(np.bincount(ranks[:, 3:].ravel(), minlength=13)[4:]).pvalue > 0.01
    pd.testing.assert_frame_equal(rerank.random_slots(candidates.iloc[::-1]), lists)
    assert not rerank.random_slots(candidates, seed=1).equals(lists)


def test_random_slots_preserves_short_lists():
    table = {"user_id": [1, 1, 1, 1, 2], "item_id": [4, 5, 6, 7, 4], "score": [1, 2, 3, 4, 5]}
    assert to_lists(rerank.random_slots(table)) == {1: [7, 6, 5, 4], 2: [4]}


def test_random_slots_rejects_unsupported_settings(candidates):
    with pytest.raises(rerank.InputError, match="does not support slots"):
        rerank.random_slots(candidates, slots=[4])


def test_held_out_data_measures_accuracy_without_changing_lists(candidates, segments):
    held_out = make_held_out(candidates)
    result = rerank.diversify(candidates, segments, held_out=held_out, good_rating=3, slots=[4])
    audited = rerank.audit(
        result.lists, segments, candidates=candidates, held_out=held_out, good_rating=3
    ).summary
    assert result.summary.accuracy_after == audited.lists.accuracy
    assert result.summary.accuracy_before == audited.baseline.accuracy
    assert result.lists.equals(rerank.diversify(candidates, segments, slots=[4]).lists)


def test_result_does_not_alias_its_inputs(candidates, segments):
    result, expected = (rerank.diversify(candidates, segments) for _ in range(2))
    lists, swaps = expected.lists.copy(), expected.swaps.copy()
    candidates.loc[:, ["user_id", "item_id", "score"]] *= 2
    segments[:] = 0
    pd.testing.assert_frame_equal(result.lists, lists)
    pd.testing.assert_frame_equal(result.swaps, swaps)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"n": 30}, "no user has more candidates than n=30"),
        ({"loss": 0}, "which loss does not allow"),
        ({"max_user_loss": 1e-9}, "which max_user_loss does not allow"),
        ({"max_segment_loss": 1e-12}, "which max_segment_loss does not allow"),
        ({"min_reach": 1}, "min_reach=1"),
    ],
)
def test_summary_explains_unchanged_lists(candidates, segments, settings, reason):
    summary = rerank.diversify(candidates, segments, **settings).summary
    assert summary.slots_changed == 0
    assert reason in " ".join(str(summary).split())
    assert rerank.diversify(candidates, segments).summary.unchanged_because is None


def test_constant_scores_require_rank_column(candidates, segments):
    equal = candidates.assign(score=candidates.user_id % 3)
    with pytest.raises(rerank.InputError, match="all equal"):
        rerank.diversify(equal, segments)
    assert len(rerank.diversify(equal, segments, n=30).lists) == len(equal)
    assert len(rerank.diversify(equal.assign(rank=equal.index % 30), segments).lists) == 2000
    last_differs = equal.assign(score=equal.score.where(equal.index < len(equal) - 1, -1))
    assert len(rerank.diversify(last_differs, segments).lists) == 2000


def test_text_ids_give_same_lists_as_integers(candidates, segments):
    text = candidates.astype({"user_id": str, "item_id": str})
    expected = rerank.diversify(candidates, segments).lists.item_id.astype(str)
    assert rerank.diversify(text, segments).lists.item_id.tolist() == expected.tolist()


@pytest.mark.parametrize("rule", ["min_audience", "max_audience"])
def test_rule_is_credited_with_its_cheapest_swaps(rule):
    """The rule requires one swap. The objective makes the others, which lose more."""
    scores = [[5.0, 4.7], [5.0, 4.9], [5.0, 4.8]] + [[5.0, 0.0]] * 27
    candidates = {
        "user_id": np.repeat(range(30), 2),
        "item_id": ["hit", "niche"] * 30,
        "score": np.ravel(scores),
    }
    item_id, bound = ("niche", 1) if rule == "min_audience" else ("hit", 29)
    swaps = rerank.diversify(
        candidates,
        {user: user % 3 for user in range(30)},
        catalogue=[{"item_id": item_id, rule: bound}],
        settings=rerank.Settings(n=1, keep=0, units="score", loss=0.2),
    ).swaps
    assert swaps.user_id.tolist() == [0, 1, 2]
    assert (swaps.reason == rule).tolist() == [False, True, False]


def test_summary_counts_rules_about_absent_items(candidates, segments):
    catalogue = [{"item_id": 900, "blocked": True}, {"item_id": 901, "title": "No rule"}]
    exclude = [(0, 900), (0, 902), (0, candidates.item_id[0])]
    summary = rerank.diversify(candidates, segments, catalogue=catalogue, exclude=exclude).summary
    assert summary.absent_items == 2
    assert "not candidates: 2" in str(summary)
