"""Measure audience rule violations, list stability with `previous`, and the overhead of rules.

    python benchmarks/rules.py CASES [rules] [nights] [cost]

CASES is described in docs/performance.md. The linear programme's bound is solved here.
"""

import argparse
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from measure import (
    list_cases,
    make_arrays,
    make_tables,
    read_case,
    run_in_new_process,
    time_best_run,
    to_markdown,
)
from scipy import optimize, sparse

import rerank

N, KEEP, LOSS = 10, 3, 0.05


def add_rank_index(candidates):
    table = candidates.sort_values(["user_id", "score", "item_id"], ascending=[True, False, True])
    return table.assign(rank_index=table.groupby("user_id").cumcount()).reset_index(drop=True)


def make_catalogues(table):
    """Return two catalogues: max_audience=60 on all items, min_audience=20 on 50 tail items."""
    candidate_counts = (
        table.item_id.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    )
    top_counts = (
        table[table.rank_index < N]
        .item_id.value_counts()
        .reindex(candidate_counts.index, fill_value=0)
    )
    return {
        "max_audience": pd.DataFrame({"item_id": candidate_counts.index, "max_audience": 60}),
        "min_audience": pd.DataFrame(
            {"item_id": candidate_counts.index[top_counts < 5][:50], "min_audience": 20}
        ),
    }


def compute_violation_bounds(table, segments, catalogue):
    """Return the top n's total violation and the minimum under the linear relaxation."""
    table = table.merge(segments)
    (user, _), (item, ids) = pd.factorize(table.user_id), pd.factorize(table.item_id)
    scores = table.score.to_numpy(float).reshape(-1, 60)
    costs = ((scores[:, N - 1 : N] - scores) / (scores[:, 6:7] - scores[:, 53:54]) / N).ravel()
    top, rows = (table.rank_index < N).to_numpy(float), np.arange(len(table))
    rules = catalogue.set_index("item_id").reindex(ids, columns=["min_audience", "max_audience"])
    lower_bounds, upper_bounds = rules.min_audience.fillna(0), rules.max_audience.fillna(len(table))

    def make_sum_matrix(groups, values=1.0):
        return sparse.csr_array((np.ones(len(rows)) * values, (groups, rows)))

    by_item, slack = make_sum_matrix(item), sparse.eye_array(len(ids))
    top_sizes, segment_sizes = by_item @ top, np.bincount(table.segment) / 60
    user_loss, segment_loss = make_sum_matrix(user, costs), make_sum_matrix(table.segment, costs)
    constraints = [
        (make_sum_matrix(user), None, N, N),
        (user_loss, None, -np.inf, user_loss @ top + 3 * LOSS),
        (segment_loss, None, -np.inf, segment_loss @ top + LOSS * segment_sizes),
        (by_item, None, np.minimum(np.ceil(0.8 * top_sizes - 1e-9), upper_bounds), np.inf),
        (by_item, -slack, -np.inf, upper_bounds),
        (by_item, slack, lower_bounds, np.inf),
    ]
    limits = (
        np.concatenate(
            [
                np.broadcast_to(constraint[side], constraint[0].shape[0])
                for constraint in constraints
            ]
        )
        for side in (2, 3)
    )
    solution = optimize.milp(
        np.r_[np.zeros(len(rows)), np.ones(len(ids))],
        constraints=(sparse.block_array([constraint[:2] for constraint in constraints]), *limits),
        bounds=(
            np.r_[table.rank_index < KEEP, np.zeros(len(ids))],
            np.r_[np.ones(len(rows)), np.full(len(ids), np.inf)],
        ),
    )
    return np.maximum(
        np.maximum(lower_bounds - top_sizes, top_sizes - upper_bounds), 0
    ).sum(), solution.fun


def measure_violations(directory):
    rows = []
    for case in list_cases(directory):
        candidates, segments = read_case(directory, case)
        if len(segments) > 2000:  # too many for the linear programme
            continue
        table = add_rank_index(candidates)
        for name, catalogue in make_catalogues(table).items():
            unmet = rerank.diversify(candidates, segments, catalogue=catalogue).unmet
            actual = (unmet.wanted - unmet.audience).abs().sum()
            top, minimum = compute_violation_bounds(table, segments, catalogue)
            share = f"{(top - actual) / (top - minimum):.1%}"
            rows.append((case, name, f"{top:,.0f}", f"{actual:,}", f"{minimum:,.0f}", share))
    header = [
        "case",
        "rule",
        "top 10",
        "re-ranked",
        "linear programme",
        "share of optimal reduction",
    ]
    return pd.DataFrame(rows, columns=header)


def measure_stability(directory):
    candidates, segments = read_case(directory, "ml-1m/als")
    previous_lists, user_ids = (
        rerank.diversify(candidates, segments).lists,
        candidates.user_id.unique(),
    )
    deviations = candidates.groupby("user_id").score.transform("std")

    def compute_change_rate(lists, reference_lists):
        new = lists.merge(reference_lists, "left", ["user_id", "item_id"], indicator=True)
        return (new["_merge"] == "left_only").groupby(new.user_id).any().mean()

    def compute_metrics(current_candidates):
        with_previous, without_previous = (
            rerank.diversify(current_candidates, segments, previous=p)
            for p in (previous_lists, None)
        )
        gains = [
            r.summary.objective_after - r.summary.objective_before
            for r in (with_previous, without_previous)
        ]
        tops = [
            add_rank_index(table).query("rank_index < @N")
            for table in (current_candidates, candidates)
        ]
        return (
            compute_change_rate(*tops),
            compute_change_rate(without_previous.lists, previous_lists),
            compute_change_rate(with_previous.lists, previous_lists),
            np.divide(*gains),
        )

    def remove_users(random):
        removed_users = random.choice(user_ids, len(user_ids) // 100, replace=False)
        return candidates[~candidates.user_id.isin(removed_users)]

    def add_score_noise(random):
        return candidates.assign(score=candidates.score + random.normal(0, 0.05 * deviations))

    scenarios = {
        "unchanged input": lambda _: candidates,
        "1% of users removed": remove_users,
        "score noise of 5% of each user's standard deviation": add_score_noise,
    }
    rows = []
    for name, make_candidates in scenarios.items():
        means = np.mean(
            [compute_metrics(make_candidates(np.random.default_rng(seed))) for seed in range(3)],
            axis=0,
        )
        rows.append([name, *(f"{mean:.1%}" for mean in means)])
    header = ["input change", "top 10", "re-ranked", "with `previous`", "gain retained"]
    return pd.DataFrame(rows, columns=header)


def measure_solve(with_rules, user_count):
    candidates, segments = make_tables(make_arrays(user_count))
    arguments = {}
    if with_rules:
        random, items = np.random.default_rng(0), np.unique(candidates.item_id)
        draw = random.random(len(items))
        catalogue = {
            "item_id": items,
            "category": items % 20,
            "blocked": draw < 0.01,
            "promotable": draw < 0.9,
            "weight": random.uniform(0.5, 2, len(items)),
            "min_audience": np.where((draw > 0.5) & (draw < 0.51), 50, 0),
            "max_audience": user_count // 10,
        }
        arguments = {
            "catalogue": catalogue,
            "exclude": candidates.iloc[7::120, :2],
            "slots": [4, 7],
            "max_per_category": 2,
        }
        is_unblocked = ~candidates.item_id.isin(items[catalogue["blocked"]])
        candidates = candidates.assign(pinned=is_unblocked & (candidates.index % 600 == 30))
        arguments["previous"] = rerank.diversify(candidates, segments, **arguments).lists
    run_solver = partial(rerank.diversify, candidates, segments, **arguments)
    rerank.diversify(candidates[:60_000], segments, **arguments)  # loads the kernels
    seconds = time_best_run(run_solver)
    tracemalloc.start()  # resident memory would omit pages reused from earlier solves
    run_solver()
    return seconds, tracemalloc.get_traced_memory()[1] / 2**20


def measure_overhead(_directory, user_count=100_000):
    without_rules, with_rules = (
        run_in_new_process(measure_solve, has_rules, user_count) for has_rules in (False, True)
    )
    rows = [
        (name, f"{seconds / user_count * 1e6:.2f} µs", f"{memory:,.0f} MB")
        for name, (seconds, memory) in (("no rules", without_rules), ("every rule", with_rules))
    ]
    rows.append(
        ("ratio", *(f"{a / b:.2f}" for a, b in zip(with_rules, without_rules, strict=True)))
    )
    return pd.DataFrame(
        rows, columns=[f"{user_count:,} users", "time per user", "peak allocated memory"]
    )


def main():
    parts = {"rules": measure_violations, "nights": measure_stability, "cost": measure_overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(to_markdown(parts[part](arguments.cases)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
