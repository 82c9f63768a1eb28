"""Measure how often the setting that `tune` chooses keeps its limit for the test users.

    python benchmarks/tuning.py CASES

Each seed gives a different split of the held-out users into validation and test users.
"""

import sys
from pathlib import Path

import pandas as pd
from measure import read_case, to_markdown

import rerank

CASE_NAMES = ["ml-1m/als", "ml-1m/itemknn", "ml-1m/svd", "libimseti/svd"]
SEED_COUNT, LIMIT = 20, 0.02


def measure_case(directory, name):
    candidates, segments = read_case(directory, name)
    held_out = pd.read_parquet(Path(directory, name).with_name("test.parquet"))[
        ["user_id", "item_id"]
    ]
    chosen = (
        rerank.tune(candidates, segments, held_out, max_ndcg_drop=LIMIT, seed=seed).summary.point
        for seed in range(SEED_COUNT)
    )
    points = pd.DataFrame(filter(None, chosen))
    return {
        "Case": name,
        "limit kept": f"{(points.ndcg_drop <= LIMIT).sum()} of {len(points)}",
        "loss": f"{points.loss.median():.3f}",
        "per impression": f"{points.per_impression_gain.median():+.0%}",
        "total diversity": f"{points.gain.median():+.0%}",
        "nDCG": f"{-points.ndcg_drop.median():+.1%}",
    }


if __name__ == "__main__":
    print(to_markdown(pd.DataFrame(measure_case(sys.argv[1], name) for name in CASE_NAMES)))
