"""Catalogue rules, and the rules of a single request."""

from collections import Counter

import pandas as pd
import pytest

import rerank
from tests import oracle
from tests.cases import rank_candidates
from tests.online.streams import build_requests, serialize_state

ITEMS = pd.RangeIndex(120)


def serve_all(online, candidates, **options):
    return {r[0]: online.rerank(*r, **options) for r in build_requests(candidates)}


def count_promotions(served):
    return Counter(
        item
        for user_list in served.values()
        for item, _, promoted in zip(*user_list, strict=True)
        if promoted
    )


def test_blocked_items_are_removed_before_depth_and_unpromotable_ones_are_not_promoted(
    candidates, segments
):
    catalogue = {"item_id": ITEMS, "blocked": ITEMS % 5 == 0, "promotable": ITEMS % 2 == 0}
    online = rerank.OnlineReranker(segments, catalogue=pd.DataFrame(catalogue), depth=20)
    served, pools = (
        serve_all(online, candidates),
        rank_candidates(candidates.query("item_id % 5 > 0"), 20),
    )
    for user, user_list in served.items():
        oracle.check_list(pools[user], user_list.item_ids, online.settings)
    assert {item % 2 for item in count_promotions(served)} == {0}


def test_a_higher_weight_increases_promotions(candidates, segments):
    catalogue = pd.DataFrame({"item_id": ITEMS, "weight": 1 + 9 * (ITEMS % 2)})
    shares = []
    for rules in (None, catalogue):
        online = rerank.OnlineReranker(segments, catalogue=rules)
        counts = count_promotions(serve_all(online, candidates))
        shares.append(sum(counts[item] for item in ITEMS[1::2]) / counts.total())
    assert shares[1] > shares[0] + 0.15


def test_no_swap_exceeds_max_per_category(candidates, segments):
    catalogue = pd.DataFrame({"item_id": ITEMS, "category": ITEMS % 4})
    online = rerank.OnlineReranker(segments, catalogue=catalogue, max_per_category=3)
    served, pools = serve_all(online, candidates), rank_candidates(candidates)
    assert count_promotions(served).total() > 100
    for user, user_list in served.items():
        top = Counter(item % 4 for item in list(pools[user])[:10])
        listed = Counter(item % 4 for item in user_list.item_ids)
        assert all(count <= max(3, top[category]) for category, count in listed.items())


def test_no_promotion_exceeds_max_audience(candidates, segments):
    catalogue = pd.DataFrame({"item_id": ITEMS, "max_audience": 12})
    online, shown = rerank.OnlineReranker(segments[20:], catalogue=catalogue), Counter()
    served = serve_all(online, candidates)
    for user_list in served.values():
        shown.update(user_list.item_ids)
        assert all(
            shown[item] <= 12 for item, _, promoted in zip(*user_list, strict=True) if promoted
        )
    assert count_promotions(served).total() > 50


def test_excluding_items_equals_omitting_them(candidates, segments):
    one, other = (rerank.OnlineReranker(segments) for _ in range(2))
    served = serve_all(one, candidates, exclude={"3", 4.0, "unknown", *range(40, 60)})
    rest = candidates[~candidates.item_id.isin([3, 4, *range(40, 60)])]
    assert served == serve_all(other, rest)


@pytest.mark.parametrize("slots", [None, [4, 7]])
def test_pins_are_listed_at_no_loss(candidates, segments, slots):
    online, pools, losses = (
        rerank.OnlineReranker(segments, slots=slots),
        rank_candidates(candidates),
        [],
    )
    for user, items, scores in build_requests(candidates):
        served = online.rerank(user, items, scores, pinned=items[-1:])
        losses.append(oracle.check_list(pools[user], served.item_ids, online.settings, items[-1:]))
    assert 0.02 < online.summary.mean_loss == pytest.approx(sum(losses) / len(losses))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 3}, "n is 3.*1 to 2"),
        ({"n": 0}, "n is 0"),
        ({"exclude": "a"}, "Give a list"),
        ({"pinned": ["z"]}, "'z' is pinned, but is no candidate"),
        ({"pinned": ["b"], "exclude": ["b"]}, "item 'b' is pinned, but also"),
        ({"pinned": ["old"]}, "item 'old' is pinned, but also"),
        ({"pinned": ["b", "c"]}, "pins of user 'ann'"),
        ({"segment": ["x"]}, "one label"),
    ],
)
def test_invalid_options_raise_and_change_nothing(tmp_path, options, message):
    catalogue = {"item_id": ["old"], "blocked": [True]}
    online = rerank.OnlineReranker({"ann": "north"}, catalogue=catalogue, n=2, keep=1)
    request = "ann", ["a", "b", "c", "old"], [4, 3, 2, 1]
    first, before = online.rerank(*request), serialize_state(online, tmp_path / "state")
    with pytest.raises(rerank.InputError, match=message):
        online.rerank(*request, **options)
    assert serialize_state(online, tmp_path / "state") == before
    assert online.rerank(*request) == first


def test_max_audience_counts_every_visit_and_yields_only_to_the_loss_limits():
    catalogue = {"item_id": ["rare"], "max_audience": [2]}
    online = rerank.OnlineReranker(
        dict.fromkeys("abc", "north"), catalogue=catalogue, n=1, keep=0, loss=0.5, units="score"
    )

    def serve_user(user, other_score=0.9):
        return online.rerank(user, ["rare", "common"], [1, other_score]).item_ids[0]

    assert [*map(serve_user, ["no segment", "a", "a", "b"])] == ["rare", "rare", "rare", "common"]
    assert serve_user("c", other_score=-9) == "rare"
    online.forget("a")
    assert serve_user("c") == "common"


@pytest.mark.parametrize("worker_count", [1, 3, 16])
def test_audience_rules_are_divided_between_workers(tmp_path, worker_count):
    catalogue = {"item_id": ["rare", "launch"], "max_audience": [20, None], "min_audience": [0, 7]}
    settings = {"n": 1, "keep": 0, "loss": 0.5, "units": "score", "min_reach": 0}
    catalogue["weight"] = [1, 0]
    rerank.OnlineReranker(catalogue=catalogue, **settings).save(tmp_path / "state")
    counts = Counter()
    for index in range(worker_count):
        online = rerank.OnlineReranker.load(tmp_path / "state", index, worker_count)
        for user in range(60):
            if user == 5:  # a worker's own file keeps its share
                online.save(tmp_path / "worker")
                online = rerank.OnlineReranker.load(tmp_path / "worker", index, worker_count)
            for items, scores in ((["rare", "a"], [1, 0.9]), (["b", "launch"], [1, 0.5])):
                counts.update(online.rerank(user, items, scores, segment="north").item_ids)
    assert counts["launch"] == 7
    assert counts["rare"] == 20


def test_max_per_category_needs_categories():
    with pytest.raises(rerank.InputError, match="max_per_category needs"):
        rerank.OnlineReranker(max_per_category=2)


def test_a_pin_follows_an_earlier_candidate_of_equal_score():
    online = rerank.OnlineReranker({"ann": "north"}, n=2, keep=1)
    assert online.rerank("ann", list("abcd"), [1, 1, 1, 0], pinned=["c"]).item_ids == ["a", "c"]


def test_max_per_category_counts_each_category_of_an_item_after_loading(
    tmp_path, candidates, segments
):
    categories = [[f"a{item % 4}", f"b{item % 3}"] for item in ITEMS]
    catalogue = pd.DataFrame({"item_id": ITEMS, "category": categories})
    rerank.OnlineReranker(segments, catalogue=catalogue, max_per_category=4).save(
        tmp_path / "state"
    )
    served = serve_all(rerank.OnlineReranker.load(tmp_path / "state"), candidates)
    assert count_promotions(served).total() > 100
    for user, pool in rank_candidates(candidates).items():
        before, after = (
            Counter(category for item in items for category in categories[item])
            for items in (list(pool)[:10], served[user].item_ids)
        )
        assert all(count <= max(4, before[category]) for category, count in after.items())
