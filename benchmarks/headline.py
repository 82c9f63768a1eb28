"""The speed figures that docs/performance.md leads with, each beside its baseline in one run.

    python benchmarks/headline.py CASES [arrays] [cores] [tables] [tune] [csv]

Each figure comes from a new process, on Linux.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from statistics import median

import numpy as np
import pandas as pd
from measure import (
    DEPTH,
    describe_versions,
    get_peak_megabytes,
    list_cases,
    make_arrays,
    make_tables,
    read_case,
    reset_peak,
    run_in_new_process,
    time_best_run,
    time_command,
    time_mmr,
    to_markdown,
)
from speed import RERANK, run_line, write_inputs

import rerank
from rerank.threads import map_in_threads

# Each catalogue's case, and the share of its items that all copies of the users have in common.
CATALOGUES = {"growing": ("gowalla/itemknn", 0.1), "small": ("ml-1m/als", 1.0)}


def replicate_case(directory, catalogue, user_count):
    """Copy a case's users with 5% score noise. Each copy has its own less frequent items."""
    case, shared_fraction = CATALOGUES[catalogue]
    table = pd.merge(*read_case(directory, case)).sort_values("user_id")
    table = table[table.groupby("user_id").score.transform("size") == DEPTH]
    frequency_ranks = table.item_id.value_counts().index.get_indexer(table.item_id)
    item_count, random = frequency_ranks.max() + 1, np.random.default_rng(0)
    copies, users = np.divmod(random.permutation(user_count), len(table) // DEPTH)
    columns = frequency_ranks.astype("i4"), table.score.to_numpy("f4")
    items, scores = (column.reshape(-1, DEPTH)[users] for column in columns)
    items += (items >= shared_fraction * item_count) * (copies * item_count).astype("i4")[:, None]
    is_used = np.bincount(items.ravel()) > 0
    items = random.permutation(is_used.sum()).astype("i4")[is_used.cumsum() - 1][items]
    scores += 0.05 * scores.std(axis=1, keepdims=True) * random.standard_normal(scores.shape, "f4")
    order, segments = np.argsort(-scores), table.segment.to_numpy()[::DEPTH][users]
    return np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1), segments


def select_top_10(items, scores, _segments):
    """The cheapest alternative to re-ranking: the best 10 items of each row, unordered."""
    return np.take_along_axis(items, np.argpartition(scores, -10)[:, -10:], 1)


def compare_with_mmr(function, user_count):
    """Return the microseconds per user, and how many times faster than MMR that is."""
    microseconds = time_best_run(function) / user_count * 1e6
    return microseconds, time_mmr() / microseconds


def format_row(name, microseconds, speedup, remark=""):
    return name, f"{microseconds:.2f} µs per user", f"{speedup:.0f} times faster than MMR{remark}"


def time_arrays(directory, catalogue, user_count, thread_count):
    arrays = replicate_case(directory, catalogue, user_count)
    rerank.diversify_arrays(*(array[:20_000] for array in arrays))
    baseline = reset_peak()
    timing = compare_with_mmr(partial(rerank.diversify_arrays, *arrays), user_count)
    name = f"`diversify_arrays`, {user_count:,} users, {arrays[0].max() + 1:,} items"
    if thread_count > 1:
        memory = (get_peak_megabytes() - baseline) * 2**20 / user_count
        return format_row(name, *timing, f"; {memory:,.0f} bytes per user")
    top_10 = time_best_run(partial(select_top_10, *arrays)) / user_count * 1e6
    return format_row(
        f"{name}, one core", *timing, f"; {timing[0] / top_10:.1f} times numpy's top 10"
    )


def measure_arrays(directory):
    for catalogue in CATALOGUES:
        for user_count, thread_count in ((1_000_000, 2), (1_000_000, 1)):
            os.environ["NUMBA_NUM_THREADS"] = str(thread_count)
            yield run_in_new_process(time_arrays, directory, catalogue, user_count, thread_count)
    del os.environ["NUMBA_NUM_THREADS"]


def estimate_speedup(directory, catalogue, core_count=16):
    """Time every task of a call on one thread, and apply Amdahl's law to each group of tasks."""
    arrays, task_groups = replicate_case(directory, catalogue, 1_000_000), []
    rerank.diversify_arrays(*(array[:20_000] for array in arrays))

    def map_and_time(function, tasks):
        outputs, times = [], []
        for task in tasks:
            start = time.perf_counter()
            outputs.append(function(task))
            times.append(time.perf_counter() - start)
        task_groups.append(times)
        return outputs

    for name, module in list(sys.modules.items()):
        if name.startswith("rerank.") and vars(module).get("map_in_threads") is map_in_threads:
            module.map_in_threads = map_and_time
    start = time.perf_counter()
    rerank.diversify_arrays(*arrays)
    total = time.perf_counter() - start
    serial = total - sum(map(sum, task_groups))
    two_threads = sum(sum(times) for times in task_groups if len(times) <= 2)
    parallel = sum(max(*times, sum(times) / core_count, 0) for times in task_groups)
    return (
        f"Threads, {catalogue} catalogue",
        f"{serial / total:.0%} serial, {two_threads / total:.0%} on two threads at most",
        f"an estimated {total / (serial + parallel):.1f} times one core's speed on {core_count}",
    )


def measure_cores(directory):
    return [run_in_new_process(estimate_speedup, directory, catalogue) for catalogue in CATALOGUES]


def time_real_tables(directory, is_small):
    cases = [read_case(directory, name) for name in list_cases(directory)]
    cases = [case for case in cases if (len(case[1]) <= 8000) == is_small]
    timings = [compare_with_mmr(partial(rerank.diversify, *case), len(case[1])) for case in cases]
    times, speedups = zip(*timings, strict=True)
    name = f"`diversify`, {len(cases)} real tables of {'up to' if is_small else 'over'} 8,000 users"
    return format_row(name, median(times), median(speedups), f"; {min(speedups):.0f} at worst")


def time_large_table(directory, description, layout):
    tables = make_tables(replicate_case(directory, "growing", 100_000), **layout)
    timing = compare_with_mmr(partial(rerank.diversify, *tables), 100_000)
    return format_row(f"`diversify`, 100,000 users, {description}", *timing)


def measure_tables(directory):
    for is_small in (True, False):
        yield run_in_new_process(time_real_tables, directory, is_small)
    yield run_in_new_process(time_large_table, directory, "integer ids", {})
    layout = {"text": True, "shuffled": True}
    yield run_in_new_process(time_large_table, directory, "shuffled text ids", layout)


def measure_tune(_directory):
    candidates, segments = make_tables(make_arrays(100_000))
    one_solve = time_best_run(partial(rerank.diversify, candidates, segments))
    # With most hits at the top ranks, the limit on nDCG binds, which takes the most solves.
    probabilities = 0.5 / (1 + candidates.index % DEPTH) ** 0.7
    held_out = candidates[np.random.default_rng(0).random(len(candidates)) < probabilities]
    seconds = time_best_run(partial(rerank.tune, candidates, segments, held_out.iloc[:, :2]))
    yield (
        "`tune`, 100,000 synthetic users",
        f"{seconds:.1f} s",
        f"{seconds / one_solve:.0f} times one `diversify`",
    )


def measure_csv(_directory, user_count=500_000):
    read = [sys.executable, "-c", "import pyarrow.csv; pyarrow.csv.read_csv('candidates.csv')"]
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_inputs, user_count, directory, "csv")
        run, bare_read = (
            min(time_command(command, directory) for _ in range(3))
            for command in ([RERANK, *run_line("csv").split()], read)
        )
    yield (
        f"`rerank run`, a CSV of {user_count:,} synthetic users",
        f"{run[0]:.1f} s, {run[1]:,.0f} MB",
        f"{run[0] / bare_read[0]:.1f} times Arrow's bare read",
    )


def main():
    parts = {
        "arrays": measure_arrays,
        "cores": measure_cores,
        "tables": measure_tables,
        "tune": measure_tune,
        "csv": measure_csv,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    print(f"{describe_versions()}. MMR takes {run_in_new_process(time_mmr):.0f} µs per user.")
    rows = [row for part in arguments.parts for row in parts[part](arguments.cases)]
    print(to_markdown(pd.DataFrame(rows, columns=["Call", "Time", "Against its baseline"])))


if __name__ == "__main__":
    main()
