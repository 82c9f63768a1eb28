"""The arguments of a request, and `forget`."""

import numpy as np
import pandas as pd
import pytest

import rerank
from tests.online.streams import serialize_state


def test_ids_match_across_types_and_are_returned_as_given():
    online = rerank.OnlineReranker({"7": 1, "8": 2})
    assert online.rerank(7, np.array([5, 6]), np.float32([1, 2])).item_ids == [6, 5]
    assert online.rerank(8.0, ("5", ("a", 1)), (1, 2)).item_ids == [("a", 1), "5"]
    assert online.summary.total_diversity == 4


@pytest.mark.parametrize(
    "ids",
    [
        [0, 2**62 - 1],
        [3, 2**62],
        [3, 2**64],
        [3, -2],
        [3, "x"],
        [3, 4.5],
        ["007", "7"],
        np.array([-1, -2]),
        np.array([3, 2**63 + 1], np.uint64),
        np.array([3, 0, 4, 0], np.int8)[::2],
        np.array([3, 4], ">i4"),
        np.array(["a", "b"]),
        pd.Series([3, 4], index=[9, 8]),
    ],
    ids=str,
)
def test_an_item_equals_its_text_after_saving(tmp_path, ids):
    online, expected = (
        rerank.OnlineReranker({-1: "a", 2**70: "b"}),
        list(pd.Series(ids, dtype=object)),
    )
    assert online.rerank(-1, ids, np.array([2, 1], np.float16)) == (expected, [2, 1], [False] * 2)
    online.save(tmp_path / "state")
    online = rerank.OnlineReranker.load(tmp_path / "state")
    online.rerank(str(2**70), [f" {item}" for item in expected], [2, 1])
    assert (online.summary.items, online.summary.total_diversity) == (2, 4)


@pytest.mark.parametrize("container", [list, np.array])
def test_item_minus_one_is_padding_and_a_null_word_is_no_segment(container):
    online = rerank.OnlineReranker()
    served = online.rerank(1, container([-1, 4, -1]), container([0, -2.0, np.nan]), segment="null")
    assert (served.item_ids, online.summary.requests_without_segment) == ([4], 1)


def test_a_duplicate_candidate_counts_once_whether_or_not_it_has_an_audience():
    online = rerank.OnlineReranker({1: "a"}, session_timeout=0)
    for _ in range(2):
        assert online.rerank(1, [5, 0, 5, "0"], [2, 1, 2, 1]).item_ids == [5, 0]


def test_crossed_segments_are_given_by_their_values():
    users = pd.DataFrame({"user_id": [1, 2], "gender": ["F", "M"], "age": [25, 25]})
    online = rerank.OnlineReranker(users, segment_col=["gender", "age"])
    online.rerank(1, ["x"], [1])
    for user, segment in enumerate(
        [("F", 25.0), {"age": 25, "gender": "F"}, "gender=F, age=25"], 3
    ):
        online.rerank(user, ["x"], [1], segment=segment)
    online.rerank(9, ["x"], [1], segment=("M", None))
    assert (online.summary.users, online.summary.total_diversity) == (4, pytest.approx(1))
    with pytest.raises(rerank.InputError, match="a value for each"):
        online.rerank(9, ["x"], [1], segment="F")


def test_requests_can_be_empty_or_long():
    online = rerank.OnlineReranker({1: 1})
    assert online.rerank(1, [], []) == ([], [], [])
    assert online.summary.users == 0
    assert online.rerank(1, range(5000), range(5000)).item_ids[:3] == [4999, 4998, 4997]
    assert online.rerank(1, [3], [-np.inf]).item_ids == []
    assert (online.summary.items, online.summary.requests) == (10, 3)


@pytest.mark.parametrize(
    ("user", "items", "scores", "message"),
    [
        ("new", ["x", "y"], [1, np.nan], "user 'new', item 'y' is nan"),
        (0, ["x", "x"], [1, 2], "two scores"),
        (0, ["x", "y"], [1], "2 item_ids and 1 scores"),
        (0, ["x", "y"], [1, "2"], "not all numbers"),
        (0, ["x", None], [1, 2], "item id None"),
        (0, [["x"], ["y"]], [1, 2], "collection"),
        (0, "xy", [1, 2], "Give a list"),
        (0, [1, " "], [1, 2], "item id ' '"),
        (0, np.ones((2, 2), int), [1, 2], "collection"),
        (0, [1, 2], np.ones((2, 2)), "not all numbers"),
        (0, [1], [10**400], "not all numbers"),
        (0, np.array([1, 2]), np.array([1, np.inf]), "item 2 is inf"),
        ([0], ["x"], [1], "collection"),
        (None, ["x"], [1], "user id None"),
    ],
)
def test_an_invalid_request_changes_nothing(
    tmp_path, candidates, segments, user, items, scores, message
):
    online = rerank.OnlineReranker.from_result(rerank.diversify(candidates, segments))
    online.rerank(0, ["x"], [1], 0)
    before = serialize_state(online, tmp_path / "state")
    with pytest.raises(rerank.InputError, match=message):
        online.rerank(user, items, scores, segment="fresh")
    assert serialize_state(online, tmp_path / "state") == before


def test_forget_erases_the_user_and_keeps_the_anonymous_counts(tmp_path):
    code = 0x1122334455667788 >> 2
    result = rerank.diversify(
        {"user_id": [code, code, 2], "item_id": [5, 6, 5], "score": [2, 1, 3]},
        {code: "north", 2: "south"},
    )
    online, id_bytes = rerank.OnlineReranker.from_result(result), np.int64(code).tobytes()
    online.rerank(code, [5], [1])
    assert id_bytes in serialize_state(online, tmp_path / "state")["users.code"]
    assert (online.forget(code), online.forget(code)) == (True, False)
    arrays = serialize_state(online, tmp_path / "state")
    assert not any(id_bytes in content for content in arrays.values())
    assert arrays["sessions"] == b""
    online.rerank(code, [5], [1])
    summary = online.summary
    assert (summary.requests, summary.requests_without_segment) == (2, 1)
    assert (summary.users, summary.items) == (0, 1)


def test_a_segment_beyond_the_limit_raises():
    online = rerank.OnlineReranker({user: f"s{user}" for user in range(999)})
    online.rerank("new", [1], [1], segment="the last")
    with pytest.raises(rerank.InputError, match="limit is 1,000"):
        online.rerank("newer", [1], [1], segment="one more")


def test_an_empty_request_earns_no_slack():
    settings = {"n": 1, "keep": 0, "loss": 0.1, "units": "score", "min_reach": 0, "head_weight": 0}
    online = rerank.OnlineReranker(dict.fromkeys(range(9), "north"), **settings)
    online.rerank(0, ["hit"], [1])
    for user in range(1, 8):
        online.rerank(user, [], [])
    assert online.rerank(8, ["hit", "niche"], [1, 0.79]).item_ids == ["hit"]
