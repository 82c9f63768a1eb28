"""`wrap(...).candidates()` against each library's fastest code for a top 60.

    python benchmarks/adapters.py [RATINGS ...] [--users 1000 ...] [--items 5000] [--only Cornac]

RATINGS are files or directories of real ratings, and --users adds synthetic ones. Each cell is
measured in a fresh process, on Linux. Only the libraries that are installed are timed.
"""

import argparse
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from library_baselines import MODELS
from measure import (
    describe_versions,
    get_peak_megabytes,
    reset_peak,
    run_in_new_process,
    time_best_run,
    to_markdown,
)
from scipy import sparse
from threadpoolctl import threadpool_limits

import rerank
from rerank.benchmarking.datasets import generate_ratings, load_dataset
from rerank.data.column_spec import ColumnSpec

RATINGS_PER_USER = 20


def get_ratings(source):
    """Return real ratings from a path, or synthetic ones for (user count, item count)."""
    if isinstance(source, tuple):
        return generate_ratings(*source, RATINGS_PER_USER * source[0])
    real = load_dataset(source, ColumnSpec()).ratings
    columns = {
        "user_id": real.user_indices,
        "item_id": real.item_indices,
        "rating": real.values.astype(float),
    }
    rows = pd.DataFrame(columns).sample(frac=1, random_state=0, ignore_index=True)
    return rows.assign(timestamp=rows.index)


def measure_model(name, source):
    """Return the time of `wrap` relative to the library's, its time per user and peak memory."""
    warnings.simplefilter("ignore")
    _, train, max_user_count = MODELS[name]
    ratings = get_ratings(source)
    if (users := ratings.user_id.nunique()) > max_user_count:
        return "not timed | |"
    model, data, *baselines = train(ratings)
    for dtype in (np.float32, np.float64):  # loads the kernels
        rerank.wrap((np.ones((2, 1), dtype),) * 2, sparse.eye_array(2))
    before = reset_peak()
    rerank.wrap(model, data).candidates()
    memory, wrap_seconds, library_seconds = max(0, get_peak_megabytes() - before), [], []
    # Interleaved, since the machine's speed drifts. Some libraries are faster on one BLAS thread.
    for threads in (None, 1):
        wrap_seconds.append(time_best_run(lambda: rerank.wrap(model, data).candidates(), budget=1))
        with threadpool_limits(threads, "blas"):
            library_seconds += [time_best_run(function, budget=1) for function in baselines]
    ratio, microseconds = min(wrap_seconds) / min(library_seconds), min(wrap_seconds) / users * 1e6
    return f"{ratio:.2f} | {microseconds:,.1f} | {memory:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="*", type=Path)
    parser.add_argument("--users", type=int, nargs="*", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--items", type=int, default=5000)
    parser.add_argument("--only", default="", help="the models whose name starts with this")
    arguments = parser.parse_args()
    sources = {path.stem: path for path in arguments.ratings}
    sources |= {f"{users:,} users": (users, arguments.items) for users in arguments.users}
    quantities = "time relative to the library", "µs per user", "peak MB"
    columns = [f"{source}: {quantity}" for source in sources for quantity in quantities]
    print(f"{describe_versions()}.\n\n{to_markdown(pd.DataFrame(columns=['', *columns]))}")
    for name, (library, _, _) in MODELS.items():
        if name.startswith(arguments.only) and find_spec(library):
            cells = [run_in_new_process(measure_model, name, source) for source in sources.values()]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
