"""Memory, threads, forks and copies."""

import copy
import os
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rerank
from tests import oracle
from tests.cases import make_tables, rank_candidates
from tests.online.streams import build_requests


def test_a_large_request_retains_no_memory():
    online, items = rerank.OnlineReranker({1: "north"}), np.arange(100_000) << 20
    online.rerank(1, [0], [1])
    tracemalloc.start()
    assert online.rerank(1, items, -items.astype(float)).item_ids[:2] == [0, 1 << 20]
    retained = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained < 50_000


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
def test_a_copy_continues_independently(candidates, segments, clone):
    online, requests = rerank.OnlineReranker(segments), build_requests(candidates)
    for request in requests[:100]:
        online.rerank(*request)
    other, before = clone(online), online.summary
    served = [other.rerank(*request) for request in requests]
    assert online.summary == before
    assert served == [online.rerank(*request) for request in requests]


class BlockingValue(os.PathLike):
    """A path or an id that blocks its user until it is released or `seconds` have passed."""

    def __init__(self, text, seconds=0.3):
        self.seconds = seconds
        self.text, self.reached, self.released = str(text), threading.Event(), threading.Event()

    def __fspath__(self):
        self.reached.set()
        self.released.wait(self.seconds)
        return self.text

    __str__ = __fspath__


def test_an_earlier_save_does_not_undo_a_later_one(tmp_path):
    online, path = rerank.OnlineReranker({"ann": "a", "bo": "b"}), BlockingValue(tmp_path / "state")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(online.save, path)
        path.reached.wait()
        online.forget("bo")
        online.save(path.text)
        path.released.set()
    assert not rerank.OnlineReranker.load(path.text).forget("bo")


@pytest.mark.skipif(os.name != "posix", reason="there is no fork, and no such mode")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_request_and_a_save_serves_and_saves_privately(tmp_path):
    online, path, item = (
        rerank.OnlineReranker({1: "a"}),
        BlockingValue(tmp_path / "parent", 20),
        BlockingValue("x"),
    )
    with ThreadPoolExecutor(2) as executor:
        executor.submit(online.save, path)
        path.reached.wait()
        executor.submit(online.rerank, 1, [item], [1])
        item.reached.wait()
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                online.rerank(2, ["x"], [1], segment="b")
                online.save(tmp_path / "child")
            finally:
                os._exit(0)
        path.released.set()
    assert os.waitpid(child, 0)[1] == 0
    assert rerank.OnlineReranker.load(tmp_path / "child").summary.total_diversity == 2
    assert (tmp_path / "child").stat().st_mode & 0o777 == 0o600


def test_concurrent_requests_keep_the_counts_consistent():
    candidates, segments = make_tables(users=1000)
    online, pools = rerank.OnlineReranker(segments), rank_candidates(candidates)
    with ThreadPoolExecutor(8) as executor:
        lists = dict(
            executor.map(lambda r: (r[0], online.rerank(*r).item_ids), build_requests(candidates))
        )
    losses = [oracle.check_list(pools[user], lists[user], online.settings) for user in pools]
    assert online.summary.mean_loss == pytest.approx(np.mean(losses))
    assert online.summary.total_diversity == pytest.approx(
        oracle.compute_total_diversity(lists, dict(segments))
    )
