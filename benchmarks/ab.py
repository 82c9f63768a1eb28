"""Measure the false positive rates and the power of the tests in `compare_arms`.

    python benchmarks/ab.py [TRAFFIC]

The outcomes are simulated. TRAFFIC is a directory with candidates, segments and visits as Parquet
files, whose visitors are split into arms at random to test diversity.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from measure import to_markdown

import rerank
from rerank.metrics.intervals import compare_means

ALPHA = 0.05
TRIAL_COUNT, BATCH_SIZE, SPLIT_COUNT = 10_000, 500, 1_000
ARM_SIZES = [(50, 50), (20, 180), (200, 1800), (1000, 1000)]
# Each samples one arm. The first arm is never the larger.
OUTCOMES = {
    "normal": lambda random, shape, is_first: random.normal(size=shape),
    "normal, twice the spread in the first arm": lambda random, shape, is_first: random.normal(
        0, 1 + is_first, shape
    ),
    "1% click": lambda random, shape, is_first: 1.0 * (random.random(shape) < 0.01),
    "lognormal, sigma 2": lambda random, shape, is_first: random.lognormal(0, 2, shape),
}


def measure_false_positive_rate(sample_arm, arm_sizes):
    random, rejections = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT // BATCH_SIZE):
        first, second = ((BATCH_SIZE, size) for size in arm_sizes)
        arms = sample_arm(random, first, True), sample_arm(random, second, False)
        rejections.append(compare_means(*arms, ALPHA).p_value < ALPHA)
    return np.mean(rejections)


def measure_outcome_tests():
    for name, sample_arm in OUTCOMES.items():
        rates = {
            "{:,} and {:,} users".format(*sizes): measure_false_positive_rate(sample_arm, sizes)
            for sizes in ARM_SIZES
        }
        yield {"Outcome": name} | {heading: f"{rate:.1%}" for heading, rate in rates.items()}


def format_effects(effects):
    return f"{effects.change.mean():+z.1%}, {effects.significant.mean():.1%}"


def measure_diversity_tests(directory):
    candidates, segments, visits = (
        pd.read_parquet(directory / f"{name}.parquet")
        for name in ("candidates", "segments", "visits")
    )
    top_n, reranked = (
        rerank.diversify(candidates, segments, **options)
        .lists[["user_id", "item_id"]]
        .merge(visits[["user_id"]])
        for options in ({"loss": 0}, {})
    )
    users = top_n.user_id.unique()
    print(f"{len(users):,} visitors, {len(top_n):,} impressions", file=sys.stderr)
    for name, treatment, share in [
        ("top n", top_n, 0.5),
        ("top n", top_n, 0.1),
        ("re-ranked", reranked, 0.5),
    ]:
        splits = []
        for seed in range(SPLIT_COUNT):
            treated = users[np.random.default_rng(seed).random(len(users)) < share]
            arms = [
                top_n[~top_n.user_id.isin(treated)].assign(arm="control"),
                treatment[treatment.user_id.isin(treated)].assign(arm="treatment"),
            ]
            effects = rerank.compare_arms(pd.concat(arms), segments).diversity_effects
            splits.append(
                effects.assign(seed=seed, change=effects.difference / effects.control_mean)
            )
        effects = pd.concat(splits)
        yield {
            "Treatment": f"{name}, {share:.0%} of users",
            **{
                f"{metric}: change, significant": format_effects(rows)
                for metric, rows in effects.groupby("outcome")
            },
            "either significant": f"{effects.groupby('seed').significant.any().mean():.1%}",
        }


if __name__ == "__main__":
    print(to_markdown(pd.DataFrame(measure_outcome_tests())))
    if len(sys.argv) > 1:
        print(to_markdown(pd.DataFrame(measure_diversity_tests(Path(sys.argv[1])))))
