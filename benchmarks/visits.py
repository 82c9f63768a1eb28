"""Measure the gain on real visits, for docs/results.md, from the raw MovieTweetings ratings.

    python benchmarks/visits.py DATA/movietweetings/ratings.dat

The model, the segments and the activity come from the ratings before CUTOFF. A visit is a day in
the next HORIZON on which a user rated something. The rating values are not used.
"""

import argparse
from pathlib import Path

import pandas as pd
from measure import DEPTH, to_markdown

import rerank
from rerank.benchmarking.models import MODELS, generate_candidates
from rerank.benchmarking.ratings import read_ratings
from rerank.data.column_spec import ColumnSpec

CUTOFF, HORIZON = pd.Timestamp("2013-07-15"), "14D"
GAIN_TITLES = {
    "On visits": "per_impression",
    "Discounted": "per_impression_discounted",
    "Total": "total",
}


def load_history(path):
    """Return the interactions before CUTOFF, and each user's first one on each later day."""
    names = ["user_id", "item_id", "rating", "timestamp"]
    rows = pd.read_csv(path, sep="::", names=names, engine="python").drop(columns="rating")
    rows["timestamp"] = pd.to_datetime(rows.timestamp, unit="s")
    later = rows[rows.timestamp.between(CUTOFF, CUTOFF + pd.Timedelta(HORIZON), inclusive="left")]
    later = later.sort_values("timestamp", kind="stable")
    is_repeat = later.assign(day=later.timestamp.dt.date).duplicated(["user_id", "day"])
    return rows[rows.timestamp < CUTOFF], later.loc[~is_repeat, ["user_id", "timestamp"]]


def serve_visits(candidates, segments, visits):
    """Return the impression log of one online worker."""
    online, by_user = rerank.OnlineReranker(segments), dict(iter(candidates.groupby("user_id")))
    impressions = []
    for request_id, user, timestamp in visits.itertuples(index=False):
        rows = by_user[user]
        served = online.rerank(user, rows.item_id.to_numpy(), rows.score.to_numpy(), timestamp)
        impressions += [(request_id, user, *entry) for entry in enumerate(served.item_ids, 1)]
    return pd.DataFrame(impressions, columns=["request_id", "user_id", "rank", "item_id"])


def measure_visits(path):
    """Return a row for each way to serve lists, with gains over the top 10 on the same visits."""
    train, visits = load_history(path)
    model = MODELS["mf"](read_ratings(train, ColumnSpec()), 0)
    candidates, segments = generate_candidates(model, DEPTH, False), rerank.segment_users(train)
    has_history = visits.user_id.isin(candidates.user_id)
    print(f"{len(segments):,} users; {has_history.sum():,} of {len(visits):,} visits are theirs.")
    visits = visits[has_history].reset_index(names="request_id")
    activity = rerank.estimate_activity(train, HORIZON)
    logs, predictions = {}, {}
    for name, weights in {"Batch": None, "Batch with `activity`": activity}.items():
        result = rerank.diversify(candidates, segments, activity=weights)
        lists = result.lists[["user_id", "item_id", "rank"]]
        logs[name] = visits[["request_id", "user_id"]].merge(lists)
        change = result.summary.per_impression_after / result.summary.per_impression_before - 1
        predictions[name] = f"{change:+.1%}"
    logs["Online, one worker"] = serve_visits(candidates, segments, visits)
    rows = []
    for name, log in logs.items():
        summary = rerank.audit(log, segments, candidates=candidates).summary
        row = {"Lists": name, "Per impression, offline": predictions.get(name, "")}
        for title, metric in GAIN_TITLES.items():
            gain = getattr(summary.lists, metric) / getattr(summary.baseline, metric) - 1
            row[title] = f"{gain:+.1%}"
        rows.append(row | {"Loss per visit": f"{summary.cost.mean_loss:.3f}"})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    print(to_markdown(measure_visits(parser.parse_args().ratings)))
