"""Synthetic inputs, and conversions between tables and the oracle's dicts."""

import numpy as np
import pandas as pd

from tests import oracle


def make_arrays(users=200, items=120, depth=30, segments=5, seed=0):
    """Return item ids, scores and segment labels, with distinct preferences per segment."""
    random = np.random.default_rng(seed)
    labels = random.integers(segments, size=users)
    preferences = random.normal(size=(segments, items)) + random.normal(size=items)
    scores = preferences[labels] + random.normal(0, 0.6, (users, items))
    top_items = np.argsort(-scores)[:, :depth]
    return top_items, np.take_along_axis(scores, top_items, 1), labels


def make_tables(**shape):
    items, scores, labels = make_arrays(**shape)
    users = np.repeat(np.arange(len(items)), items.shape[1])
    candidates = pd.DataFrame({"user_id": users, "item_id": items.ravel(), "score": scores.ravel()})
    return candidates, pd.Series(labels, name="segment").rename_axis("user_id")


def make_held_out(candidates, seed=0):
    """Sample held-out interactions with a probability that decreases with candidate rank."""
    ranks = candidates.groupby("user_id").score.rank(ascending=False)
    random = np.random.default_rng(seed)
    held_out = candidates.loc[random.random(len(ranks)) < 0.6 / ranks**0.6, ["user_id", "item_id"]]
    return held_out.assign(rating=random.integers(1, 6, len(held_out)))


def rank_candidates(candidates, depth=60):
    columns = (candidates[name].tolist() for name in ("user_id", "item_id", "score"))
    return oracle.rank_candidates(zip(*columns, strict=True), depth)


def to_lists(table):
    lists = {}
    for user, item in zip(table.user_id.tolist(), table.item_id.tolist(), strict=True):
        lists.setdefault(user, []).append(item)
    return lists


def check_result(candidates, segments, result, activity=None):
    """Assert the invariants for a result of `diversify`."""
    settings = result.summary.settings
    scores_by_user = rank_candidates(candidates, settings.depth)
    return oracle.check_invariants(
        scores_by_user, dict(segments), to_lists(result.lists), settings, activity
    )
