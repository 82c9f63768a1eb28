"""Requests for tests, and a ledger that checks the serving invariants in plain Python."""

from collections import Counter, defaultdict

import numpy as np

from tests import oracle
from tests.cases import rank_candidates

DAY = 86400


def build_requests(candidates):
    """Return (user, item ids, scores) for each user, in order of user."""
    pools = rank_candidates(candidates)
    return sorted((user, list(pool), list(pool.values())) for user, pool in pools.items())


def serialize_state(online, path):
    """Return the bytes of each array of the saved state."""
    online.save(path)
    with np.load(path) as archive:
        return {name: archive[name].tobytes() for name in archive}


class Ledger:
    """The impressions served by any number of workers."""

    def __init__(self, settings, max_audience=None):
        self.settings, self.max_audience = settings, max_audience or {}
        self.losses, self.lists, self.top_lists, self.segments = defaultdict(list), {}, {}, {}
        self.served, self.baseline, self.promoted = Counter(), Counter(), Counter()

    def add_visit(self, segment, items, top_items, loss):
        """Record a visit, and assert the invariants on everything served so far."""
        promoted = set(items) - set(top_items)
        self.promoted.update(promoted)
        for item in promoted & self.max_audience.keys():
            assert self.promoted[item] <= self.max_audience[item]
        if segment is None:
            assert items == top_items
            return
        visit = len(self.lists)
        self.lists[visit], self.top_lists[visit], self.segments[visit] = items, top_items, segment
        self.served.update(items)
        self.baseline.update(top_items)
        self.losses[segment].append(loss)
        assert loss <= self.settings.user_ceiling
        assert np.mean(self.losses[segment]) <= self.settings.segment_ceiling
        assert self.mean_loss <= self.settings.loss
        for item in set(top_items) - self.max_audience.keys():
            assert self.served[item] >= self.settings.min_reach * self.baseline[item] - 1e-6

    @property
    def mean_loss(self):
        return sum(map(sum, self.losses.values())) / max(len(self.lists), 1)

    def compute_total_diversity(self, lists):
        return oracle.compute_total_diversity(
            lists, self.segments, self.settings.q, target=self.settings.target
        )
