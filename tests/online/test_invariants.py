"""The invariants on served impressions after every request, and the gain."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import rerank
from tests import oracle, strategies
from tests.cases import make_tables, rank_candidates
from tests.online.streams import DAY, Ledger, build_requests


def load_workers(online, path, worker_count):
    online.save(path)
    return [rerank.OnlineReranker.load(path, index, worker_count) for index in range(worker_count)]


@hypothesis_settings(max_examples=60)
@given(
    st.lists(strategies.cases(), min_size=1, max_size=3),
    strategies.settings(),
    st.integers(1, 16) | st.integers(1, 2),
    st.dictionaries(st.integers(0, 17), st.integers(0, 20), min_size=1, max_size=4),
    st.integers(0, 1000),
)
def test_invariants_hold_after_every_request(
    tmp_path_factory, cases, settings, worker_count, max_audience, seed
):
    catalogue = {
        "item_id": [*max_audience, 99],
        "max_audience": [*max_audience.values(), None],
        "min_audience": [limit // 2 for limit in max_audience.values()] + [0],
    }
    online = rerank.OnlineReranker(catalogue=catalogue, settings=settings, session_timeout=0)
    workers = load_workers(online, tmp_path_factory.getbasetemp() / "state", worker_count)
    random, ledger = np.random.default_rng(seed), Ledger(settings, max_audience)
    visits = [
        (user, candidates, rank_candidates(table, settings.depth)[user], labels.get(user))
        for table, labels in cases
        for user, candidates in rank_candidates(table, 100).items()
    ]
    impressions = Counter()
    for step in range(120):
        user, candidates, pool, label = visits[random.integers(len(visits))]
        n = int(random.choice([settings.n, random.integers(1, settings.n + 1)]))
        items, worker_index = sorted(candidates), random.integers(worker_count)
        timestamp = DAY * (step / 10 + random.normal())  # out of order, with decay
        served = workers[worker_index].rerank(
            user, items, [candidates[item] for item in items], timestamp, segment=label, n=n
        )
        slots = [slot for slot in settings.slots or () if slot <= n]
        request_settings = replace(
            settings, n=n, keep=min(settings.keep, n - 1), slots=slots or None
        )
        top_items = list(pool)[:n]
        loss = oracle.check_list(pool, served.item_ids, request_settings)
        ledger.add_visit(label, served.item_ids, top_items, loss)
        assert served.scores == [pool[item] for item in served.item_ids]
        assert served.promoted == [item not in top_items for item in served.item_ids]
        assert slots or not settings.slots or served.item_ids == top_items
        impressions.update((worker_index, item) for item in served.item_ids)
        for item in (set(served.item_ids) - set(top_items)) & max_audience.keys():
            assert impressions[worker_index, item] <= -(-max_audience[item] // worker_count)


@hypothesis_settings(max_examples=40)
@given(strategies.cases(), strategies.settings())
def test_summary_describes_the_served_impressions(case, settings):
    candidates, labels = case
    online = rerank.OnlineReranker(labels, settings=settings, session_timeout=0)
    ledger, pools = Ledger(settings), rank_candidates(candidates, settings.depth)
    for user, pool in [*pools.items()] * 8:
        items = online.rerank(user, list(pool), list(pool.values())).item_ids
        loss = oracle.check_list(pool, items, settings)
        ledger.add_visit(labels.get(user), items, list(pool)[: settings.n], loss)
    summary = online.summary
    assert (summary.requests, summary.users) == (8 * len(pools), len(labels))
    assert summary.requests_without_segment == 8 * (len(pools) - len(labels))
    assert summary.total_diversity == pytest.approx(ledger.compute_total_diversity(ledger.lists))
    assert summary.total_before == pytest.approx(ledger.compute_total_diversity(ledger.top_lists))
    assert summary.objective == pytest.approx(
        oracle.compute_objective(ledger.lists, ledger.top_lists, ledger.segments, settings)
    )
    assert summary.items_shrunk == len(ledger.baseline - ledger.served)
    assert summary.mean_loss == pytest.approx(ledger.mean_loss, rel=1e-6, abs=1e-9 * settings.loss)
    assert summary.users_with_wall == sum(
        settings.units == "relative"
        and oracle.find_eligible(pools[user], settings.n) != pools[user]
        for user in labels
    )


@pytest.fixture(scope="module")
def case():
    candidates, segments = make_tables(users=1200, items=400, depth=60, segments=8)
    return candidates, segments.clip(upper=4), build_requests(candidates)


@pytest.mark.parametrize(
    "settings", [{}, {"target": "population"}, {"q": 20}, {"max_segment_loss": 1}], ids=str
)
def test_one_visit_per_user_gets_most_of_the_batch_gain(case, settings):
    candidates, segments, requests = case
    batch = rerank.diversify(candidates, segments, **settings).summary
    online = rerank.OnlineReranker(segments, **settings)
    for request in requests:
        online.rerank(*request)
    summary = online.summary
    assert summary.objective_before == pytest.approx(batch.objective_before)
    assert summary.per_impression_discounted_before == pytest.approx(
        batch.per_impression_discounted_before
    )
    gain = summary.objective - batch.objective_before
    assert gain > 0.6 * (batch.objective_after - batch.objective_before)


def test_a_saved_state_gives_its_slack_to_one_worker_only(case, tmp_path):
    _, segments, requests = case
    online = rerank.OnlineReranker(segments, session_timeout=0)
    for user, items, scores in requests:  # with no alternatives, all slack is saved
        online.rerank(user, items[:10], scores[:10])
    workers, ledger = load_workers(online, tmp_path / "state", 16), Ledger(online.settings)
    for user, items, scores in requests:
        served = workers[user % 16].rerank(user, items, scores).item_ids
        loss = oracle.compute_loss(dict(zip(items, scores, strict=True)), served)
        ledger.add_visit(segments[user], served, items[:10], loss)
    assert ledger.mean_loss > 0.02


def test_segment_limit_holds_when_visits_are_sorted_by_segment(case):
    candidates, segments, requests = case
    online, pools = (
        rerank.OnlineReranker(segments, max_segment_loss=0.03),
        rank_candidates(candidates),
    )
    ledger = Ledger(online.settings)
    for user, items, scores in sorted(requests, key=lambda request: segments[request[0]]):
        served = online.rerank(user, items, scores).item_ids
        ledger.add_visit(
            segments[user], served, items[:10], oracle.compute_loss(pools[user], served)
        )
    worst_loss = max(map(np.mean, ledger.losses.values()))
    assert online.summary.worst_segment_loss == pytest.approx(worst_loss)
    assert worst_loss > 0.027


@pytest.mark.parametrize(("target", "expected"), [("even", "south's"), ("population", "north's")])
def test_the_target_decides_which_item_gains_more(target, expected):
    segments = {user: "north" if user < 90 else "south" for user in range(100)}
    online = rerank.OnlineReranker(segments, n=1, keep=0, target=target, min_reach=0, head_weight=0)
    lists = {0: "north's", 90: "north's"} | dict.fromkeys([1, 91, 92, 93], "south's")
    for user in range(100):
        online.rerank(user, [lists.get(user, "hit")], [1])
    # A second northern user makes one audience more even, and brings the other closer to 9 : 1.
    assert online.rerank(2, ["south's", "north's"], [1, 1]).item_ids == [expected]


def test_min_reach_allows_the_first_removal_at_the_fifth_visit():
    online = rerank.OnlineReranker(dict.fromkeys(range(10), "north"), n=1, keep=0, head_weight=0)
    lists = [online.rerank(user, ["hit", f"new {user}"], [1, 1]).item_ids[0] for user in range(10)]
    assert lists == ["hit"] * 4 + ["new 4"] + ["hit"] * 4 + ["new 9"]
